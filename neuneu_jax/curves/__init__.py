"""A running model's loss: where it will end, given its schedule and the runs that came before."""
