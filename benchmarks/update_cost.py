#!/usr/bin/env python3
"""Measures what Muon, bf16 moments and audits add to a step of a workload.

These costs do not depend on the batch, so it times short steps, where they stand out, and states
each difference as a share of a step of --tokens.

    update_cost.py llama-1b --weft build/cuda/bin/weft
"""

import argparse
import statistics

from measure import Training, parse_arguments, train_on_random_tokens

WARM_UP_STEPS = 4
DEFAULT_AUDIT_EVERY = 1000
VARIANTS: dict[str, dict[str, object]] = {
    "AdamW, no audits": {"run.audit-every": 0},
    "Muon": {"run.audit-every": 0, "optimizer.name": "muon"},
    "checksums": {},
    "bf16 moments": {"run.audit-every": 0, "optimizer.moments": "bf16"},
    "an audit each step": {"run.audit-every": 1},
}


def step_seconds(training: Training) -> float:
    tokens = training.metrics[0]["tokens"]
    lines = training.metrics[WARM_UP_STEPS:]
    return float(statistics.median(tokens / line["tokens_per_s"] for line in lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", help="a folder in workloads/")
    parser.add_argument("--batch", type=int, default=8, help="samples in a timed step")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=2**19, help="tokens in a real step")
    arguments = parse_arguments(parser)

    common = {
        "train.steps": arguments.steps,
        "train.global-batch": arguments.batch,
        "train.micro-batch": arguments.batch,
        "run.profile": "true",
    }
    seconds = {}
    for name, settings in VARIANTS.items():
        training = train_on_random_tokens(arguments, arguments.workload, common | settings)
        seconds[name] = step_seconds(training)
        plain = seconds["AdamW, no audits"]
        real_step = plain * arguments.tokens / training.metrics[0]["tokens"]
        extra = seconds[name] - plain
        print(
            f"{name:<20} {1e3 * seconds[name]:8.2f} ms a step, {1e3 * extra:+8.2f} ms, which is "
            f"{extra / real_step:+.3%} of a step of {arguments.tokens:,} tokens",
            flush=True,
        )
        for line in training.process.output.splitlines():
            if "update" in line or "muon" in line:
                print("    " + line)
    audit = seconds["an audit each step"] - seconds["checksums"]
    print(f"By default, audits add {1e3 * audit / DEFAULT_AUDIT_EVERY:.4f} ms to the checksums.")


if __name__ == "__main__":
    main()
