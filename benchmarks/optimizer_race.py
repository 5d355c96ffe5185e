#!/usr/bin/env python3
"""Trains a workload's model for one epoch of real text, with AdamW and with Muon at several rates.

Exits 1 unless Muon's best rate reaches the final validation loss of AdamW's best in at most 0.8 of
its time, and AdamW with bf16 moments ends within the spread between seeds.

Each finished run is added to the file --results, and is not run again. With --minutes, the script
exits 75 before a run that would end too late. The same command then goes on, on any machine that
has that file, the same corpus and the same kind of GPU.

    optimizer_race.py gpt2-124m corpus --results race.jsonl   # corpus: python_corpus.py
"""

import argparse
import itertools
import json
import math
import re
import sys
import tempfile
import time
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

from measure import parse_arguments, read_corpus, train, write_tokens

# The scored samples are spread over the held-out ones, so that they come from many documents.
HELD_OUT_SAMPLES = 1024
SCORED_SAMPLES = 256
LARGEST_TIME_RATIO = 0.8
MUON_VALIDATIONS = 20
STOPPED_EARLY = 75


@dataclass(frozen=True)
class Curve:
    """One run, as a line of the results."""

    label: str
    conditions: str  # All that the runs of a race must have in common, but for the device.
    device: str
    seconds_per_step: float  # With the start and the validations, to forecast the next run.
    first_step_seconds: float  # It tunes the kernels, however short the run is.
    points: list[tuple[float, float]]  # The seconds of training and the loss at each validation.

    @property
    def seconds(self) -> float:
        return self.points[-1][0]

    @property
    def loss(self) -> float:
        return self.points[-1][1]

    def seconds_to_reach(self, target: float) -> float:
        return next((seconds for seconds, loss in self.points if loss <= target), math.inf)


@dataclass
class Race:
    arguments: argparse.Namespace
    folder: Path
    steps: int
    conditions: str
    curves: dict[str, Curve] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)

    def read_results(self) -> None:
        path = self.arguments.results
        path.touch()
        for line in path.read_text().splitlines():
            curve = Curve(**json.loads(line))
            if curve.conditions != self.conditions:
                sys.exit(f"{path} is of {curve.conditions}, and this race of {self.conditions}")
            self.curves[curve.label] = curve

    def run(
        self, name: str, rate: float, share: float = 1, seed: int = 0, moments: str = "fp32"
    ) -> Curve:
        steps = max(int(self.steps * share), 1)
        label = f"{name}, rate {rate:g}, {steps} steps, seed {seed}, {moments} moments"
        if label not in self.curves:
            # Of AdamW's curve only the end counts.
            validations = MUON_VALIDATIONS if name == "muon" else 1
            settings = {
                "train.seed": seed,
                "train.eval-every": max(steps // validations, 1),
                "optimizer.name": name,
                "optimizer.moments": moments,
                "optimizer.lr": rate,
            }
            self.stop_unless_there_is_time(label, steps)
            self.curves[label] = self.measure(label, steps, settings)
            with self.arguments.results.open("a") as results:
                print(json.dumps(asdict(self.curves[label])), file=results)
        curve = self.curves[label]
        print(f"{label}: validation loss {curve.loss:.4f} in {curve.seconds:.1f} s", flush=True)
        if len(devices := {other.device for other in self.curves.values()}) > 1:
            sys.exit(f"{self.arguments.results} mixes the times of {' and '.join(sorted(devices))}")
        return curve

    def stop_unless_there_is_time(self, label: str, steps: int) -> None:
        needed = steps * max((curve.seconds_per_step for curve in self.curves.values()), default=0)
        if time.monotonic() - self.started + needed > 60 * self.arguments.minutes:
            print(f"No time is left for {label}. Run the same command to go on.")
            sys.exit(STOPPED_EARLY)

    def measure(self, label: str, steps: int, settings: dict[str, object]) -> Curve:
        settings = settings | {
            "data.train": self.folder / "train.bin",
            "data.valid": self.folder / "valid.bin",
            "data.sequence-length": self.arguments.sequence,
            "train.steps": steps,
            "train.global-batch": self.arguments.batch,
            "train.micro-batch": self.arguments.batch,
            "train.eval-samples": SCORED_SAMPLES,
            "optimizer.schedule": "wsd",
            "optimizer.warmup-steps": "10%",
            "optimizer.decay-steps": "40%",
            "optimizer.beta2": 0.95,
            "optimizer.weight-decay": 0.1,
        }
        started = time.monotonic()
        run_dir = self.folder / f"run-{len(self.curves)}"
        training = train(self.arguments, self.arguments.workload, run_dir, settings)
        lines = training.metrics
        times = list(itertools.accumulate(lines[0]["tokens"] / x["tokens_per_s"] for x in lines))
        points = [
            (seconds, line["valid_loss"])
            for seconds, line in zip(times, lines, strict=True)
            if "valid_loss" in line
        ]
        device = "".join(re.findall(r"^layout .*?\((.*)\):", training.process.output, re.MULTILINE))
        per_step = (time.monotonic() - started) / steps
        return Curve(label, self.conditions, device, per_step, times[0], points)

    def best_of(self, name: str, rates: list[float]) -> tuple[float, Curve]:
        best = min(((rate, self.run(name, rate)) for rate in rates), key=lambda run: run[1].loss)
        if not min(rates) < best[0] < max(rates):
            print(
                f"note: the best rate for {name} is at an end of those tried, so try a further one"
            )
        return best

    def muon_is_faster(self, adamw: Curve) -> bool:
        rate, muon = self.best_of("muon", self.arguments.muon_rates)
        seconds = muon.seconds_to_reach(adamw.loss)
        if seconds > LARGEST_TIME_RATIO * adamw.seconds and muon.loss < adamw.loss:
            # Much of the loss falls during the decay, so a shorter run needs its own schedule.
            allowed = 0.98 * LARGEST_TIME_RATIO * adamw.seconds - muon.first_step_seconds
            share = min(allowed / (muon.seconds - muon.first_step_seconds), 1)
            seconds = min(seconds, self.run("muon", rate, share).seconds_to_reach(adamw.loss))
        print(f"Muon reaches {adamw.loss:.4f} in {seconds / adamw.seconds:.2f} of AdamW's time")
        return seconds <= LARGEST_TIME_RATIO * adamw.seconds

    def bf16_is_within_spread(self, rate: float, adamw: Curve) -> bool:
        gap = self.run("adamw", rate, moments="bf16").loss - adamw.loss
        others = [self.run("adamw", rate, seed=seed) for seed in range(1, self.arguments.seeds)]
        losses = [curve.loss for curve in (adamw, *others)]
        spread = max(losses) - min(losses)
        print(f"bf16 moments against fp32: {gap:+.4f}; between seeds: {spread:.4f}")
        return abs(gap) <= spread


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", help="a folder in workloads/")
    parser.add_argument("corpus", type=Path, help="a Megatron prefix with 16-bit ids")
    parser.add_argument("--results", type=Path, required=True, help="a JSON line for each run")
    parser.add_argument("--minutes", type=float, default=math.inf, help="the time for this call")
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
    shape = f"{steps} steps of {arguments.batch} x {arguments.sequence} tokens"
    data = f"corpus {zlib.crc32(corpus.tobytes()):08x}"
    conditions = ", ".join([arguments.workload, shape, data, *arguments.overrides])
    with tempfile.TemporaryDirectory() as name:
        race = Race(arguments, Path(name), steps, conditions)
        race.read_results()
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
