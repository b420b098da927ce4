"""The parts of a replay that run in its ranks."""
