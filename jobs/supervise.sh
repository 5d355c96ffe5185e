#!/bin/bash
# The body of the training jobs: supervise.sh DECK [OVERRIDES]. It launches the ranks, passes Slurm's
# warning on to them, and requeues the job if another start can carry the run on.
set +e -uo pipefail
shopt -s extglob

readonly stopped_early=75 lost=69
readonly most_idle_starts=${WEFT_IDLE_STARTS:-3}
readonly history=$PWD/.weft-job-$SLURM_JOB_ID
# One element of a job array shares the array's id, which would address all of its elements.
readonly job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}

say() { echo "weft job $job: $*" >&2; }

# A busy controller fails now and then. The retries are brief, since Slurm may soon kill this
# script.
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
  requeued=1
  say "$1; requeueing"
  retry scontrol requeue "$job" || say "Slurm would not requeue. Submit the job again to go on."
}

# requeue_without FILE REASON: also bars the job from the nodes that a failed audit has listed.
# Slurm changes only a job that is waiting, and by then it has sent SIGTERM to all of this script.
requeue_without() {
  local nodes earlier
  nodes=$(grep -xE '[[:alnum:]][[:alnum:]._-]*' "$1" | paste -sd,)
  earlier=$(ask_slurm %x)
  [[ $earlier != '(null)' ]] || earlier=''
  trap '' TERM
  requeue "$2, so the job is to run without $nodes"
  retry scontrol update JobId="$job" ExcNodeList="${earlier:+$earlier,}$nodes" ||
    say "Slurm would not exclude $nodes, so the job may meet the fault again."
}

leave() {
  ((terminated)) || rm -f "$history"
  exit "$1"
}

# shorten_interval DECK [OVERRIDES]: Slurm took the nodes away before the last start had saved, so
# the rest of this job saves three times as often, down to once a minute.
shorten_interval() {
  local -A seconds=([s]=1 [m]=60 [h]=3600 [d]=86400)
  [[ " $*" != *" --checkpoint.every"[=\ ]* ]] || return 0
  if ((interval == 0)); then
    [[ $("$WEFT" show-deck "$@" --key checkpoint.every) =~ ^([0-9]+)([smhd])$ ]] || return 0
    interval=$((BASH_REMATCH[1] * ${seconds[${BASH_REMATCH[2]}]}))
  fi
  ((interval <= 60)) || interval=$((interval < 180 ? 60 : interval / 3))
  say "the last start was interrupted before it had saved; now saving every ${interval}s"
}

# give_up_without_progress RUN_DIR DECK [OVERRIDES]
# Starts are counted before the launch, since a node that fails takes this script with it.
give_up_without_progress() {
  local checkpoints=("$1"/checkpoints/step-+([0-9])) before='' idle=0 ending=''
  local newest=${checkpoints[-1]##*/}
  [[ ! -f $history ]] || read -r before idle interval ending <"$history"
  if [[ $newest != "$before" ]]; then
    idle=0
  elif [[ $ending == interrupted ]]; then
    shorten_interval "${@:2}"
  else
    idle=$((idle + 1))
  fi
  if ((idle >= most_idle_starts)); then
    say "giving up: $idle starts in a row saved no checkpoint in $1. See the errors above."
    leave 1
  fi
  record="$newest $idle $interval"
  echo "$record" >"$history" && return
  say "cannot count its starts in $history. Submit it from a folder that it can write to."
  leave 2
}

# The seconds from Slurm's SIGTERM to its SIGKILL.
kill_wait() {
  if [[ $(scontrol show config 2>/dev/null) =~ KillWait\ *=\ *([0-9]+) ]]; then
    echo "${BASH_REMATCH[1]}"
  else
    echo 30
  fi
}

choose_launcher() {
  local flags
  read -ra flags <<<"${WEFT_LAUNCHER_FLAGS:-}"
  case $WEFT_LAUNCHER in
    srun)
      # Since Slurm 22.05, srun does not inherit --cpus-per-task.
      launcher=(srun --mpi="${WEFT_MPI:-pmix}" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}")
      # --gpus-per-task would bar each rank from its neighbours' GPUs, which NCCL has to reach.
      [[ -z ${SLURM_GPUS_PER_TASK:-} ]] || launcher+=(--gpu-bind=none)
      # srun would bind half of the ranks far from their GPUs, so weft is left to bind them.
      [[ -z ${SLURM_GPUS_ON_NODE:-} || ${flags[*]}${SLURM_CPU_BIND+cpu-bind} == *cpu-bind* ]] ||
        launcher+=(--cpu-bind=none)
      ;;
    mpirun)
      launcher=(mpirun ${SLURM_NTASKS:+-n "$SLURM_NTASKS"})
      [[ ${flags[*]} == *-bind-to* ]] || launcher+=(--bind-to none)
      # By default Open MPI kills the ranks within two seconds of SIGTERM, which ends their save.
      export OMPI_MCA_odls_base_sigkill_timeout=${OMPI_MCA_odls_base_sigkill_timeout:-$(kill_wait)}
      ;;
    *)
      say "WEFT_LAUNCHER is '$WEFT_LAUNCHER'. Set it to mpirun or srun."
      leave 2
      ;;
  esac
  launcher+=("${flags[@]}")
}

