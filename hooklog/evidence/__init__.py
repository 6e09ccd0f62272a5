"""Gather what the rules need to know besides the figures. It is left out with `diagnose=False`."""
