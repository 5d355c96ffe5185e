#!/bin/bash
# Runs a command of weft that needs no launcher and no GPU:
#
#   sbatch jobs/command.sbatch export runs/gpt2 gpt2-trained
#
#SBATCH --job-name=weft
#SBATCH --output=%x-%j.log
#
# ---- Edit for your site. --mem=0 is all of the node's memory.
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=0
#SBATCH --time=2:00:00
##SBATCH --partition=cpu
##SBATCH --account=project
# Slurm reads no #SBATCH line after the first command.
# module load openmpi cuda
WEFT=${WEFT:-weft}
# ----

exec "$WEFT" "$@"
