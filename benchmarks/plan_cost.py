#!/usr/bin/env python3
"""What it costs to plan Llama 3 70B on 1,024 ranks, to search its layouts and to check all ranks.

Times are CPU times, on one core. Exits 1 if the plan takes over 5 s.
"""

import argparse
import os
import subprocess
import sys

from measure import BENCHMARKS, parse_arguments

DECK = BENCHMARKS.parent / "input/llama-3-70b.ini"
MOST_SECONDS = 5


def cost(command: list[str]) -> tuple[float, float]:
    """Returns the command's CPU time in seconds and its peak resident size in MiB."""
    # GNU time starts the command from a small process, so that none of Python's memory counts.
    timed = ["time", "--format=%U %S %M", *command]
    alone = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(timed, env=alone, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(result.stderr)
    user, system, kib = map(float, result.stderr.splitlines()[-1].split())
    return user + system, kib / 1024


def main() -> None:
    arguments = parse_arguments(argparse.ArgumentParser(description=__doc__))
    command = [str(arguments.weft), "plan", str(DECK), "--ranks=1024", *arguments.overrides]
    print(f"{'':<16}{'seconds':>8}{'peak MiB':>10}")
    for flags in ([], ["--search"], ["--check"]):
        seconds, mib = cost([*command, *flags])
        print(f"{' '.join(['plan', *flags]):<16}{seconds:>8.2f}{mib:>10.0f}", flush=True)
        if not flags and seconds > MOST_SECONDS:
            sys.exit(f"the plan takes over {MOST_SECONDS} s")


if __name__ == "__main__":
    main()
