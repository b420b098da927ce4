"""What a launcher and its ranks say to each other: the job, and its events."""
