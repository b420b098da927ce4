"""Make one module of what a function from a notebook needs, so that ranks can run it and a record can keep it."""
