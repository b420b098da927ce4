"""What the commands do: prepare a record, launch a job on it, and record how that ended."""
