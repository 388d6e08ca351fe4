"""A run's learning-rate schedule: as it was described, as it was logged, or as we assume it."""
