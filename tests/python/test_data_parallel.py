"""Ranks, micro-batches and a stop on the way do not change the result."""

import pytest

from harness import assert_identical
from harness.models import DROPOUT

SHUFFLED = {"train.global-batch": 8, "data.shuffle": True}


@pytest.mark.parametrize(
    ("ranks", "micro_batch"),
    [(1, 2), (1, 8), (2, 1), pytest.param(2, 2, marks=pytest.mark.nccl), (2, 4), (4, 1), (4, 2)],
)
def test_any_ranks_and_micro_batch(assert_as_one_rank, tiny_config, ranks, micro_batch):
    model = tiny_config("gpt2", **DROPOUT)
    assert_as_one_rank(model, {"train.micro-batch": micro_batch}, ranks, SHUFFLED)


def test_sgd_with_momentum_on_three_ranks(assert_as_one_rank, tiny_config):
    sgd = {"optimizer.name": "sgd", "optimizer.lr": 0.1, "optimizer.momentum": 0.9}
    settings = {**sgd, "optimizer.clip-norm": 0, "train.global-batch": 6}
    assert_as_one_rank(tiny_config("qwen3"), {}, 3, settings)


@pytest.mark.parametrize(
    ("precision", "ranks"),
    [("fp32", 1), ("fp32", 2), pytest.param("bf16", 1, marks=pytest.mark.nccl), ("fp16", 2)],
)
def test_a_resumed_run_equals_the_unbroken_one_bit_for_bit(new_run, tiny_config, precision, ranks):
    settings = {
        **SHUFFLED,
        "train.steps": 6,
        "train.precision": precision,
        "train.deterministic": True,
        "optimizer.schedule": "cosine",
        "optimizer.warmup-steps": 2,
    }
    if precision == "fp16":
        settings["optimizer.loss-scale"] = 2**22  # Steps are skipped, so the scale must come back.
    unbroken, resumed = (new_run(tiny_config("gpt2", **DROPOUT), settings) for _ in range(2))
    unbroken.train(ranks=ranks)
    resumed.train({"run.stop-at": 3}, ranks=ranks)
    assert resumed.column("step") == [1, 2, 3]
    resumed.train(ranks=ranks)

    for key in ("step", "tokens", "lr", "loss", "grad_norm", "loss_scale", "skipped"):
        ours, theirs = ([line.get(key) for line in run.metrics()] for run in (resumed, unbroken))
        assert repr(ours) == repr(theirs), key
    for group in ("model", "optimizer/exp_avg", "optimizer/exp_avg_sq"):
        assert_identical(resumed.tensors(group), unbroken.tensors(group))
    assert all(moment.any() for moment in resumed.tensors("optimizer/exp_avg_sq").values())
