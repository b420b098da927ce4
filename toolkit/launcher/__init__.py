"""Start ranks, watch them and show their progress. Nothing here imports torch."""
