"""Learn from the kernel which files an experiment reads."""
