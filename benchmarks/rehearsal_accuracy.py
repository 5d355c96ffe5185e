#!/usr/bin/env python3
"""Compares `weft rehearse --ranks 1` with `weft train` on the same workloads.

    rehearsal_accuracy.py gpt2-124m llama-1b --weft build/cuda/bin/weft

Exits 1 if a rehearsed speed is over 1% from the median of the trained steps after the fifth.
"""

import argparse
import json
import subprocess
import sys

from measure import WORKLOADS, median_speed, parse_arguments, train_on_random_tokens

TOLERANCE = 0.01
STARTING_STEPS = 5
ROW = "{:<20}{:>12}{:>12}{:>8}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--steps", type=int, default=16, help="to train (default: %(default)s)")
    arguments = parse_arguments(parser)

    print(ROW.format("tokens/s", "trained", "rehearsed", "error"))
    worst = 0.0
    for workload in arguments.workloads:
        settings = {"train.steps": arguments.steps, "checkpoint.every": "off"}
        metrics = train_on_random_tokens(arguments, workload, settings).metrics
        trained = median_speed(metrics[STARTING_STEPS:])
        command = [arguments.weft, "rehearse", WORKLOADS / workload / "deck.ini", "--ranks=1"]
        output = subprocess.check_output([*command, "--json", *arguments.overrides], text=True)
        rehearsed = json.loads(output.splitlines()[-1])["tokens_per_s"]
        error = rehearsed / trained - 1
        worst = max(worst, abs(error))
        print(ROW.format(workload, f"{trained:,.0f}", f"{rehearsed:,.0f}", f"{error:+.1%}"))
    return 0 if worst <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
