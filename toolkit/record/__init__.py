"""The run folder and what it holds. Nothing here imports torch."""
