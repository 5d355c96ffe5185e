#!/usr/bin/env python3
"""Tunes a chat model with LoRA and then with DPO on GSM8K, and checks both on held-out rows.

    tuning_gain.py SmolLM2-135M-Instruct grade-school-math/grade_school_math/data OUT

The conversations are GSM8K's questions with their published answers. In each pair, the published
answer is chosen over a wrong solution from example_model_solutions.jsonl. The two also differ in
how they give the result, so a short run can learn to tell them apart without learning arithmetic.
The shortest rows are used, to save time on a CPU.

Each run is repeated up to a third of its steps, killed with SIGKILL on the way and resumed. The
script exits with 1 unless both runs gain, and both resumed runs have the unbroken runs' bytes.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from measure import launch_environment, observe, parse_arguments

BATCH = 4
DECK = """
[model]
path = {model}
task = {task}
[lora]
rank = 16
[data]
train = train.jsonl
valid = valid.jsonl
sequence-length = 256
[train]
steps = {steps}
global-batch = {batch}
micro-batch = 4
eval-every = {steps}
deterministic = true
[optimizer]
lr = {lr}
warmup-steps = 1
schedule = linear
weight-decay = 0
[checkpoint]
every = 1
keep-every = {third}
"""
Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def turn(role: str, content: str) -> list[Row]:
    return [{"role": role, "content": content}]


def conversations(folder: Path) -> list[Row]:
    return [
        {"messages": turn("user", row["question"]) + turn("assistant", row["answer"])}
        for row in read_rows(folder / "train.jsonl")
    ]


def pairs(folder: Path) -> list[Row]:
    answers = {row["question"]: row["answer"] for row in read_rows(folder / "test.jsonl")}
    return [
        {
            "prompt": turn("user", row["question"]),
            "chosen": turn("assistant", answers[row["question"]]),
            "rejected": turn("assistant", row["6b_finetuning"]["solution"]),
        }
        for row in read_rows(folder / "example_model_solutions.jsonl")
        if row["question"] in answers and not row["6b_finetuning"]["is_correct"]
    ]


def write_run(folder: Path, rows: list[Row], arguments: argparse.Namespace, **keys: object) -> Path:
    held, steps = arguments.held_out, arguments.steps
    rows = sorted(rows, key=lambda row: len(json.dumps(row)))[: held + steps * BATCH]
    random.Random(0).shuffle(rows)
    folder.mkdir(parents=True)
    for name, part in {"valid": rows[:held], "train": rows[held:]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    deck = folder / "deck.ini"
    deck.write_text(DECK.format(steps=steps, batch=BATCH, third=steps // 3, **keys))
    return deck


def command(arguments: argparse.Namespace, name: str, deck: Path, run: str) -> list[str]:
    return [arguments.weft, name, str(deck), f"--run.dir={deck.parent / run}", *arguments.overrides]


def train_and_validate(arguments: argparse.Namespace, deck: Path) -> Row:
    observe(command(arguments, "train", deck, "whole"), lambda _: True)
    return read_rows(deck.parent / "whole/metrics.jsonl")[-1]


def resumes_exactly(arguments: argparse.Namespace, deck: Path) -> bool:
    last = arguments.steps // 3
    whole, killed = deck.parent / "whole", deck.parent / "killed"
    # The scores of the reference are reused, as they would be after a kill before the first save.
    killed.mkdir()
    for scores in whole.glob("reference-scores.bin"):
        shutil.copy(scores, killed)
    words = [*command(arguments, "train", deck, "killed"), f"--run.stop-at={last}"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, env=launch_environment()) as process:
        while process.poll() is None and not any(killed.glob("checkpoints/step-*")):
            time.sleep(0.005)
        process.kill()
    observe(words, lambda _: True)
    shards = sorted((whole / f"checkpoints/step-{last:08}").glob("shard-*"))
    is_same = all(s.read_bytes() == (killed / s.relative_to(whole)).read_bytes() for s in shards)
    return process.returncode < 0 and bool(shards) and is_same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a chat model's folder")
    parser.add_argument("gsm8k", type=Path, help="the data folder of openai/grade-school-math")
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--steps", type=int, default=12, help="of each run; at least 6")
    parser.add_argument("--held-out", type=int, default=32, help="rows of each kind")
    arguments = parse_arguments(parser)
    out, model = arguments.out.resolve(), arguments.model.resolve()

    rows = conversations(arguments.gsm8k)
    deck = write_run(out / "lora", rows, arguments, model=model, task="causal", lr=1e-3)
    scored = observe(command(arguments, "eval", deck, "whole"), lambda _: True)
    before = json.loads(scored.output.splitlines()[-1])["loss"]
    after = train_and_validate(arguments, deck)["valid_loss"]
    checks = [after < before, resumes_exactly(arguments, deck)]
    print(f"LoRA  held-out loss {before:.3f} -> {after:.3f}; resumed bit for bit: {checks[-1]}")

    rows, tuned = pairs(arguments.gsm8k), out / "lora/whole"
    deck = write_run(out / "dpo", rows, arguments, model=tuned, task="preference", lr=1e-4)
    last = train_and_validate(arguments, deck)
    checks += [last["valid_reward_accuracy"] > 0.5, resumes_exactly(arguments, deck)]
    print(
        f"DPO   held-out reward accuracy {last['valid_reward_accuracy']:.3f} (chance is 0.5), "
        f"margin {last['valid_reward_margin']:.3f}; resumed bit for bit: {checks[-1]}"
    )
    sys.exit(0 if all(checks) else 1)


if __name__ == "__main__":
    main()