# A launcher drops a signal that comes while it starts the ranks, so the warning is repeated.
pass_warning_on() {
  while kill -USR1 "$1"; do sleep 10; done &>/dev/null &
}

train() {
  if ((warned || terminated)); then
    say "Slurm's signal came before the launch, so nothing is started"
    return $stopped_early
  fi
  # In the background, because bash runs no trap until a foreground command has ended.
  "${launcher[@]}" "$WEFT" train "$@" &
  local pid=$!
  trap 'pass_warning_on $pid; trap : USR1' USR1
  ((warned == 0)) || pass_warning_on $pid
  # A trap ends a wait early; once the launcher is gone, wait gives its status.
  while kill -0 $pid 2>/dev/null; do wait $pid; done
  wait $pid
}

# Prints the reason to requeue after this exit status, or nothing if another start would fail too.
why_start_again() {
  if (($1 == stopped_early)); then
    echo "weft exited with $1, to be run again"
  elif (($1 == lost)); then
    echo "weft exited with $1: a rank, device or link was lost"
  elif (($1 > 128)); then
    # The launcher was quicker than the watchdog. 128 plus a signal's number means that a rank died,
    # perhaps of a warning that came before its handler. mpirun uses other codes for a lost node.
    echo "${launcher[0]} exited with $1: it lost a rank or node, the first that it names above"
  fi
}

# Slurm requeues nothing at the time limit, and may kill this script before the ranks have ended.
on_sigterm() {
  ((terminated++ == 0)) || return 0
  ((requeued == 0)) || return 0
  if [[ $(ask_slurm %r) == TimeLimit ]]; then
    requeue "the time limit came before weft had stopped"
  elif [[ -n $record ]]; then
    echo "$record interrupted" >"$history"
  fi
}

# scancel signals the ranks before this script, so only the job's state tells in time.
ended_by_slurm() {
  local state
  state=$(ask_slurm %T)
  [[ -z $state || $state == RUNNING ]] || on_sigterm
  ((terminated))
}

terminated=0 requeued=0 warned=${warned:-0} interval=0 record=''
trap 'warned=1' USR1
trap on_sigterm TERM

run_dir=$("$WEFT" show-deck "$@" --key run.dir) || leave $?
choose_launcher
give_up_without_progress "$run_dir" "$@"
((interval == 0)) || set -- "$@" --checkpoint.every="${interval}s"
say "start $((${SLURM_RESTART_COUNT:-0} + 1)) on $SLURM_JOB_NODELIST, in $run_dir"
faulty_nodes=$run_dir/faulty-nodes
rm -f "$faulty_nodes"
train "$@"
status=$?

# After a pre-emption or a node failure Slurm requeues the job itself, so the history stays.
if ended_by_slurm; then exit $status; fi
if ((status != 0)) && [[ -s $faulty_nodes ]]; then
  requeue_without "$faulty_nodes" "weft's audit found a hardware fault"
  exit $status
fi
reason=$(why_start_again $status)
[[ -n $reason ]] || leave $status
requeue "$reason"
exit $status
