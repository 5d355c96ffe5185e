#!/bin/bash
# Trains on as many nodes as the queue gives, and requeues itself until the run is done. Each start
# plans its own layout, so leave the parallel sizes out of the deck:
#
#   sbatch --nodes=4-16 jobs/any-nodes.sbatch DECK [OVERRIDES]
#
#SBATCH --job-name=weft
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#
# ---- Edit for your site. One task for each GPU; --mem=0 is all of a node's memory.
#SBATCH --nodes=4-16
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
# Seconds of warning: enough for one step and one save. --time must be longer.
#SBATCH --signal=B:USR1@600
##SBATCH --partition=gpu
##SBATCH --account=project
# Slurm reads no #SBATCH line after the first command.
trap 'warned=1' USR1 # Keep this first, or an early warning would kill the job.
# module load openmpi cuda
export WEFT=${WEFT:-weft}
export WEFT_LAUNCHER=${WEFT_LAUNCHER:-srun} # or mpirun
export WEFT_MPI=${WEFT_MPI:-pmix} # For srun: one of `srun --mpi=list`.
export WEFT_LAUNCHER_FLAGS=${WEFT_LAUNCHER_FLAGS:-} # Such as --cpu-bind=ldoms for srun.
# export NCCL_SOCKET_IFNAME=ib0 # if NCCL picks the wrong network
# ----

# Slurm runs a copy of this file, and gives the path of the original with its arguments.
for pause in 0 1 2 4 8 15 30 60; do
  [[ -z ${WEFT_JOBS:-} ]] || break
  sleep $pause
  command=$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %o | head -n 1)
  [[ -z $command ]] || WEFT_JOBS=$(dirname "${command%" $*"}")
done
[[ -n ${WEFT_JOBS:-} ]] || { echo "squeue does not answer. Set WEFT_JOBS." >&2 && exit 2; }
body=$WEFT_JOBS/supervise.sh
[[ -f $body ]] || { echo "There is no $body. Copy it there, or set WEFT_JOBS." >&2 && exit 2; }
[[ " $*" == *" --parallel.auto"[=\ ]* ]] || set -- "$@" --parallel.auto=true
# In this shell, since a new one would start without the trap.
# shellcheck source=/dev/null
source "$body" "$@"
