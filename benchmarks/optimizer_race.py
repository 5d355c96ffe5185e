#!/usr/bin/env python3
"""Trains a workload's model for one epoch of real text, with AdamW and with Muon at several rates.

Exits 1 unless Muon's best rate reaches the final validation loss of AdamW's best in at most 0.8 of
its time, and AdamW with bf16 moments ends within the spread between seeds.

    optimizer_race.py gpt2-124m corpus --weft build/cuda/bin/weft   # corpus: python_corpus.py
"""

import argparse
import itertools
import math
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from measure import parse_arguments, read_corpus, train, write_tokens

HELD_OUT_SAMPLES = 256
LARGEST_TIME_RATIO = 0.8


@dataclass(frozen=True)
class Curve:
    """The seconds of training and the loss at each validation."""

    points: list[tuple[float, float]]

    @property
    def seconds(self) -> float:
        return self.points[-1][0]

    @property
    def loss(self) -> float:
        return self.points[-1][1]

    def seconds_to_reach(self, target: float) -> float:
        return next((seconds for seconds, loss in self.points if loss <= target), math.inf)


@dataclass(frozen=True)
class Race:
    arguments: argparse.Namespace
    folder: Path
    steps: int

    def run(
        self, name: str, rate: float, share: float = 1, seed: int = 0, moments: str = "fp32"
    ) -> Curve:
        steps = max(int(self.steps * share), 1)
        settings = {
            "data.train": self.folder / "train.bin",
            "data.valid": self.folder / "valid.bin",
            "data.sequence-length": self.arguments.sequence,
            "train.steps": steps,
            "train.global-batch": self.arguments.batch,
            "train.micro-batch": self.arguments.batch,
            "train.seed": seed,
            "train.eval-every": max(steps // 20, 1),
            "optimizer.name": name,
            "optimizer.moments": moments,
            "optimizer.lr": rate,
            "optimizer.schedule": "wsd",
            "optimizer.warmup-steps": "10%",
            "optimizer.decay-steps": "40%",
            "optimizer.beta2": 0.95,
            "optimizer.weight-decay": 0.1,
        }
        label = f"{name}, rate {rate:g}, {steps} steps, seed {seed}, {moments} moments"
        lines = train(
            self.arguments, self.arguments.workload, self.folder / label, settings
        ).metrics
        times = itertools.accumulate(lines[0]["tokens"] / line["tokens_per_s"] for line in lines)
        curve = Curve(
            [
                (seconds, line["valid_loss"])
                for seconds, line in zip(times, lines, strict=True)
                if "valid_loss" in line
            ]
        )
        print(f"{label}: validation loss {curve.loss:.4f} in {curve.seconds:.1f} s", flush=True)
        return curve

    def best_of(self, name: str, rates: list[float]) -> tuple[float, Curve]:
        return min(((rate, self.run(name, rate)) for rate in rates), key=lambda run: run[1].loss)

    def muon_is_faster(self, adamw: Curve) -> bool:
        rate, muon = self.best_of("muon", self.arguments.muon_rates)
        seconds = muon.seconds_to_reach(adamw.loss)
        if seconds > LARGEST_TIME_RATIO * adamw.seconds:
            # Much of the loss falls during the decay, so a shorter run needs its own schedule.
            share = 0.98 * LARGEST_TIME_RATIO * adamw.seconds / muon.seconds
            seconds = min(seconds, self.run("muon", rate, share).seconds_to_reach(adamw.loss))
        print(f"Muon reaches {adamw.loss:.4f} in {seconds / adamw.seconds:.2f} of AdamW's time")
        return seconds <= LARGEST_TIME_RATIO * adamw.seconds

    def bf16_is_within_spread(self, rate: float, adamw: Curve) -> bool:
        others = [self.run("adamw", rate, seed=seed) for seed in range(1, self.arguments.seeds)]
        losses = [curve.loss for curve in (adamw, *others)]
        gap = self.run("adamw", rate, moments="bf16").loss - adamw.loss
        spread = max(losses) - min(losses)
        print(f"bf16 moments against fp32: {gap:+.4f}; between seeds: {spread:.4f}")
        return abs(gap) <= spread


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", help="a folder in workloads/")
    parser.add_argument("corpus", type=Path, help="a Megatron prefix with 16-bit ids")
    parser.add_argument("--tokens", type=float, default=50e6, help="the length of the epoch")
    parser.add_argument("--sequence", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--adamw-rates", type=float, nargs="+", default=[5e-4, 1e-3, 2e-3])
    parser.add_argument("--muon-rates", type=float, nargs="+", default=[1e-3, 2e-3, 4e-3])
    parser.add_argument("--seeds", type=int, default=2, help="1 leaves out the bf16 moments")
    arguments = parse_arguments(parser)

    corpus = read_corpus(arguments.corpus)
    held_out = HELD_OUT_SAMPLES * arguments.sequence + 1
    steps = math.ceil(arguments.tokens / (arguments.batch * arguments.sequence))
    trained = steps * arguments.batch * arguments.sequence + 1
    if corpus.size < trained + held_out:
        sys.exit(
            f"the corpus has only {corpus.size - held_out:,} tokens to train on: lower --tokens"
        )
    with tempfile.TemporaryDirectory() as name:
        race = Race(arguments, Path(name), steps)
        write_tokens(race.folder / "train.bin", corpus[:trained])
        write_tokens(race.folder / "valid.bin", corpus[-held_out:])
        rate, adamw = race.best_of("adamw", arguments.adamw_rates)
        passes = [race.muon_is_faster(adamw)]
        if arguments.seeds > 1:
            passes.append(race.bf16_is_within_spread(rate, adamw))
    if not all(passes):
        sys.exit("a target was missed")


if __name__ == "__main__":
    main()
