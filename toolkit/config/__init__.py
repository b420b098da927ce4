"""Compose an experiment's config once with Hydra, validate it and freeze it."""
