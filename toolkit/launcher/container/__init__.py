"""Run a command in a Docker image."""
