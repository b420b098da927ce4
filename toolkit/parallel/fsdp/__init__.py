"""Models that no device holds whole: their blocks are gathered when used, and freed again."""
