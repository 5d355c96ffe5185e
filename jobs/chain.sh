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
# shellcheck source=jobs/submit.sh
source "$jobs/submit.sh"

cannot_read() { refuse "cannot read $1"; }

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
check_model "$deck" "$run_dir" "$@"
check_export_dir "$export_dir" "$run_dir"
tokens=$run_dir-tokens
"$WEFT" show-deck "$deck" "$@" --data.train="$tokens" >/dev/null
mkdir -p "$(dirname "$tokens")"

submit tokenize "$command_job" tokenize --tokenizer "$tokenizer" --append-eos --output "$tokens" \
  "${files[@]}"
submit train "$train_job" "$deck" "$@" --data.train="$tokens"
submit export "$command_job" export "$run_dir" "$export_dir"
