"""One file for each attack, holding its mathematics and nothing else."""
