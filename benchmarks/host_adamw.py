#!/usr/bin/env python3
"""Times weft's AdamW for offloaded shards beside PyTorch's fused CPU AdamW, on the same cores.

Both update one fp32 tensor of the same size. OMP_NUM_THREADS sets the threads of both.
"""

import argparse
import re
import statistics
import subprocess
import time
from pathlib import Path

import torch

from measure import parse_arguments

BYTES_PER_PARAMETER = 7 * 4  # Four tensors are read, and three of them written.
WARMUP, STEPS = 2, 10


def weft_run(weft: str) -> tuple[int, int, float]:
    """Runs weft's benchmark, and returns its thread count, parameter count and GB/s."""
    command = [str(Path(weft).with_name("kernel_bandwidth")), "adamw update_on_host"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    found = re.search(r"update_on_host, (\d+) threads 1x(\d+) +(\d+) GB/s", output)
    if found is None:
        raise SystemExit(f"kernel_bandwidth printed no rate:\n{output}")
    return int(found[1]), int(found[2]), float(found[3])


def torch_rate(threads: int, parameters: int) -> float:
    torch.set_num_threads(threads)
    weights = torch.nn.Parameter(torch.randn(parameters))
    weights.grad = torch.randn(parameters)
    optimizer = torch.optim.AdamW([weights], lr=1e-4, fused=True)
    seconds = []
    for _ in range(WARMUP + STEPS):
        start = time.perf_counter()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return BYTES_PER_PARAMETER * parameters / statistics.median(seconds[WARMUP:]) / 1e9


def main() -> None:
    arguments = parse_arguments(argparse.ArgumentParser(description=__doc__))
    threads, parameters, ours = weft_run(arguments.weft)
    theirs = torch_rate(threads, parameters)
    print(f"{parameters:,} parameters on {threads} threads")
    print(f"weft {ours:.0f} GB/s, pytorch {theirs:.0f} GB/s, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
