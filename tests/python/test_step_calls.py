"""How often a step makes all ranks wait for each other."""

import re

import pytest

from preloads import preloading


@pytest.mark.nccl
def test_a_step_makes_two_reductions_over_all_ranks(new_run, tiny_config):
    """Pipeline stages only send and receive, so each reduction here is the training loop's."""

    def reductions(steps):
        settings = {"train.steps": steps, "parallel.pipeline": 2, "checkpoint.every": "off"}
        run = new_run(tiny_config("llama"), settings)
        result = run.train(ranks=2, env=preloading("counted_reductions"))
        return int(re.findall(r"reductions: (\d+)", result.stderr)[0])

    assert reductions(13) - reductions(3) == 2 * 10
