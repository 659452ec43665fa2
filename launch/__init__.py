"""The paper's experiments, and scripts that start them on GPUs, Slurm and TPUs."""
