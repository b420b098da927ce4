"""How two runs differ, in their inputs and in their results."""
