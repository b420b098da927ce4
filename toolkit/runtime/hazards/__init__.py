"""Make a program repeat where it would not by itself, so that no check is needed."""
