"""What trains a study's runs: a model family of foretrain's, or any shell command."""
