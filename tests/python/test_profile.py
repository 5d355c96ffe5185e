"""The table of run.profile."""

import pytest

PROFILED = {"run.profile": True, "train.global-batch": 2, "train.micro-batch": 1}


def calls_in(log):
    """Each kernel's calls in a step, over all phases."""
    rows = (line.split() for line in log.splitlines() if line.startswith("all "))
    return {row[1]: int(row[2]) for row in rows}


@pytest.mark.parametrize("steps", [2, 5])
def test_only_the_steps_count(new_run, tiny_config, tokens, steps):
    model, settings = tiny_config("llama"), {**PROFILED, "train.steps": steps}
    alone = calls_in(new_run(model, settings).train({"checkpoint.every": "off"}).stdout)
    # Three products for each of the four matrices of two blocks, and for the head's.
    assert alone["gemm"] == 2 * 3 * (2 * 4 + 1)
    assert "fill_normal" not in alone
    duties = {"data.valid": tokens, "train.eval-every": 1, "checkpoint.every": 1}
    assert calls_in(new_run(model, settings).train(duties).stdout) == alone


def test_the_hosts_update_is_listed(new_run, tiny_config):
    run = new_run(tiny_config("llama"), {**PROFILED, "memory.placement": "host"})
    assert calls_in(run.train().stdout)["update_on_host"] > 0
