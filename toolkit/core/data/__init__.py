"""Loaders, the order of samples, and `run.map`."""
