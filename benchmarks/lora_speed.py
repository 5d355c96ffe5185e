#!/usr/bin/env python3
"""Measures LoRA on the shapes of Llama 3 8B, beside compiled PEFT and beside `weft plan`.

    lora_speed.py bf16 fp8 recompute checkpoint peft --weft build/cuda/bin/weft

bf16, fp8   weft in that precision
recompute   bf16 with full recomputation, which needs the least memory
checkpoint  the disk space of a run's first checkpoint, and of each further one (16 GB in all)
peft        peft_baseline.py, and the ratio of weft's bf16 speed to it if that ran before

Speed is the median over the steps after the warm-up. Memory is the peak that each program reports.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from measure import (
    BENCHMARKS,
    GIB,
    WORKLOADS,
    add_step_counts,
    median_speed,
    observe,
    parse_arguments,
    train,
    train_on_random_tokens,
    write_tokens,
)

WORKLOAD = "llama-8b-lora"
CASES: dict[str, dict[str, object]] = {
    "bf16": {},
    "fp8": {"train.precision": "fp8"},
    "recompute": {"memory.recompute": "full"},
}
ROW = "{:<12}{:>10}{:>10}{:>10}{:>10}{:>14}{:>11}"
HEADINGS = ("case", "tokens/s", "planned", "peak GiB", "planned", "first step s", "weft/PEFT")


def measure_weft(case: str, arguments: argparse.Namespace) -> float:
    settings = {**CASES[case], "train.steps": arguments.warmup + arguments.steps}
    run = train_on_random_tokens(arguments, WORKLOAD, settings)
    if arguments.verbose:
        print(run.process.output, file=sys.stderr)
    speed = median_speed(run.metrics[arguments.warmup :])
    command = [arguments.weft, "plan", WORKLOADS / WORKLOAD / "deck.ini", "--ranks=1", "--json"]
    command += [f"--gpu={arguments.gpu}", *(f"--{key}={value}" for key, value in settings.items())]
    plan = json.loads(observe([*command, *arguments.overrides]).output.splitlines()[-1])
    speeds = f"{speed:,.0f}", f"{plan['estimated']['tokens_per_s']:,.0f}"
    sizes = (f"{size / GIB:.2f}" for size in (run.peak("device_bytes"), plan["device_bytes"]))
    print(ROW.format(case, *speeds, *sizes, f"{run.process.ready_s:.1f}", "").rstrip(), flush=True)
    return speed


def measure_peft(arguments: argparse.Namespace, weft_speed: float | None) -> None:
    command = [sys.executable, BENCHMARKS / "peft_baseline.py", WORKLOAD]
    command += [f"--warmup={arguments.warmup}", f"--steps={arguments.steps}"]
    lines = observe(command).output.splitlines()
    report = json.loads(next(line for line in lines if line.startswith('{"workload"')))
    speed = report["tokens_per_s"]
    figures = f"{speed:,.0f}", "", f"{report['peak_gib']:.2f}", "", f"{report['first_step_s']:.1f}"
    print(ROW.format("peft", *figures, f"{weft_speed / speed:.3f}" if weft_speed else "").rstrip())


def measure_checkpoints(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        tokens = write_tokens(Path(folder, "tokens.bin"), np.arange(2**16) % 256)
        settings = {"data.train": tokens, "train.steps": 2, "checkpoint.every": 1}
        run = train(arguments, WORKLOAD, Path(folder, "run"), settings)
        first, second = (
            {file.stat().st_ino: file.stat().st_size for file in checkpoint.iterdir()}
            for checkpoint in sorted(Path(folder).glob("run/checkpoints/step-*"))
        )
    further = sum(size for inode, size in second.items() if inode not in first)
    print(
        f"The first checkpoint takes {sum(first.values()) / 1e9:.2f} GB, and each further one "
        f"{further / 1e9:.2f} GB. The first step ended after {run.process.ready_s:.1f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=[*CASES, "checkpoint", "peft"])
    parser.add_argument("--gpu", default="h100", help="the GPU to plan for (default: %(default)s)")
    add_step_counts(parser, warmup=2, steps=4)
    parser.add_argument("--verbose", action="store_true", help="show weft's log")
    arguments = parse_arguments(parser)

    print(ROW.format(*HEADINGS), flush=True)
    speeds: dict[str, float] = {}
    for case in arguments.cases:
        if case == "peft":
            measure_peft(arguments, speeds.get("bf16"))
        elif case == "checkpoint":
            measure_checkpoints(arguments)
        else:
            speeds[case] = measure_weft(case, arguments)


if __name__ == "__main__":
    main()
