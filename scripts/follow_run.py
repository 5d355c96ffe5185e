#!/usr/bin/env python3
"""Sends a run's metrics to Weights & Biases or MLflow, and keeps sending the new ones.

    follow_run.py wandb runs/first
    follow_run.py mlflow runs/first --once

It only reads the run's folder. Each library takes its server, project and login from its own
environment variables. Ctrl-C ends it.
"""

import argparse
import contextlib
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAUSE_S = 30
Steps = Iterator[tuple[int, dict[str, float]]]


def numbers_in(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Flattens nested objects into names of the characters that both services accept."""
    for key, value in values.items():
        name = prefix + re.sub(r"[^A-Za-z0-9_-]+", "_", key).strip("_")[-100:]
        if isinstance(value, dict):
            yield from numbers_in(value, name + "/")
        elif isinstance(value, int | float):
            yield name, float(value)


def follow(path: Path, once: bool) -> Steps:
    """Yields each step once. A resume replaces the file, and may repeat the last steps."""
    sent, offset, last_line = 0, 0, b""
    while True:
        with path.open("rb") as file:
            file.seek(offset - len(last_line))
            if file.read(len(last_line)) != last_line:
                offset, last_line = file.seek(0), b""
            for text in file:
                if not text.endswith(b"\n"):
                    break  # weft is still writing this line.
                offset, last_line = offset + len(text), text
                try:
                    line = json.loads(text)
                    step = int(line.pop("step"))
                except (ValueError, KeyError, TypeError, AttributeError):
                    continue
                if line.get("skipped") and line.get("loss") == 0:
                    line |= {"loss": None, "grad_norm": None}  # The step had nothing to score.
                if step > sent:
                    sent = step
                    yield step, dict(numbers_in(line))
        if once:
            return
        time.sleep(PAUSE_S)


def send_to_wandb(name: str, steps: Steps) -> None:
    import wandb

    with wandb.init(name=name) as run, contextlib.suppress(KeyboardInterrupt):
        for step, metrics in steps:
            run.log(metrics, step=step, commit=True)


def send_to_mlflow(name: str, steps: Steps) -> None:
    import mlflow

    with mlflow.start_run(run_name=name), contextlib.suppress(KeyboardInterrupt):
        for step, metrics in steps:
            mlflow.log_metrics(metrics, step=step)


def main() -> None:
    senders = {"wandb": send_to_wandb, "mlflow": send_to_mlflow}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("service", choices=senders)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--once", action="store_true", help="end after the steps that are there")
    arguments = parser.parse_args()
    path = arguments.run_dir / "metrics.jsonl"
    if not path.is_file():
        parser.error(f"cannot read {path}. Name the run.dir of a run that has begun")
    senders[arguments.service](arguments.run_dir.resolve().name, follow(path, arguments.once))


if __name__ == "__main__":
    main()
