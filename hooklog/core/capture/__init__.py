"""Hooks that deliver tensors to the probes, once each and for the right step. They know no statistic."""
