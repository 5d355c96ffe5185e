"""ZeRO stages and host offload: the same result in less memory."""

import os
import re

import pytest

from harness import SMOOTH_EPS, assert_same_training
from harness.models import VOCABULARY

FOUR_MICRO_BATCHES = {"train.global-batch": 8}
# Many thin layers and few tokens, so that the state outweighs activations and transient chunks.
DEEP = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 48}
UNSAVED = {"checkpoint.every": "off", "data.sequence-length": 4}


def peak_bytes(run):
    return max(line["device_bytes"] + line["host_bytes"] for line in run.metrics())


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_every_micro_batch_counts_with_state_on_the_host(assert_as_one_rank, tiny_config, zero):
    layout = {"memory.zero": zero, "memory.placement": "host"}
    assert_as_one_rank(tiny_config("gpt2"), layout, 2, FOUR_MICRO_BATCHES)


def test_a_parameter_smaller_than_its_group_leaves_a_shard_empty(assert_as_one_rank, tiny_model):
    layout = {"memory.zero": 3, "memory.chunk-size": "off"}
    run = assert_as_one_rank(tiny_model("qwen3", head_dim=2), layout, 3, {"train.global-batch": 6})
    assert run.tensors()["model.layers.0.self_attn.q_norm.weight"].shape == (2,)


def test_memory_follows_the_zero_formulas(new_run, tiny_config):
    ranks, hidden, layers = 4, DEEP["hidden_size"], DEEP["num_hidden_layers"]
    parameters = hidden * (layers * (3 * hidden + 3 * DEEP["intermediate_size"]) + 2 * VOCABULARY)
    weights, gradients, masters_and_moments = 2, 4, 12
    bytes_per_parameter = {
        0: weights + gradients + masters_and_moments,
        1: weights + gradients + masters_and_moments / ranks,
        2: weights + (gradients + masters_and_moments) / ranks,
        3: (weights + gradients + masters_and_moments) / ranks,
    }
    peaks = {}
    for zero, expected in bytes_per_parameter.items():
        run = new_run(tiny_config("llama", **DEEP), {**UNSAVED, "train.precision": "bf16"})
        summary = run.train({"memory.zero": zero}, ranks=ranks).stdout
        state = re.search(r"weights (\S+) MiB, gradients (\S+) MiB, optimizer (\S+) MiB", summary)
        state_bytes = sum(map(float, state.groups())) * 2**20
        assert state_bytes == pytest.approx(expected * parameters, rel=0.02)
        peaks[zero] = peak_bytes(run)
        assert state_bytes < peaks[zero] < state_bytes + parameters
    assert peaks[3] <= 0.3 * peaks[0]


@pytest.mark.parametrize(
    ("zero", "ranks"), [pytest.param(1, 1, marks=pytest.mark.nccl), (2, 2), (3, 2)]
)
def test_auto_placement_keeps_within_the_limit(
    assert_as_one_rank, new_run, tiny_config, zero, ranks
):
    model = tiny_config("llama", hidden_size=64, num_hidden_layers=12)
    layout = {"memory.zero": zero, "memory.chunk-size": "64KiB"}
    ends = {}
    for placement in ("device", "host"):
        run = new_run(model, {"checkpoint.every": "off"})
        run.train({**layout, "memory.placement": placement}, ranks=ranks)
        ends[placement] = run.column("device_bytes")[0]
    assert ends["host"] < ends["device"]

    limit = (ends["host"] + ends["device"]) // 2
    run = assert_as_one_rank(
        model, {**layout, "memory.placement": "auto", "memory.limit": limit}, ranks
    )
    assert (ends["host"] + limit) / 2 < max(run.column("device_bytes")) <= limit


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_that_cannot_fit_says_what_would_help(new_run, tiny_config, ranks):
    run = new_run(tiny_config("llama", **DEEP), {**UNSAVED, "memory.limit": "40MiB"})
    message = run.train(ranks=ranks, expect=2).stderr
    assert not run.dir.exists()
    for words in ("memory.limit", "MiB", "memory.placement"):
        assert words in message
    assert ("memory.zero" in message) == (ranks > 1)  # One rank has no replica to shard over.
    run.train({"memory.zero": 3, "memory.placement": "host"}, ranks=ranks)
    assert run.column("device_bytes")[0] <= 40 * 2**20


def test_the_refusal_names_the_heaviest_rank(new_run, tiny_config):
    run = new_run(tiny_config("llama", vocab_size=4096), {"parallel.pipeline": 2})
    need = run.least_device_bytes({}, ranks=2)
    run.train({"memory.limit": int(1.01 * need)}, ranks=2)
    assert run.column("device_bytes")[0] == pytest.approx(need, rel=0.01)


def test_state_that_the_host_cannot_hold_is_refused(new_run, tiny_config):
    # A block's state and checkpoint buffer take 1.3 GiB, so these outgrow any machine.
    layers = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**30
    model = tiny_config(
        "llama", hidden_size=1024, intermediate_size=16384, num_hidden_layers=layers
    )
    run = new_run(model, {"memory.zero": 3, "memory.placement": "host", "train.global-batch": 1})
    message = run.train({"memory.recompute": "full"}, expect=2).stderr
    assert "host memory" in message
    assert "checkpoint.async=false" in message
    assert not run.dir.exists()


@pytest.mark.parametrize(
    ("precision", "zero"), [pytest.param("bf16", 3, marks=pytest.mark.nccl), ("fp16", 1)]
)
def test_offload_in_16_bits_follows_the_device(new_run, tiny_config, precision, zero):
    settings = {
        **FOUR_MICRO_BATCHES,
        "train.steps": 3,
        "train.precision": precision,
        "train.deterministic": True,
        "memory.zero": zero,
        "optimizer.eps": SMOOTH_EPS,
    }
    if precision == "fp16":
        settings["optimizer.loss-scale"] = 32
    on_device, on_host = (new_run(tiny_config("gpt2"), settings) for _ in range(2))
    on_device.train(ranks=2)
    on_host.train({"memory.placement": "host"}, ranks=2)
    assert_same_training(on_host, on_device)


def test_hybrid_sharding_crosses_nodes_once_a_step(new_run, tiny_config):
    run = new_run(tiny_config("llama"), {"memory.zero": 3, "memory.shard-ranks": 8})

    def plan(batch, overrides=None, **launch):
        settings = {"train.global-batch": batch, "train.micro-batch": 1, **(overrides or {})}
        options = "--ranks=16", "--gpu=h100", "--json"
        return run.command("plan", settings, *options, ranks=None, **launch)

    one, four = (plan(batch).last_json()["stages"][0]["sent_bytes"]["data"] for batch in (16, 64))
    assert four["network"] == one["network"] > 0
    assert four["node"] > 3 * one["node"]
    assert "does not divide the 16 replicas" in plan(16, {"memory.shard-ranks": 3}, expect=2).stderr
