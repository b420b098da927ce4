"""Join a world that another tool made, and submit jobs to Slurm."""
