"""Find secrets in the environment, the config and copied files, and keep them out of the record."""
