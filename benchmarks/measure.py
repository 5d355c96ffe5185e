"""Runs weft and measures it from outside. Shared by the benchmark scripts."""

import argparse
import configparser
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

BENCHMARKS = Path(__file__).resolve().parent
WORKLOADS = BENCHMARKS / "workloads"
GIB = 2**30


@dataclass(frozen=True)
class Observation:
    output: str
    ready_s: float  # The time from launch until `is_ready` returned true or the process ended.
    resident_bytes: int  # The peak resident size of the largest process, as Linux reports it.


@dataclass(frozen=True)
class Training:
    process: Observation  # Its `ready_s` is the time until the first step ended.
    metrics: list[dict[str, Any]]

    def peak(self, key: str) -> int:
        return int(max(line[key] for line in self.metrics))


def median_speed(metrics: Sequence[Mapping[str, Any]]) -> float:
    return float(statistics.median(line["tokens_per_s"] for line in metrics))


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_deck(workload: str) -> configparser.ConfigParser:
    deck = configparser.ConfigParser()
    deck.read(WORKLOADS / workload / "deck.ini")
    return deck


def add_step_counts(parser: argparse.ArgumentParser, warmup: int, steps: int) -> None:
    parser.add_argument("--warmup", type=int, default=warmup, help="steps that are not timed")
    parser.add_argument("--steps", type=int, default=steps, help="steps that are timed")


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds --weft, and gathers each --section.key=value in `overrides`."""
    default = os.environ.get("WEFT", BENCHMARKS.parent / "build/cpu/bin/weft")
    parser.add_argument("--weft", default=default, help="the executable (default: %(default)s)")
    parser.epilog = "Each --section.key=value goes to weft."
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.allow_abbrev = False
    arguments, overrides = parser.parse_known_args()
    for override in overrides:
        key, equals, _ = override.partition("=")
        if not (key.startswith("--") and "." in key and equals):
            parser.error(f"unrecognized argument: {override}")
    arguments.overrides = overrides
    return arguments


def observe(
    command: Sequence[object], is_ready: Callable[[Path], bool] = lambda _: True
) -> Observation:
    """Runs a command to completion, polling `is_ready` with the path of its output file."""
    words = [str(word) for word in command]
    with tempfile.NamedTemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(words, stdout=log, stderr=log, env=launch_environment())
        # WNOWAIT leaves the process unreaped for wait4, the only call that reports its memory.
        ended = os.WEXITED | os.WNOHANG | os.WNOWAIT
        while not is_ready(Path(log.name)) and not os.waitid(os.P_PID, process.pid, ended):
            time.sleep(0.01)
        ready_s = time.perf_counter() - started
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output = Path(log.name).read_text(errors="replace")
    if process.returncode != 0:
        sys.exit(f"{output}\nexit status {process.returncode}: {' '.join(words)}")
    return Observation(output, ready_s, usage.ru_maxrss * 1024)


def launch_environment() -> dict[str, str]:
    lines = (BENCHMARKS.parent / "tests/support/mpi.env").read_text().splitlines()
    return dict(line.split("=", 1) for line in lines if line.startswith("OMPI_")) | dict(os.environ)


def read_corpus(prefix: Path) -> NDArray[Any]:
    """Returns all token ids of the Megatron dataset with this path prefix."""
    if Path(f"{prefix}.idx").read_bytes()[17] != 8:
        sys.exit(f"{prefix}.idx: the ids must be 16-bit, as GPT-2's are")
    return np.fromfile(f"{prefix}.bin", "<u2")


def write_tokens(path: Path, tokens: NDArray[Any]) -> Path:
    """Writes an llm.c token file with 32-bit ids."""
    header = np.zeros(256, "<i4")
    header[:3] = 20240801, 7, tokens.size
    path.write_bytes(header.tobytes() + tokens.astype("<u4").tobytes())
    return path


def train(
    arguments: argparse.Namespace,
    workload: str,
    run_dir: Path,
    settings: Mapping[str, object],
    ranks: int = 1,
) -> Training:
    """Trains the workload's deck. The user's overrides win over `settings`."""
    overridden = {override.partition("=")[0] for override in arguments.overrides}
    options = [
        f"--{key}={value}" for key, value in settings.items() if f"--{key}" not in overridden
    ]
    deck, metrics = WORKLOADS / workload / "deck.ini", run_dir / "metrics.jsonl"
    command = ["mpirun", "-n", ranks, arguments.weft, "train", deck, f"--run.dir={run_dir}"]
    process = observe(
        [*command, *options, *arguments.overrides],
        lambda _: metrics.exists() and metrics.stat().st_size > 0,
    )
    return Training(process, read_json_lines(metrics))


def train_on_random_tokens(
    arguments: argparse.Namespace, workload: str, settings: Mapping[str, object], ranks: int = 1
) -> Training:
    vocabulary = json.loads((WORKLOADS / workload / "config.json").read_text())["vocab_size"]
    tokens = np.random.default_rng(0).integers(vocabulary, size=2**22, dtype=np.uint32)
    with tempfile.TemporaryDirectory() as folder:
        data = {"data.train": write_tokens(Path(folder, "tokens.bin"), tokens)}
        return train(arguments, workload, Path(folder, "run"), {**data, **settings}, ranks)
