#!/usr/bin/env python3
"""Rehearses the jobs of cluster-jobs/ on this GPU, for nodes of 8 H100s with 400 Gb/s each.

    cluster_speed.py --weft build/cuda/bin/weft
    cluster_speed.py llama-70b-bf16 --no-free-links --parallel.virtual-stages=5

Each job is rehearsed with emulated links and with free ones, and the plan's estimate stands beside
them. Other options go to `weft rehearse`. Exits 1 if a job fails, misses its target, or is planned
over 5% out.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DECKS = Path(__file__).resolve().parent / "cluster-jobs"
PLAN_TOLERANCE = 0.05
ROW = "{:<22}{:>16}{:>9}{:>11}{:>12}{:>9}{:>8}{:>9}{:>8}{:>7}"
HEADINGS = ("job", "unit", "target", "rehearsed", "free links", "planned", "error", "exposed")


@dataclass(frozen=True)
class Job:
    deck: str
    ranks: int
    unit: str
    least_rate: float = 0
    most_exposed: float = 1
    options: tuple[str, ...] = ()

    def rate(self, result: dict[str, Any]) -> float:
        return float(
            result["tflops"] if self.unit == "TFLOP/s" else result["tokens_per_s"] / self.ranks
        )


JOBS = {
    "llama-8b-fp8": Job("llama-8b-fp8", 8, "tokens/s a GPU", 16_500),
    "llama-70b-fp8": Job("llama-70b-fp8", 64, "tokens/s a GPU", 1_800),
    "llama-70b-bf16": Job("llama-70b-bf16", 64, "TFLOP/s", 530),
    "qwen3-30b-a3b": Job("qwen3-30b-a3b", 16, "TFLOP/s", 360),
    "llama-8b-128k-ulysses": Job("llama-8b-128k", 16, "TFLOP/s", most_exposed=0.03),
    "llama-8b-128k-ring": Job(
        "llama-8b-128k", 16, "TFLOP/s", most_exposed=0.03, options=("--parallel.context-mode=ring",)
    ),
}


def rehearse(weft: Path, job: Job, options: list[str], log: Path | None) -> dict[str, Any]:
    command = [str(weft), "rehearse", str(DECKS / f"{job.deck}.ini"), f"--ranks={job.ranks}"]
    command += ["--json", "--gpu=h100", "--network=ib-ndr", *job.options, *options]
    line = subprocess.check_output(command, text=True).splitlines()[-1]
    if log:
        with log.open("a") as file:
            print(json.dumps({"command": command, **json.loads(line)}), file=file)
    return dict(json.loads(line))


def print_row(name: str, real: dict[str, Any], free: dict[str, Any] | None) -> bool:
    """Returns whether the job meets its targets."""
    job = JOBS[name]
    rate = job.rate(real)
    planned = rate * real["step_s"] / real["planned_step_s"]
    error = planned / rate - 1
    exposed = sum(real["exposed_s"].values()) / real["step_s"]
    target = f"{job.least_rate:,.0f}" if job.least_rate else f"< {job.most_exposed:.0%}"
    rates = f"{rate:,.0f}", f"{job.rate(free):,.0f}" if free else "-", f"{planned:,.0f}"
    shares = f"{error:+.1%}", f"{exposed:.1%}", f"{real['bubble']:.1%}"
    gib = f"{real['device_bytes'] / 2**30:.1f}"
    row = ROW.format(name, job.unit, target, *rates, *shares, gib)
    print(row + ("" if real["finite"] else "  NOT FINITE"), flush=True)
    is_fast = rate >= job.least_rate and exposed < job.most_exposed
    return bool(is_fast and abs(error) <= PLAN_TOLERANCE and real["finite"])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(JOBS)} (default: all)")
    parser.add_argument("--weft", type=Path, default=Path("build/cuda/bin/weft"))
    parser.add_argument("--no-free-links", action="store_true", help="halves the time")
    parser.add_argument("--log", type=Path, help="gets each rehearsal's JSON")
    arguments, options = parser.parse_known_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")

    print(ROW.format(*HEADINGS, "bubble", "GiB"))
    all_met = True
    for name in arguments.jobs or JOBS:
        try:
            real = rehearse(arguments.weft, JOBS[name], options, arguments.log)
            free = None
            if not arguments.no_free_links:
                free_options = [*options, "--free-links"]
                free = rehearse(arguments.weft, JOBS[name], free_options, arguments.log)
            all_met &= print_row(name, real, free)
        except subprocess.CalledProcessError as error:
            print(f"{name:<22}failed with exit status {error.returncode}", flush=True)
            all_met = False
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
