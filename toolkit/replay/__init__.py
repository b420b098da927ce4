"""All of `verify` and `reproduce`: run a record again, and compare."""
