#!/usr/bin/env python3
"""Trains a workload's model on real text in bf16 and in fp8, and compares the validation losses.

Exits 1 unless fp8's differs from bf16's by no more than bf16's seeds differ from each other.

    fp8_loss.py gpt2-124m corpus --weft build/cuda/bin/weft   # corpus.bin, from `weft tokenize`
"""

import argparse
import sys
import tempfile
from pathlib import Path

from measure import median_speed, parse_arguments, read_corpus, train, write_tokens

SEQUENCE = 1024
BATCH = 8
HELD_OUT = 128 * SEQUENCE + 1  # Tokens, from the end of the corpus.


def validation_loss(
    arguments: argparse.Namespace, folder: Path, precision: str, seed: int
) -> float:
    settings = {
        "data.train": folder / "train.bin",
        "data.valid": folder / "valid.bin",
        "data.sequence-length": SEQUENCE,
        "train.steps": arguments.steps,
        "train.global-batch": BATCH,
        "train.micro-batch": BATCH,
        "train.precision": precision,
        "train.seed": seed,
        "train.eval-every": arguments.steps,
        "optimizer.schedule": "cosine",
        "optimizer.lr": 3e-4,
        "optimizer.min-lr": 3e-5,
        "optimizer.warmup-steps": arguments.steps // 6,
        "optimizer.beta2": 0.95,
    }
    lines = train(arguments, arguments.workload, folder / f"{precision}-{seed}", settings).metrics
    speed = median_speed(lines)
    print(
        f"{precision:<5} seed {seed}: first loss {lines[0]['loss']:.4f}, validation loss "
        f"{lines[-1]['valid_loss']:.4f}, {speed:,.0f} tokens/s",
        flush=True,
    )
    return float(lines[-1]["valid_loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", help="a folder in workloads/")
    parser.add_argument("corpus", type=Path, help="a Megatron prefix with 16-bit ids")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=3, help="how many bf16 runs")
    arguments = parse_arguments(parser)

    corpus = read_corpus(arguments.corpus)
    if corpus.size < 2 * HELD_OUT:
        sys.exit(f"the corpus has only {corpus.size} tokens")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tokens(folder / "train.bin", corpus[:-HELD_OUT])
        write_tokens(folder / "valid.bin", corpus[-HELD_OUT:])
        bf16 = [validation_loss(arguments, folder, "bf16", seed) for seed in range(arguments.seeds)]
        fp8 = validation_loss(arguments, folder, "fp8", 0)
    gap, spread = fp8 / bf16[0] - 1, (max(bf16) - min(bf16)) / bf16[0]
    print(f"fp8 against bf16: {gap:+.2%}; between seeds: {spread:.2%}")
    if not abs(gap) <= spread:
        sys.exit("fp8 is too far from bf16")


if __name__ == "__main__":
    main()
