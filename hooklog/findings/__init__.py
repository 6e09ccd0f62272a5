"""Rules that turn a step's numbers into findings. No torch."""
