#!/usr/bin/env python3
"""Prints, as a Markdown table, a deck's best layout and ESTIMATED speed on 8 to 4,096 H100s.

    plan_scaling.py input/llama-3-8b.ini

Nothing is measured: each row is `weft plan --search`. The global batch stays the deck's.
"""

import argparse
import json
import subprocess

from measure import GIB, parse_arguments

DEFAULTS = {"recompute": "none", "placement": "device"}
HEADINGS = ("GPUs", "best layout", "GiB", "bubble", "tokens/s", "TFLOP/s each")


def describe(overrides: list[str]) -> str:
    """Formats a layout's overrides, leaving out the keys that have their default values."""
    pairs = (word.partition(".")[2].split("=") for word in overrides)
    return ", ".join(f"{key} {value}" for key, value in pairs if value != DEFAULTS.get(key, "1"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("deck")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2**n for n in range(3, 13)])
    arguments = parse_arguments(parser)

    print("|", " | ".join(HEADINGS), "|\n" + "|---" * len(HEADINGS) + "|")
    for ranks in arguments.ranks:
        command = [arguments.weft, "plan", arguments.deck, f"--ranks={ranks}", "--search", "--json"]
        plan = json.loads(subprocess.check_output([*command, *arguments.overrides]))
        speed = plan["estimated"]
        memory = f"{plan['device_bytes'] / GIB:.1f}"
        if any(stage["host"]["optimizer"] for stage in plan["stages"]):
            memory += f", and {plan['node_host_bytes'] / GIB / 1024:.2f} TiB on a node's host"
        print(
            f"| {ranks:,} | {describe(plan['search']['overrides']) or 'data alone'} "
            f"| {memory} | {speed['bubble']:.0%} "
            f"| {speed['tokens_per_s']:,.0f} | {speed['tflops']:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
