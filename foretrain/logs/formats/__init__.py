"""One reader for each kind of file that trainers and evaluation tools write."""
