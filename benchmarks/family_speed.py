#!/usr/bin/env python3
"""Trains each workload in weft and in transformers_baseline.py, and prints the ratio of speeds.

    family_speed.py gemma3-4b-cut gpt-oss-20b-cut --weft build/cuda/bin/weft

The baselines compile at the same time, and each program is timed with the GPU otherwise idle. A
baseline that fails is tried again with more cautious options, which its row then names.
"""

import argparse
import asyncio
import contextlib
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

from measure import (
    BENCHMARKS,
    GIB,
    WORKLOADS,
    add_step_counts,
    median_speed,
    parse_arguments,
    train_on_random_tokens,
)

ROW = "{:<18}{:<14}{:>10}{:>10}{:>7}  {}"
EAGER = ("--eager", "--no-cudnn")
TURN_S = 15  # The part of the time limit that is kept for timing each baseline.


class BaselineError(Exception):
    pass


class Baseline:
    """A process of transformers_baseline.py, which takes each step only when it is asked to."""

    def __init__(self, workload: str, arguments: argparse.Namespace) -> None:
        self.workload, self.arguments = workload, arguments
        self.options: tuple[str, ...] = ()
        self.process: Any = None
        self.started = time.monotonic()

    @property
    def log(self) -> Path:
        return Path(self.arguments.logs, f"{self.workload}.log")

    def say(self, news: str) -> None:
        elapsed = time.monotonic() - self.started
        print(f"{elapsed:4.0f} s  {self.workload}: {news}", file=sys.stderr, flush=True)

    async def start(self, options: tuple[str, ...] = ()) -> None:
        self.options = options
        shared = [f"--{key}={vars(self.arguments)[key]}" for key in ("device", "warmup", "steps")]
        script = BENCHMARKS / "transformers_baseline.py"
        command = [sys.executable, str(script), self.workload, "--paced", *shared, *options]
        pipe = asyncio.subprocess.PIPE
        with self.log.open("a") as log:
            self.process = await asyncio.create_subprocess_exec(
                *command, stdin=pipe, stdout=pipe, stderr=log
            )

    async def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        while self.process.returncode is None:  # wait() would also wait for the compiler's workers.
            await asyncio.sleep(0.05)

    async def advance(self, key: str, value: str) -> Any:
        """Lets the process take one step, and returns the JSON line in which `key` has `value`."""
        self.process.stdin.write(b"\n")
        while line := await self.process.stdout.readline():
            if line.startswith(b'{"') and (report := json.loads(line)).get(key) == value:
                self.say(line.decode().strip())
                return report
        error = self.log.read_text(errors="replace")[-2000:]
        self.say(f"failed with options {self.options}:\n{error}")
        raise BaselineError(error)

    async def compile(self) -> None:
        try:
            await self.advance("state", "compiled")
        except BaselineError as error:
            in_attention = re.search("cudnn|scaled_dot_product", str(error), re.IGNORECASE)
            await self.start(("--no-cudnn" if in_attention else "--eager-experts",))
            await self.advance("state", "compiled")

    async def attempt(self, work: Any, deadline: float) -> bool:
        """Returns whether the coroutine `work` succeeded in time. If not, the process has ended."""
        try:
            await asyncio.wait_for(work, deadline - time.monotonic())
            return True
        except TimeoutError:
            self.say("ran out of time")
        except BaselineError:
            pass
        await self.stop()
        return False


def measure_weft(workload: str, arguments: argparse.Namespace) -> float:
    steps = {"train.steps": arguments.warmup + arguments.steps}
    run = train_on_random_tokens(arguments, workload, steps)
    with Path(arguments.logs, "weft.log").open("a") as log:
        log.write(run.process.output)
    speed = median_speed(run.metrics[arguments.warmup :])
    peak = f"{run.peak('device_bytes') / GIB:.1f}"
    print(ROW.format(workload, "weft", f"{speed:,.0f}", peak, "", "").rstrip(), flush=True)
    return speed


def print_rows(baseline: Baseline, report: Any, ours: float) -> None:
    rows = [(report, " ".join([*report["kernels"], *baseline.options]))]
    if "without_delta_rule" in report:
        rows.append((report["without_delta_rule"], "with the delta rule left out"))
    for figures, note in rows:
        speed = figures["tokens_per_s"]
        cells = f"{speed:,}", figures.get("peak_gib", ""), f"{ours / speed:.2f}", note
        print(ROW.format(baseline.workload, "transformers", *cells), flush=True)


async def compare(arguments: argparse.Namespace) -> bool:
    end = time.monotonic() + arguments.limit
    baselines = [Baseline(workload, arguments) for workload in arguments.workloads]
    for baseline in baselines:
        await baseline.start()
    # The baselines import their packages meanwhile, and do not touch the GPU.
    ours = {workload: measure_weft(workload, arguments) for workload in arguments.workloads}

    async def measure(baseline: Baseline, eagerly: bool = False) -> None:
        if eagerly:
            await baseline.start(EAGER)
            await baseline.advance("state", "compiled")
        report = await baseline.advance("workload", baseline.workload)
        print_rows(baseline, report, ours[baseline.workload])
        await baseline.stop()

    deadline = end - TURN_S * len(baselines)
    compiled = await asyncio.gather(*(one.attempt(one.compile(), deadline) for one in baselines))
    failed = []
    for baseline, is_ready in zip(baselines, compiled, strict=True):
        if not (is_ready and await baseline.attempt(measure(baseline), end)):
            failed.append(baseline)
    for baseline in failed:
        await baseline.attempt(measure(baseline, eagerly=True), end)
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=sorted(p.name for p in WORKLOADS.iterdir()))
    add_step_counts(parser, warmup=2, steps=4)
    parser.add_argument("--limit", type=float, default=900, help="seconds for the whole comparison")
    parser.add_argument("--logs", default="build/family-speed", help="a folder for the logs")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    arguments = parse_arguments(parser)
    Path(arguments.logs).mkdir(parents=True, exist_ok=True)
    headings = "workload", "program", "tokens/s", "peak GiB", "ratio", "kernels"
    print(ROW.format(*headings), flush=True)
    if not asyncio.run(compare(arguments)):
        sys.exit(f"Some baselines could not be compiled and timed. See {arguments.logs}.")


if __name__ == "__main__":
    main()
