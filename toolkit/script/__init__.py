"""All of `toolkit run`: record an unmodified script, and run it again."""
