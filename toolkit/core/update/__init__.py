"""Learners: from a batch to new weights."""
