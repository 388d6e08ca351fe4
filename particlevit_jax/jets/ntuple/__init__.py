"""An experiment's own files: their description, its expressions, and a first draft of it."""
