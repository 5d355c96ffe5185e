#!/bin/bash
# The body of the training jobs: supervise.sh DECK [OVERRIDES]. It launches the ranks, passes Slurm's
# warning on to them, and requeues the job if another start can carry the run on.
set -uo pipefail
shopt -s extglob

readonly stopped_early=75 lost=69
readonly killed=137 # What a launcher returns when a rank was killed.
readonly most_idle_starts=${WEFT_IDLE_STARTS:-3}
readonly history=$PWD/.weft-job-$SLURM_JOB_ID

say() { echo "weft job $SLURM_JOB_ID: $*" >&2; }

leave() {
  rm -f "$history"
  exit "$1"
}

# Counts at the start, not at the end, since a node that fails takes this script with it.
give_up_without_progress() {
  local checkpoints=("$1"/checkpoints/step-+([0-9])) before='' idle=0
  local newest=${checkpoints[-1]##*/}
  [[ ! -f $history ]] || read -r before idle <"$history"
  if [[ $newest == "$before" ]]; then idle=$((idle + 1)); else idle=0; fi
  if ((idle >= most_idle_starts)); then
    say "giving up: $idle starts in a row saved no checkpoint in $1. See the errors above."
    leave 1
  fi
  echo "$newest $idle" >"$history"
}

choose_launcher() {
  case $WEFT_LAUNCHER in
    # Since Slurm 22.05, srun does not inherit --cpus-per-task.
    srun) launcher=(srun --mpi=pmix --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}") ;;
    mpirun) launcher=(mpirun --bind-to none ${SLURM_NTASKS:+-n "$SLURM_NTASKS"}) ;;
    *)
      say "WEFT_LAUNCHER is '$WEFT_LAUNCHER'. Set it to mpirun or srun."
      leave 2
      ;;
  esac
}

# In the background, because bash runs no trap until a foreground command has ended.
train() {
  "${launcher[@]}" "$WEFT" train "$@" &
  local pid=$!
  trap 'warned=1; kill -USR1 $pid 2>/dev/null' USR1
  # A trap ends a wait early; once the launcher is gone, wait gives its status.
  while kill -0 $pid 2>/dev/null; do wait $pid; done
  wait $pid
}

worth_another_start() {
  # A warning that comes during the launch kills what has no handler yet.
  (($1 == stopped_early || $1 == lost || $1 == killed || (warned && $1 > 128)))
}

# scancel signals the ranks before this script, so only the job's state tells in time.
ended_by_slurm() {
  local state
  state=$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T)
  ((terminated)) || [[ -n $state && $state != RUNNING ]]
}

warned=0 terminated=0
trap 'warned=1' USR1
trap 'terminated=1' TERM

run_dir=$("$WEFT" show-deck "$@" --key run.dir) || leave $?
choose_launcher
give_up_without_progress "$run_dir"
say "start $((${SLURM_RESTART_COUNT:-0} + 1)) on $SLURM_JOB_NODELIST, in $run_dir"
train "$@"
status=$?

# After a pre-emption or a node failure Slurm requeues the job itself, so the history stays.
if ended_by_slurm; then exit $status; fi
worth_another_start $status || leave $status
say "weft exited with $status; requeueing"
scontrol requeue "$SLURM_JOB_ID"
exit $status
