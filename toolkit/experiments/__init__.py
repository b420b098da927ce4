"""Built-in experiments. They use the public names alone, so each can be copied as a starting point."""
