"""A run as one file that names nobody: packing it, unpacking it, and rebuilding its environment."""
