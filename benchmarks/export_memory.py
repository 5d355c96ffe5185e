#!/usr/bin/env python3
"""Peak memory of `weft export`, for a model and one ten times larger with the same largest tensor.

Both are workloads/wide-llama at some depth, trained for a step. Each is exported from its
checkpoint in both formats, and from those files again. Needs GNU time, and with the default depth
3 GiB of memory and of disk.

Exits 1 if the larger model takes more than the smaller one plus its largest tensor.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from measure import parse_arguments, train, write_tokens

MIB = 2**20
GROWTH = 10
ONE_STEP = {
    "train.steps": 1,
    "train.global-batch": 1,
    "train.micro-batch": 1,
    "data.sequence-length": 8,
    "optimizer.name": "sgd",
    "checkpoint.every": 1,
    "checkpoint.async": "false",
}


def peak_bytes(command: list[object], folder: Path) -> int:
    # A child inherits its parent's peak resident size, so the small GNU time starts the command
    # instead of Python.
    report = folder / "peak"
    words = ["time", "--format=%M", f"--output={report}", *map(str, command)]
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)
    return int(report.read_text()) * 1024


def tensor_bytes(weft: str, model: Path) -> list[int]:
    report = subprocess.run([weft, "inspect", model, "--json"], check=True, stdout=subprocess.PIPE)
    return [4 * math.prod(shape) for shape in json.loads(report.stdout)["tensors"].values()]


def measure(arguments: argparse.Namespace, layers: int) -> tuple[list[int], dict[str, int]]:
    """Returns the sizes of the model's tensors, and the peak memory of each export."""
    peaks = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run, out, again = folder / "run", folder / "out", folder / "again"
        data = write_tokens(folder / "tokens.bin", np.arange(64))
        settings = {**ONE_STEP, "data.train": data, "model.set": f"num_hidden_layers={layers}"}
        train(arguments, "wide-llama", run, settings)
        for first, second in (("safetensors", "torch"), ("torch", "safetensors")):
            export = [arguments.weft, "export", "--dtype=fp32"]
            peaks[f"checkpoint to {first}"] = peak_bytes(
                [*export, run, out, f"--format={first}"], folder
            )
            peaks[f"{first} to {second}"] = peak_bytes(
                [*export, out, again, f"--format={second}"], folder
            )
            shutil.rmtree(out)
            shutil.rmtree(again)
        return tensor_bytes(arguments.weft, run), peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=1, help="of the smaller model")
    arguments = parse_arguments(parser)
    small_sizes, small = measure(arguments, arguments.layers)
    # The embeddings do not grow with the depth, so the factor on the layers is one higher to
    # compensate.
    large_sizes, large = measure(arguments, (GROWTH + 1) * arguments.layers)

    rows = {"weights": (sum(small_sizes), sum(large_sizes))}
    rows["largest tensor"] = max(small_sizes), max(large_sizes)
    rows |= {f"peak, {way}": (small[way], large[way]) for way in small}
    print(f"{'MiB':<34}{'small':>8}{'large':>8}")
    for label, (first, second) in rows.items():
        print(f"{label:<34}{first / MIB:>8.1f}{second / MIB:>8.1f}")
    if any(large[way] > small[way] + max(large_sizes) for way in small):
        sys.exit("the memory of an export grows with the model")


if __name__ == "__main__":
    main()
