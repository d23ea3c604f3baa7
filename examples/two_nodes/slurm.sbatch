#!/bin/sh
#SBATCH --job-name=stoke
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=01:00:00

# A task is a rank, so --ntasks-per-node is the Trainer's `devices`. For GPUs, add --gpus-per-node with the same number.
# The arguments are those that you would give to python.
srun python "$@"
