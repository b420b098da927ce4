"""The `toolkit` command: parsing and printing only."""
