#!/usr/bin/env python3
"""Compares `weft plan` with real runs, and weft's memory accounting with the system's.

    plan_accuracy.py gpt2-124m llama-1b --weft build/cuda/bin/weft --planner build/cpu/bin/weft
    plan_accuracy.py wide-llama --ranks 4 --gpu none --parallel.tensor=2
    plan_accuracy.py runs/finished --ranks 8

A workload is trained for a few steps. A run folder is only read, so it has no system figure. The
system figure is the peak memory of the largest process: from nvidia-smi on a GPU, and its resident
size on a CPU. `reserve` is the system figure minus weft's own count, which is device_bytes on a GPU
and device_bytes + host_bytes on a CPU.

Exits 1 if planned memory is over 3% from the count, if the reserve is over 3% of the count plus
what the libraries may take, or if the planned speed on one GPU is over 10% out.
"""

import argparse
import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from measure import (
    GIB,
    WORKLOADS,
    add_step_counts,
    median_speed,
    parse_arguments,
    read_json_lines,
    train_on_random_tokens,
)

MEMORY_TOLERANCE, SPEED_TOLERANCE = 0.03, 0.1
# The allowance for memory that weft does not count. On a GPU that is the CUDA context and
# libraries. On a CPU it is the program, MPI, BLAS's buffers and the tokens.
LIBRARY_BYTES = {"gpu": GIB, "cpu": GIB // 10}
ROW = "{:<18}{:>11}{:>9}{:>11}{:>9}{:>12}{:>9}{:>10}{:>10}{:>8}"
HEADINGS = ("run", "device GiB", "planned", "host GiB", "planned", "system GiB", "reserve")
SPEED_HEADINGS = ("tokens/s", "planned", "error")

Metrics = list[dict[str, Any]]


@contextmanager
def watching_gpus() -> Iterator[list[int]]:
    """Samples the memory in use on the fullest GPU, in bytes, five times a second."""
    readings: list[int] = []
    done = threading.Event()

    def read() -> None:
        command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        readings.append(max(map(int, subprocess.check_output(command).split())) * 2**20)

    def watch() -> None:
        while not done.wait(0.2):
            read()

    read()
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield readings
    finally:
        done.set()
        watcher.join()


def measure(name: str, arguments: argparse.Namespace) -> tuple[Path, Metrics, int | None]:
    """Returns a run's deck, its metrics, and its peak memory as the system measured it."""
    if not (WORKLOADS / name / "deck.ini").is_file() or Path(name, "metrics.jsonl").is_file():
        return Path(name, "deck.ini"), read_json_lines(Path(name, "metrics.jsonl")), None
    deck = WORKLOADS / name / "deck.ini"
    steps = {"train.steps": arguments.warmup + arguments.steps}
    if arguments.gpu == "none":
        run = train_on_random_tokens(arguments, name, steps, arguments.ranks)
        return deck, run.metrics, run.process.resident_bytes
    with watching_gpus() as readings:
        run = train_on_random_tokens(arguments, name, steps, arguments.ranks)
    return deck, run.metrics, max(readings) - readings[0]


def compare(name: str, arguments: argparse.Namespace) -> list[str]:
    """Prints one run's row of the table, and returns a message for each exceeded tolerance."""
    deck, metrics, system = measure(name, arguments)
    command = [arguments.planner or arguments.weft, "plan", deck, "--json", *arguments.overrides]
    command += [f"--ranks={arguments.ranks}", f"--gpu={arguments.gpu}"]
    plan = json.loads(subprocess.check_output(command))
    on_cpu = arguments.gpu == "none"

    faults, cells = [], []
    peaks = {key: max(line[key] for line in metrics) for key in ("device_bytes", "host_bytes")}
    for key, peak in peaks.items():
        cells += [f"{peak / GIB:.3f}", f"{plan[key] / GIB:.3f}"]
        if abs(plan[key] - peak) > MEMORY_TOLERANCE * peak:
            faults.append(f"{name}: planned {key} is {plan[key]}, and measured {peak}")
    if system is None:
        cells += ["-", "-"]
    else:
        count = peaks["device_bytes"] + (peaks["host_bytes"] if on_cpu else 0)
        cells += [f"{system / GIB:.3f}", f"{(system - count) / GIB:.3f}"]
        slack = MEMORY_TOLERANCE * count
        if not -slack <= system - count <= slack + LIBRARY_BYTES["cpu" if on_cpu else "gpu"]:
            faults.append(f"{name}: weft counts {count} bytes, and the system {system}")

    speed = median_speed(metrics[arguments.warmup :])
    planned = plan["estimated"]["tokens_per_s"]
    error = planned / speed - 1
    print(ROW.format(name, *cells, f"{speed:,.0f}", f"{planned:,.0f}", f"{error:+.1%}"), flush=True)
    if not on_cpu and arguments.ranks == 1 and abs(error) > SPEED_TOLERANCE:
        faults.append(f"{name}: the planned speed is {error:+.1%} out")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", help="names in workloads/, or run folders")
    parser.add_argument("--planner", help="the executable that plans (default: --weft)")
    parser.add_argument("--gpu", default="h100", help="as for weft plan (default: %(default)s)")
    parser.add_argument("--ranks", type=int, default=1)
    add_step_counts(parser, warmup=3, steps=3)
    arguments = parse_arguments(parser)

    print(ROW.format(*HEADINGS, *SPEED_HEADINGS), flush=True)
    if faults := [fault for name in arguments.runs for fault in compare(name, arguments)]:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
