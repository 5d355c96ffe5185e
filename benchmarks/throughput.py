#!/usr/bin/env python3
"""Trains each workload in weft and then in torch_baseline.py, and prints the ratio of their speeds.

    throughput.py gpt2-124m llama-1b --weft build/cuda/bin/weft
    OMP_NUM_THREADS=1 throughput.py cpu-llama --rounds 5
    throughput.py llama-1b --weft-only --memory.zero=3
    throughput.py llama-6b --weft-only --warmup 1 --steps 3

Speed is the median over the steps after the warm-up. Memory is the peak that each program reports
for the GPU, and the peak resident size for the cpu-* workloads. The first step is timed from
launch, so it includes start-up and compilation.
"""

import argparse
import json
import statistics
import sys
from dataclasses import dataclass

from measure import (
    BENCHMARKS,
    GIB,
    WORKLOADS,
    add_step_counts,
    median_speed,
    observe,
    parse_arguments,
    read_deck,
    train_on_random_tokens,
)

ROW = "{:<16}{:<9}{:>10}{:>10}{:>10}{:>14}{:>11}"
HEADINGS = ("workload", "program", "tokens/s", "TFLOP/s", "peak GiB", "first step s", "weft/torch")


@dataclass(frozen=True)
class Figures:
    tokens_per_s: float
    tflops: float
    peak_gib: float
    first_step_s: float


def runs_on_cpu(workload: str) -> bool:
    return workload.startswith("cpu-")


def tokens_per_step(workload: str) -> int:
    deck = read_deck(workload)
    return deck.getint("train", "global-batch") * deck.getint("data", "sequence-length")


def measure_weft(workload: str, arguments: argparse.Namespace) -> Figures:
    steps = {"train.steps": arguments.warmup + arguments.steps}
    run = train_on_random_tokens(arguments, workload, steps)
    if arguments.verbose:
        print(run.process.output, file=sys.stderr)
    timed = run.metrics[arguments.warmup :]
    peak = run.process.resident_bytes if runs_on_cpu(workload) else run.peak("device_bytes")
    return Figures(
        median_speed(timed),
        statistics.median(line["tflops"] for line in timed),
        peak / GIB,
        run.process.ready_s,
    )


def measure_pytorch(workload: str, arguments: argparse.Namespace) -> Figures:
    command = [sys.executable, BENCHMARKS / "torch_baseline.py", workload]
    command += [f"--warmup={arguments.warmup}", f"--steps={arguments.steps}"]
    if runs_on_cpu(workload):
        command += ["--eager", "--device=cpu", "--precision=fp32"]
    mark = '{"workload"'
    process = observe(command, lambda log: mark.encode() in log.read_bytes())
    report = json.loads(next(line for line in process.output.splitlines() if line.startswith(mark)))
    # The PyTorch baseline prints only when it finishes, so the end of its first step is estimated
    # by subtracting the later steps.
    later_steps = arguments.warmup + arguments.steps - 1
    later_s = later_steps * tokens_per_step(workload) / report["tokens_per_s"]
    peak_gib = process.resident_bytes / GIB if runs_on_cpu(workload) else report["peak_gib"]
    return Figures(report["tokens_per_s"], report["tflops"], peak_gib, process.ready_s - later_s)


def print_row(workload: str, program: str, figures: Figures, ratio: str = "") -> None:
    speed = f"{figures.tokens_per_s:,.0f}", f"{figures.tflops:.3g}"
    costs = f"{figures.peak_gib:.2f}", f"{figures.first_step_s:.1f}"
    print(ROW.format(workload, program, *speed, *costs, ratio).rstrip(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=sorted(p.name for p in WORKLOADS.iterdir()))
    parser.add_argument("--weft-only", "--no-peer", action="store_true", help="skip PyTorch")
    add_step_counts(parser, warmup=3, steps=8)
    parser.add_argument("--rounds", type=int, default=1, help="how often the programs alternate")
    parser.add_argument("--verbose", action="store_true", help="show weft's log")
    arguments = parse_arguments(parser)

    print(ROW.format(*HEADINGS), flush=True)
    for workload in arguments.workloads:
        ratios = []
        for _ in range(arguments.rounds):
            ours = measure_weft(workload, arguments)
            print_row(workload, "weft", ours)
            if not arguments.weft_only:
                pytorch = measure_pytorch(workload, arguments)
                ratios.append(ours.tokens_per_s / pytorch.tokens_per_s)
                print_row(workload, "pytorch", pytorch, f"{ratios[-1]:.3f}")
        if len(ratios) > 1:
            print(ROW.format(workload, "median", *[""] * 4, f"{statistics.median(ratios):.3f}"))


if __name__ == "__main__":
    main()
