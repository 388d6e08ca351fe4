"""A tagger's figures on test jets, beside the published ones, and their report."""
