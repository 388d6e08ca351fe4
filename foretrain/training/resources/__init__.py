"""What a step needs of a device, in FLOPs and memory, and what a device has."""
