#!/bin/sh
#SBATCH --job-name=stoke
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# A task is a rank, so --ntasks-per-node is the Trainer's `devices`. For GPUs, add --gpus-per-node with the same number.
# USR1 comes 120 s before the time limit. The ranks then save, and requeue the job: leave time for a step and a save.
# The arguments are those that you would give to python.
srun --kill-on-bad-exit python "$@"
