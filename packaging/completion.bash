# shellcheck shell=bash
# bash-completion loads this when weft's arguments are first completed.
eval "$(weft completion)"
