"""Which runs a study trains: their sizes, budgets and learning rates."""
