"""A seeded set of layouts that covers every possible pair of feature values."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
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
EXPERTS: dict[str, tuple[Any, ...]] = {
    "parallel.expert": (1, 2, 4),
    "parallel.expert-tensor": (1, 2),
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


def possible_expert_cases() -> list[Case]:
    """The families are those with experts added."""
    return [
        case | experts | {"family": case["family"] + "-moe"}
        for experts in _combinations(EXPERTS)
        for case in possible_cases()
        if ranks_of(case) // case["parallel.pipeline"] % math.prod(experts.values()) == 0
    ]


def pairs_in(case: Case) -> set[Pair]:
    """A ZeRO stage does not count as covered if there are no replicas to shard over."""
    has_replicas = case["data"] * case["parallel.context"] > 1
    features = [item for item in case.items() if has_replicas or item[0] != "memory.zero"]
    return set(itertools.combinations(features, 2))


def expert_pairs_in(case: Case) -> set[Pair]:
    """Each feature's value, with each of the experts' keys that is above 1."""
    keys = [(key, "on") for key in EXPERTS if case[key] > 1]
    return {(item, key) for item in case.items() for key in keys if item[0] != key[0]}


def values_in(case: Case) -> set[Pair]:
    """Each feature's value, with whether the model has experts."""
    kind = ("experts", case["family"].endswith("-moe"))
    return {(item, kind) for pair in pairs_in(case) for item in pair}


def covering_cases(
    cases: list[Case], pairs_of: Callable[[Case], set[Pair]] = pairs_in, seed: int = 0
) -> list[Case]:
    """Picks greedily from a sample, and prefers fewer ranks, which start sooner."""
    sample = random.Random(seed).sample(cases, 1500)
    candidates = [(case, pairs_of(case)) for case in sorted(sample, key=ranks_of)]
    unmet: set[Pair] = set().union(*(pairs for _, pairs in candidates))
    chosen = []
    while unmet:
        case, pairs = max(candidates, key=lambda candidate: len(candidate[1] & unmet))
        chosen.append(case)
        unmet -= pairs
    return chosen
