"""A study that compares recipes: one study for each, under one seal of their differences."""
