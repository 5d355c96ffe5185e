"""Faulty hardware for one rank, made by tests/support/faulty_rank.c."""

from preloads import preloading


def faulty_rank(run, fault, rank, steps, values=None):
    """The environment in which `fault` strikes at these steps of a job, counted from its first.

    `values` are four neighbouring master weights or moments, as they are when a flip strikes.
    """
    words = "" if values is None else "".join(f"{word:08x}" for word in values.view("uint32"))
    return preloading(
        "faulty_rank",
        compiler="mpicc",
        FAULT=fault,
        FAULTY_RANK=rank,
        FAULT_STEPS=" ".join(map(str, steps)),
        FAULT_AFTER=run.dir / "metrics.jsonl",
        FAULT_BYTES=words,
    )
