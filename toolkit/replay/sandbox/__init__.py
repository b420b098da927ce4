"""Keep a replay from changing the user's files."""
