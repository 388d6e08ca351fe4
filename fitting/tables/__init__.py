"""Runs with named variables, from a user's table: a ladder, a sweep, or several recipes."""
