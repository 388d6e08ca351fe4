"""What a host runs beside the step: its feed, its worker processes and its signals."""
