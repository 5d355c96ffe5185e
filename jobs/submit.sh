#!/bin/bash
# What chain.sh and tune.sh share: checks before anything is queued, and jobs that wait in turn.
job=

usage() {
  sed -n '2,6s/^# \?//p' "$0" >&2
  exit 2
}

refuse() {
  echo "${0##*/}: $1" >&2
  exit 2
}

# check_export_dir EXPORT_DIR RUN_DIR
check_export_dir() {
  local export_dir=$1 run_dir=$2
  [[ -d $export_dir || ! -e $export_dir ]] || refuse "$export_dir is a file. Export to a folder."
  [[ $(realpath -m -- "$export_dir") != "$(realpath -m -- "$run_dir")" ]] ||
    refuse "$export_dir is run.dir. Export to a folder of its own."
  local file
  for file in "$export_dir"/{{,adapter_}config.json,*.safetensors,pytorch_model*.bin,index.h5,metrics.jsonl}; do
    [[ ! -e $file ]] || refuse "$export_dir already holds a model or a run ($file). Choose another."
  done
}

# check_model DECK RUN_DIR OVERRIDE...
# A run starts from its own checkpoint, else run.from, else model.path.
check_model() {
  local deck=$1 key path saved=("$2"/checkpoints/step-????????)
  shift 2
  [[ ! -d ${saved[0]} ]] || return 0
  for key in run.from model.path; do
    path=$("$WEFT" show-deck "$deck" "$@" --key $key)
    [[ -n $path ]] || continue
    [[ -r $path ]] || refuse "cannot read $key, $path. Correct it in the deck, or give --$key=PATH."
    return 0
  done
  refuse "model.path is not set. Add it to the deck, or give --model.path=PATH."
}

# submit NAME SBATCH_ARGUMENT...: the job waits for the one submitted before it.
submit() {
  local after=()
  [[ -z $job ]] || after=(--dependency="afterok:$job" --kill-on-invalid-dep=yes)
  job=$(sbatch --parsable --job-name="weft-$1" "${after[@]}" "${@:2}")
  job=${job%%;*}
  echo "$1: job $job"
}
