#!/bin/bash
# The body of the training jobs: supervise.sh DECK [OVERRIDES]. It launches the ranks, passes Slurm's
# warning on to them, and requeues the job if another start can carry the run on.
set +e -uo pipefail
shopt -s extglob

readonly stopped_early=75 lost=69
readonly most_idle_starts=${WEFT_IDLE_STARTS:-3}
readonly history=$PWD/.weft-job-$SLURM_JOB_ID
# One element of an array has the array's own number, which would stand for them all.
readonly job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}

say() { echo "weft job $job: $*" >&2; }

# A busy controller fails now and then. Brief, since Slurm may be about to kill this script.
retry() {
  local pause
  for pause in 1 2 4 8; do
    "$@" && return
    sleep $pause
  done
  "$@"
}

ask_slurm() { retry squeue --noheader --jobs "$job" --format "$1"; }

requeue() {
  say "$1; requeueing"
  retry scontrol requeue "$job" || say "Slurm would not requeue. Submit the job again to go on."
}

leave() {
  ((terminated)) || rm -f "$history"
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
  echo "$newest $idle" >"$history" && return
  say "cannot count its starts in $history. Submit it from a folder that it can write to."
  leave 2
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
  trap 'kill -USR1 $pid 2>/dev/null' USR1
  # A trap ends a wait early; once the launcher is gone, wait gives its status.
  while kill -0 $pid 2>/dev/null; do wait $pid; done
  wait $pid
}

# Prints nothing if another start would end the same way.
why_start_again() {
  if (($1 == stopped_early)); then
    echo "weft exited with $1, to be run again"
  elif (($1 == lost)); then
    echo "weft exited with $1: a rank, device or link was lost"
  elif (($1 > 128)); then
    # The launcher was quicker than the watchdog. 128 and a signal's number is a rank that died,
    # also of a warning that came before its handler; mpirun has others for a node that it lost.
    echo "${launcher[0]} exited with $1: it lost a rank or node, the first that it names above"
  fi
}

# Slurm requeues nothing at the time limit, and may kill this script before the ranks have ended.
on_sigterm() {
  ((terminated++ == 0)) || return 0
  [[ $(ask_slurm %r) != TimeLimit ]] || requeue "the time limit came before weft had stopped"
}

# scancel signals the ranks before this script, so only the job's state tells in time.
ended_by_slurm() {
  local state
  state=$(ask_slurm %T)
  [[ -z $state || $state == RUNNING ]] || on_sigterm
  ((terminated))
}

terminated=0
trap : USR1
trap on_sigterm TERM

run_dir=$("$WEFT" show-deck "$@" --key run.dir) || leave $?
choose_launcher
give_up_without_progress "$run_dir"
say "start $((${SLURM_RESTART_COUNT:-0} + 1)) on $SLURM_JOB_NODELIST, in $run_dir"
train "$@"
status=$?

# After a pre-emption or a node failure Slurm requeues the job itself, so the history stays.
if ended_by_slurm; then exit $status; fi
reason=$(why_start_again $status)
[[ -n $reason ]] || leave $status
requeue "$reason"
exit $status
