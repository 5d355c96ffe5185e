"""A seeded set of layouts in which every pair of feature values that can meet does."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import Any

MOST_RANKS = 8
MESH: dict[str, tuple[Any, ...]] = {
    "data": (1, 2, 3),
    "parallel.tensor": (1, 2, 4),
    "parallel.pipeline": (1, 2, 4),
    "parallel.context": (1, 2),
    "parallel.virtual-stages": (1, 2),
}
OTHERS: dict[str, tuple[Any, ...]] = {
    "family": ("gpt2", "llama"),
    "train.micro-batch": (1, 2),
    "memory.recompute": ("none", "selective", "full"),
    "memory.zero": (0, 1, 2, 3),
    "memory.chunk-size": ("auto", "off", "6KiB"),
    "memory.placement": ("device", "host", "auto"),
}

Case = dict[str, Any]
Pair = tuple[tuple[str, Any], tuple[str, Any]]


def ranks_of(case: Case) -> int:
    axes = ("data", "parallel.tensor", "parallel.pipeline", "parallel.context")
    return math.prod(int(case.get(axis, 1)) for axis in axes)


def _combinations(features: dict[str, tuple[Any, ...]]) -> Iterator[Case]:
    for values in itertools.product(*features.values()):
        yield dict(zip(features, values, strict=True))


def possible_cases() -> list[Case]:
    meshes = [
        mesh
        for mesh in _combinations(MESH)
        if ranks_of(mesh) <= MOST_RANKS
        and (mesh["parallel.pipeline"] > 1 or mesh["parallel.virtual-stages"] == 1)
    ]
    return [mesh | others for others in _combinations(OTHERS) for mesh in meshes]


def pairs_in(case: Case) -> set[Pair]:
    """A ZeRO stage meets nothing where there are no replicas to shard over."""
    has_replicas = case["data"] * case["parallel.context"] > 1
    features = [item for item in case.items() if has_replicas or item[0] != "memory.zero"]
    return set(itertools.combinations(features, 2))


def covering_cases(seed: int = 0) -> list[Case]:
    """Picks greedily from a sample, and prefers fewer ranks, which start sooner."""
    sample = random.Random(seed).sample(possible_cases(), 1500)
    candidates = [(case, pairs_in(case)) for case in sorted(sample, key=ranks_of)]
    unmet: set[Pair] = set().union(*(pairs for _, pairs in candidates))
    chosen = []
    while unmet:
        case, pairs = max(candidates, key=lambda candidate: len(candidate[1] & unmet))
        chosen.append(case)
        unmet -= pairs
    return chosen
