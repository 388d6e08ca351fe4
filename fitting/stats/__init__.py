"""The statistical core. It knows nothing of runs, and every question's model is built from it."""
