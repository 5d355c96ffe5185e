"""How often a step makes all ranks wait for each other."""

import re
from collections import Counter

import pytest

from preloads import preloading

pytestmark = pytest.mark.nccl


def collective_calls(new_run, model, settings):
    """Rank 0's calls. Pipeline stages only send and receive, so each is the training loop's."""
    run = new_run(model, {"parallel.pipeline": 2, **settings})
    log = run.train(ranks=2, env=preloading("count_mpi_calls", compiler="mpicc")).stderr
    return Counter(re.findall(r"called (\w+)", log))


def test_a_step_makes_two_reductions_over_all_ranks(new_run, tiny_config):
    def reductions(steps):
        settings = {"train.steps": steps, "checkpoint.every": "off"}
        calls = collective_calls(new_run, tiny_config("llama"), settings)
        return calls["MPI_Iallreduce"] + calls["MPI_Ireduce"]

    assert reductions(13) - reductions(3) == 2 * 10


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_run_that_saves_makes_no_other_call_in_a_step(new_run, tiny_config, family):
    def calls(steps):
        settings = {"train.steps": steps, "checkpoint.async": False}
        return collective_calls(new_run, tiny_config(family), settings)

    # The counts are whole numbers. The losses are summed on one rank, so that all get equal bits.
    assert calls(12) - calls(2) == {"MPI_Iallreduce": 10, "MPI_Ireduce": 10, "MPI_Ibcast": 10}
