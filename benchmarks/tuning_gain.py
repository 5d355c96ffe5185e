#!/usr/bin/env python3
"""Tunes a chat model with LoRA and then with DPO on GSM8K, and checks both on held-out rows.

    tuning_gain.py SmolLM2-135M-Instruct grade-school-math/grade_school_math/data OUT

The conversations are GSM8K's questions with their published answers. In each pair, a question's own
answer is chosen over that of another question. Every answer is chosen once and rejected once, so a
liking for any format, length or style wins as many pairs as it loses. The four sets of rows share
no question, and are the shortest of the file, to save time on a CPU.

The first steps of each run are repeated, killed with SIGKILL on the way and resumed. The script
exits with 1 unless both runs gain, and both resumed runs have the unbroken runs' bytes.
"""

import argparse
import json
import math
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from measure import launch_environment, observe, parse_arguments, read_json_lines

BATCH = 4
REPEATED_STEPS = 3
DECK = """
[model]
path = {model}
task = {task}
[lora]
rank = 16
[data]
train = train.jsonl
valid = valid.jsonl
sequence-length = 128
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
keep-every = {repeated}
"""
Row = dict[str, Any]


def turn(role: str, content: str) -> list[Row]:
    return [{"role": role, "content": content}]


def prompt_of(row: Row) -> list[Row]:
    return turn("system", "Solve.") + turn("user", row["question"])


def conversations(rows: list[Row]) -> list[Row]:
    return [{"messages": prompt_of(row) + turn("assistant", row["answer"])} for row in rows]


def pairs(rows: list[Row]) -> list[Row]:
    """Neighbours swap their answers."""
    return [
        {
            "prompt": prompt_of(row),
            "chosen": turn("assistant", row["answer"]),
            "rejected": turn("assistant", rows[index ^ 1]["answer"]),
        }
        for index, row in enumerate(rows)
    ]


def write_run(folder: Path, rows: list[Row], steps: int, **keys: object) -> Path:
    folder.mkdir(parents=True)
    for name, part in {"train": rows[: steps * BATCH], "valid": rows[steps * BATCH :]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    deck = folder / "deck.ini"
    deck.write_text(DECK.format(steps=steps, batch=BATCH, repeated=REPEATED_STEPS, **keys))
    return deck


def chance_of(accuracy: float, count: int) -> float:
    """Returns the probability that tossing a coin for each pair does at least as well."""
    wins = range(round(accuracy * count), count + 1)
    return sum(math.comb(count, won) for won in wins) / 2.0**count


def command(arguments: argparse.Namespace, name: str, deck: Path, run: str) -> list[str]:
    return [arguments.weft, name, str(deck), f"--run.dir={deck.parent / run}", *arguments.overrides]


def train_and_validate(arguments: argparse.Namespace, deck: Path) -> Row:
    observe(command(arguments, "train", deck, "whole"))
    return read_json_lines(deck.parent / "whole/metrics.jsonl")[-1]


def resumes_exactly(arguments: argparse.Namespace, deck: Path) -> bool:
    last = REPEATED_STEPS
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
    observe(words)
    shards = sorted((whole / f"checkpoints/step-{last:08}").glob("shard-*"))
    is_same = all(s.read_bytes() == (killed / s.relative_to(whole)).read_bytes() for s in shards)
    return process.returncode < 0 and bool(shards) and is_same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a chat model's folder")
    parser.add_argument("gsm8k", type=Path, help="the data folder of openai/grade-school-math")
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--steps", type=int, default=12, help="of each run; at least 4")
    parser.add_argument("--held-out", type=int, default=40, help="rows of each kind; even")
    arguments = parse_arguments(parser)
    out, model = arguments.out.resolve(), arguments.model.resolve()

    steps, count = arguments.steps, arguments.steps * BATCH + arguments.held_out
    rows = sorted(read_json_lines(arguments.gsm8k / "train.jsonl"), key=lambda row: len(str(row)))
    rows = random.Random(0).sample(rows[: 2 * count], 2 * count)

    chats = conversations(rows[:count])
    deck = write_run(out / "lora", chats, steps, model=model, task="causal", lr=1e-3)
    scored = observe(command(arguments, "eval", deck, "whole"))
    before = json.loads(scored.output.splitlines()[-1])["loss"]
    after = train_and_validate(arguments, deck)["valid_loss"]
    checks = [after < before, resumes_exactly(arguments, deck)]
    print(f"LoRA  held-out loss {before:.3f} -> {after:.3f}; resumed bit for bit: {checks[-1]}")

    tuned = out / "lora/whole"
    deck = write_run(
        out / "dpo", pairs(rows[count:]), steps, model=tuned, task="preference", lr=1e-4
    )
    last = train_and_validate(arguments, deck)
    accuracy = last["valid_reward_accuracy"]
    chance = chance_of(accuracy, arguments.held_out)
    checks += [chance < 0.01, resumes_exactly(arguments, deck)]
    print(
        f"DPO   held-out reward accuracy {accuracy:.3f} (a coin does as well with probability "
        f"{chance:.1g}), margin {last['valid_reward_margin']:.3f}; "
        f"resumed bit for bit: {checks[-1]}"
    )
    sys.exit(0 if all(checks) else 1)


if __name__ == "__main__":
    main()
