"""What `toolkit.lightning` and `toolkit.transformers` share. Like them, it uses the public names alone."""
