#!/bin/bash
# Submits three jobs, each to start when the one before has succeeded: tokenise, train and export.
#
#   jobs/chain.sh DECK TOKENIZER EXPORT_DIR FILE... [--section.key=value ...]
#
# The FILEs become data.train, and TOKENIZER is exported too. WEFT_TRAIN_JOB is the training script.
#
# ---- Edit for your site, and the lines at the top of the scripts named here.
export WEFT=${WEFT:-weft}
jobs=$(dirname "$(realpath "$0")")
train_job=${WEFT_TRAIN_JOB:-$jobs/one-node.sbatch}
command_job=$jobs/command.sbatch
# ----
set -euo pipefail

usage() {
  sed -n '2,6s/^# \?//p' "$0" >&2
  exit 2
}

refuse() {
  echo "chain.sh: $1" >&2
  exit 2
}

cannot_read() { refuse "cannot read $1"; }

check_export_dir() {
  [[ -d $export_dir || ! -e $export_dir ]] || refuse "$export_dir is a file. Export to a folder."
  [[ $(realpath -m -- "$export_dir") != "$(realpath -m -- "$run_dir")" ]] ||
    refuse "$export_dir is run.dir. Export to a folder of its own."
  local file
  for file in "$export_dir"/{config.json,*.safetensors,pytorch_model*.bin,index.h5,metrics.jsonl}; do
    [[ ! -e $file ]] || refuse "$export_dir already holds a model or a run ($file). Choose another."
  done
}

# check_model OVERRIDE...: a run starts from its own checkpoint, else run.from, else model.path.
check_model() {
  local key path saved=("$run_dir"/checkpoints/step-????????)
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

(($# >= 4)) || usage
deck=$1 tokenizer=$2 export_dir=$3
shift 3
[[ $tokenizer == bytes || -r $tokenizer ]] || cannot_read "$tokenizer"
files=()
while (($# > 0)) && [[ $1 != --* ]]; do
  [[ -r $1 ]] || cannot_read "$1"
  files+=("$1")
  shift
done
((${#files[@]} > 0)) || usage
for word; do
  [[ ${word%%=*} != --data.train ]] || refuse "the FILEs become data.train. Leave out $word."
done
[[ " $*" == *" --data.tokenizer"[=\ ]* ]] || set -- "$@" --data.tokenizer="$tokenizer"

# This also refuses a bad deck now, before any job has waited in the queue.
run_dir=$("$WEFT" show-deck "$deck" "$@" --key run.dir)
check_model "$@"
check_export_dir
tokens=$run_dir-tokens
"$WEFT" show-deck "$deck" "$@" --data.train="$tokens" >/dev/null
mkdir -p "$(dirname "$tokens")"

job=
submit tokenize "$command_job" tokenize --tokenizer "$tokenizer" --append-eos --output "$tokens" \
  "${files[@]}"
submit train "$train_job" "$deck" "$@" --data.train="$tokens"
submit export "$command_job" export "$run_dir" "$export_dir"
