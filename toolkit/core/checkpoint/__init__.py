"""A run's state: capture it, write it, and put it back."""
