"""Per-token validation losses: computing them, and reading them for the loss encoder."""
