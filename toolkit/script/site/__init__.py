"""The folder that `toolkit run` puts on a script's PYTHONPATH."""
