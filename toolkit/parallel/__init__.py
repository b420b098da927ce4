"""The ranks, how they exchange bytes, and the gradient's sum in a fixed tree."""
