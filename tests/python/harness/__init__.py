"""Drives the weft executable as a user would, and reads what it writes.

WEFT names the executable (default build/cpu/bin/weft). WEFT_RANK_WRAPPER names a program to put
before it on each rank, such as one that lets ranks share a GPU.

    def test_two_ranks_equal_one(new_run, tiny_config):
        one = new_run(tiny_config("llama"), {"train.steps": 2})
        two = new_run(tiny_config("llama"), {"train.steps": 2})
        one.train()
        two.train({"train.micro-batch": 2}, ranks=2)
        assert_same_training(two, one)

Nothing here imports torch until it is needed, except harness.reference.
"""

import pytest

pytest.register_assert_rewrite("harness.compare")

from harness.compare import (
    SMOOTH_EPS,
    assert_identical,
    assert_same_metrics,
    assert_same_training,
    assert_tensors_close,
    relative_errors,
)
from harness.launch import REPOSITORY, Result, finish, is_cuda_build, start, weft
from harness.runs import Run, Settings, as_options, read_tensors, write_deck
from harness.token_files import random_tokens, read_megatron, write_megatron

__all__ = [
    "REPOSITORY",
    "SMOOTH_EPS",
    "Result",
    "Run",
    "Settings",
    "as_options",
    "assert_identical",
    "assert_same_metrics",
    "assert_same_training",
    "assert_tensors_close",
    "finish",
    "is_cuda_build",
    "random_tokens",
    "read_megatron",
    "read_tensors",
    "relative_errors",
    "start",
    "weft",
    "write_deck",
    "write_megatron",
]
