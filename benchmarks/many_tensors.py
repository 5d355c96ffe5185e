#!/usr/bin/env python3
"""The time that a checkpoint takes when it holds very many small tensors.

The model is workloads/cpu-moe with 60 layers of 256 tiny experts: 46,000 weights, and 139,000
tensors with AdamW's moments. A save and a resume are charged what they add to the same run without
them. The first save of a job is the slowest, because it is read back.

Exits 1 if any of them takes 3 s or more.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from measure import WORKLOADS, parse_arguments, read_json_lines, write_tokens

LIMIT_S = 3
TINY = {
    "hidden_size": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 8,
    "first_k_dense_replace": 0,
    "vocab_size": 64,
}


def seconds_of(*command: object) -> float:
    started = time.perf_counter()
    subprocess.run([str(word) for word in command], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def measure(arguments: argparse.Namespace, folder: Path) -> dict[str, float]:
    shape = {**TINY, "num_hidden_layers": arguments.layers, "n_routed_experts": arguments.experts}
    run = folder / "run"
    train = [
        *(arguments.weft, "train", WORKLOADS / "cpu-moe/deck.ini"),
        *(f"--model.set={key}={value}" for key, value in shape.items()),
        f"--data.train={write_tokens(folder / 'tokens.bin', np.arange(4096) % 64)}",
        *("--data.sequence-length=8", "--train.global-batch=1", "--train.micro-batch=1"),
        *arguments.overrides,
    ]
    plain = seconds_of(*train, f"--run.dir={folder / 'plain'}", "--run.stop-at=1")
    saving = seconds_of(*train, f"--run.dir={run}", "--run.stop-at=1", "--checkpoint.every=1")
    times = {
        "save": saving - plain,
        "resume": seconds_of(*train, f"--run.dir={run}", "--run.stop-at=2") - plain,
        "export": seconds_of(arguments.weft, "export", run, folder / "hub"),
        "inspect": seconds_of(arguments.weft, "inspect", run, "--check", "--json"),
        "inspect the export": seconds_of(arguments.weft, "inspect", folder / "hub", "--json"),
    }
    seconds_of(*train, f"--run.dir={run}", "--run.stop-at=3", "--checkpoint.every=1")
    last = read_json_lines(run / "metrics.jsonl")[-1]
    print(f"{'one step, no save':<20}{plain:6.2f} s")
    return {**times, "checkpoint_stall_s": last["checkpoint_stall_s"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=60)
    parser.add_argument("--experts", type=int, default=256)
    arguments = parse_arguments(parser)
    with tempfile.TemporaryDirectory() as folder:
        times = measure(arguments, Path(folder))
    for label, seconds in times.items():
        print(f"{label:<20}{seconds:6.2f} s")
    if max(times.values()) >= LIMIT_S:
        sys.exit(f"each should take less than {LIMIT_S} s")


if __name__ == "__main__":
    main()
