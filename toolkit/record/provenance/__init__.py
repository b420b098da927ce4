"""What a run was made from: the machine, the source and the data, and how they have changed since."""
