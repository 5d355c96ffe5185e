"""Muon against torch.optim.Muon. test_layout_sweep.py compares its layouts with one rank."""

import json

import h5py
import numpy as np
import pytest

from harness import SMOOTH_EPS, assert_identical, assert_tensors_close
from harness.compare import MUON_ROUNDING, relative_errors

MUON = {"optimizer.name": "muon", "optimizer.eps": SMOOTH_EPS, "checkpoint.every": 1}
MUON |= {"checkpoint.keep": 9, "optimizer.lr": 0.01, "optimizer.clip-norm": 0.5}
GROUPS = ["model", "optimizer/momentum_buffer", "optimizer/exp_avg", "optimizer/exp_avg_sq"]


def moves(run, step):
    before, after = run.tensors(step=step - 1), run.tensors(step=step)
    return {name: after[name] - before[name] for name in after}


def torch_moves(run, step):
    """What torch.optim.Muon does at this step, given the run's own weights and gradients."""
    import torch

    from harness.muon import muon_step

    with h5py.File(run.checkpoint(step) / "index.h5") as index:
        config = json.loads(index["config.json"][()].tobytes())
    weights = run.tensors(step=step - 1)
    before, after = (run.tensors("optimizer/momentum_buffer", at) for at in (step - 1, step))
    expected = {}
    for name, momentum in before.items():
        gradient = (after[name].astype("float64") - 0.95 * momentum.astype("float64")) / 0.05
        weight, *rest = (torch.tensor(x).float() for x in (weights[name], gradient, momentum))
        muon_step(name, config, weight, *rest, lr=run.settings["optimizer.lr"])
        expected[name] = weight.numpy() - weights[name]
    return expected


def assert_follows_torch(run, step):
    expected = torch_moves(run, step)
    actual = {name: move for name, move in moves(run, step).items() if name in expected}
    errors = relative_errors(actual, expected)
    assert max(errors.values()) < MUON_ROUNDING
    assert min(errors.values()) < 1e-4
    return errors


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_training_follows_torch(new_run, tiny_model, family):
    from harness import reference

    run = new_run(tiny_model(family), {**MUON, "train.steps": 6, "optimizer.lr": 1e-3})
    run.train()
    first = reference.train(run, {"train.steps": 1})
    for group in GROUPS[1:]:
        assert_tensors_close(run.tensors(group, step=1), first.groups[group])
    expected = reference.train(run)
    np.testing.assert_allclose(run.column("loss"), expected.losses, rtol=0, atol=1e-3)
    start = {
        n: p.detach().numpy() for n, p in reference.load(tiny_model(family)).named_parameters()
    }
    actual, wanted = (
        {name: weights[name] - start[name] for name in start}
        for weights in (run.tensors(), expected.groups["model"])
    )
    assert_tensors_close(actual, wanted, MUON_ROUNDING)
    assert_follows_torch(run, 6)


WITH_EXPERTS = {
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "intermediate_size": 53,
    "model_type": "deepseek",
    "architectures": ("DeepseekForCausalLM",),
    "moe_layer_freq": 2,
    "n_routed_experts": 6,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 11,
}
TWO_STEPS = {**MUON, "train.steps": 2, "train.global-batch": 12}


@pytest.fixture(scope="module")
def with_experts(one_rank, tiny_config):
    return one_rank(tiny_config("llama", **WITH_EXPERTS), TWO_STEPS)


def test_routers_and_each_expert_follow_torch(with_experts):
    errors = assert_follows_torch(with_experts, 2)
    assert {"model.layers.0.mlp.gate.weight", "model.layers.0.mlp.experts.5.up_proj.weight"} < set(
        errors
    )


@pytest.mark.nccl
@pytest.mark.parametrize("placement", ["device", "host"])
def test_a_resume_is_exact(new_run, tiny_config, placement):
    """The run has the whole recipe, and resumes in the middle of its ramp and its warm-up."""
    settings = {**MUON, "train.precision": "bf16", "optimizer.moments": "bf16"}
    settings |= {"train.steps": None, "train.tokens": 200, "train.batch-ramp": "1:3"}
    settings |= {"optimizer.schedule": "wsd", "optimizer.warmup-steps": "50%"}
    settings |= {"optimizer.decay-steps": "40%", "train.z-loss": 0.01, "optimizer.spike-sigma": 6}
    settings |= {"train.deterministic": True, "memory.placement": placement}
    run = new_run(tiny_config("llama", **WITH_EXPERTS), settings)
    run.train(ranks=2)
    resumed = new_run(None, {**settings, "run.from": run.checkpoint(2)})
    resumed.train({"model.path": run.settings["model.path"]}, ranks=2)
    for group in GROUPS:
        assert_identical(resumed.tensors(group), run.tensors(group))
    assert max(relative_errors(moves(run, 4), moves(run, 3)).values()) > 0.1


def test_a_branch_may_change_to_muon(new_run, one_rank, tiny_config):
    adamw = one_rank(tiny_config("llama"))
    branch = new_run(tiny_config("llama"), {"run.from": adamw.checkpoint(), "train.steps": 2})
    changes = {"optimizer.name": "muon", "run.allow-change": "optimizer.name,train.steps"}
    branch.train(changes)
    assert "momentum = 0.95" in (branch.dir / "deck.ini").read_text()


@pytest.mark.nccl
def test_adapters_follow_torch_and_frozen_weights_stay(new_run, with_experts):
    settings = {**TWO_STEPS, "train.steps": 3, "lora.rank": 4, "run.audit-every": 1}
    run = new_run(with_experts.dir, settings)
    run.train({"parallel.tensor": 2, "parallel.expert-tensor": 2, "memory.zero": 3}, ranks=4)
    errors = assert_follows_torch(run, 3)
    assert all("lora" in name for name in errors)
    assert any("experts.5" in name for name in errors)
    assert not any(move.any() for name, move in moves(run, 3).items() if name not in errors)


# Only a small matrix is likely to have no flipped rounding, and so to match torch exactly.
NARROWER = {
    "phi3": {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 13},
    "gpt_neox": {"hidden_size": 30, "num_attention_heads": 6, "intermediate_size": 13},
}


@pytest.mark.nccl
@pytest.mark.parametrize(
    "family", ["deepseek_v3", "qwen3_5_text", "qwen3_next", "phi3", "gpt_neox"]
)
def test_the_matrices_of_recent_families_follow_torch(new_run, tiny_config, family):
    """Each fuses Q, K and V in its own way. Some have convolutions, or a balancing bias."""
    config = tiny_config(family, **NARROWER.get(family, {}))
    run = new_run(config, {**TWO_STEPS, "run.audit-every": 1})
    run.train({"parallel.tensor": 4 if family == "phi3" else 2, "memory.zero": 2}, ranks=4)
    errors = assert_follows_torch(run, 2)
    weights = run.tensors()
    assert set(errors) == {n for n, w in weights.items() if w.ndim == 2 and ".layers." in n}
