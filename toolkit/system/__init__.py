"""The private interfaces of Linux, CPython and torch, each behind a small function."""
