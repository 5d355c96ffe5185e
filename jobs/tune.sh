#!/bin/bash
# Submits three jobs, each to start when the one before has succeeded: tune, DPO and export.
#
#   jobs/tune.sh TUNE_DECK DPO_DECK EXPORT_DIR [--adapter] [--section.key=value ...]
#
# DPO starts from the tuned run. Both decks get the overrides. WEFT_TRAIN_JOB is the training script.
#
# ---- Edit for your site, and the lines at the top of the scripts named here.
export WEFT=${WEFT:-weft}
jobs=$(dirname "$(realpath "$0")")
train_job=${WEFT_TRAIN_JOB:-$jobs/one-node.sbatch}
command_job=$jobs/command.sbatch
# ----
set -euo pipefail
# shellcheck source=jobs/submit.sh
source "$jobs/submit.sh"

(($# >= 3)) || usage
tune_deck=$1 dpo_deck=$2 export_dir=$3
shift 3
export_flags=()
if [[ ${1:-} == --adapter ]]; then
  export_flags=("$1")
  shift
fi

# These also refuse a bad deck now, before any job has waited in the queue.
tuned=$("$WEFT" show-deck "$tune_deck" "$@" --key run.dir)
check_model "$tune_deck" "$tuned" "$@"
check_export_dir "$export_dir" "$tuned"
dpo=("$dpo_deck")
for word; do
  [[ $word != --model.path ]] || refuse "write --model.path=PATH as one word."
  [[ $word == --model.path=* ]] || dpo+=("$word")
done
dpo+=(--model.path="$tuned")
preferred=$("$WEFT" show-deck "${dpo[@]}" --key run.dir)
check_export_dir "$export_dir" "$preferred"
[[ $preferred != "$tuned" ]] || refuse "both decks have the run.dir $tuned. Give each its own."
[[ $("$WEFT" show-deck "${dpo[@]}" --key model.task) == preference ]] ||
  refuse "$dpo_deck is no deck for DPO. Set model.task = preference in it."
if ((${#export_flags[@]} > 0)) && [[ $("$WEFT" show-deck "${dpo[@]}" --key lora.rank) == 0 ]]; then
  refuse "$dpo_deck trains no adapter. Set lora.rank in it, or leave out --adapter."
fi

submit tune "$train_job" "$tune_deck" "$@"
submit dpo "$train_job" "${dpo[@]}"
submit export "$command_job" export "$preferred" "$export_dir" "${export_flags[@]}"
