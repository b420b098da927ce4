"""The experiment's own variables: see which ones change, and carry those through a checkpoint."""
