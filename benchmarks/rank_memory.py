#!/usr/bin/env python3
"""Peak memory of the largest rank under several layouts, as a fraction of a one-rank run's.

The model is workloads/wide-llama, whose blocks' weights dominate. `counted` is weft's own
device_bytes + host_bytes. `resident` is the peak resident size over the life of the process,
including start-up and libraries, so it is most informative with a CPU build.

Exits 1 if tensor 2 x pipeline 2 takes more than 0.35 of one rank's memory by either measure.
"""

import argparse
import sys

from measure import GIB, parse_arguments, train_on_random_tokens

LARGEST_SHARE = 0.35
JUDGED = "tensor 2 x pipeline 2"
LAYOUTS: dict[str, tuple[int, dict[str, int]]] = {
    "one rank": (1, {}),
    JUDGED: (4, {"parallel.tensor": 2, "parallel.pipeline": 2}),
    "data 4, ZeRO 3": (4, {"memory.zero": 3}),
}


def main() -> None:
    arguments = parse_arguments(argparse.ArgumentParser(description=__doc__))
    print(f"{'layout':<24}{'counted GiB':>12}{'share':>8}{'resident GiB':>14}{'share':>8}")
    peaks, shares = {}, {}
    for name, (ranks, layout) in LAYOUTS.items():
        run = train_on_random_tokens(arguments, "wide-llama", {"train.steps": 2, **layout}, ranks)
        counted = run.peak("device_bytes") + run.peak("host_bytes")
        resident = run.process.resident_bytes
        peaks[name] = counted, resident
        shares[name] = counted / peaks["one rank"][0], resident / peaks["one rank"][1]
        print(
            f"{name:<24}{counted / GIB:>12.3f}{shares[name][0]:>8.3f}"
            f"{resident / GIB:>14.3f}{shares[name][1]:>8.3f}",
            flush=True,
        )
    if max(shares[JUDGED]) > LARGEST_SHARE:
        sys.exit(f"{JUDGED} takes more than {LARGEST_SHARE} of one rank's memory")


if __name__ == "__main__":
    main()
