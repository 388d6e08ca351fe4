"""A released import path, which copied configs use."""

from foretrain.logs.sample import LOSS_VALUES, NAME, RUNS, STEPS, TASKS, loss_vectors, table

__all__ = ["LOSS_VALUES", "NAME", "RUNS", "STEPS", "TASKS", "loss_vectors", "table"]
