"""Watches a run that ends only when something stops it."""

import time

ENDLESS = {"train.steps": 1_000_000}


def wait_until(done, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not done():
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.2)


def has_stepped(run_dir):
    metrics = run_dir / "metrics.jsonl"
    return metrics.exists() and metrics.stat().st_size > 0


def step_of(checkpoint):
    return int(checkpoint.name.removeprefix("step-"))
