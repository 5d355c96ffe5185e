"""The keys of a pretraining recipe, such as bf16 moments, z-loss, budgets and spikes."""

import re

import numpy as np
import pytest

from harness import (
    SMOOTH_EPS,
    assert_identical,
    assert_tensors_close,
    random_tokens,
    tasks,
    write_megatron,
)
from harness.models import VOCABULARY

MOMENTS = ["optimizer/exp_avg", "optimizer/exp_avg_sq"]


def flat(tensors):
    return np.concatenate([tensor.ravel() for tensor in tensors.values()])


def test_bf16_moments_are_rounded_without_bias(one_rank, tiny_config):
    exact = one_rank(tiny_config("llama"))
    run = one_rank(tiny_config("llama"), {"optimizer.moments": "bf16"})
    assert_identical(run.tensors(), exact.tensors())
    for group in MOMENTS:
        wanted, rounded = (flat(each.tensors(group)).view("uint32") for each in (exact, run))
        went_up = (rounded >> 16).astype("int64") - (wanted >> 16)
        assert not (rounded & 0xFFFF).any()
        assert set(went_up) == {0, 1}
        # A value goes up as often as its dropped bits say, where rounding to nearest would jump.
        chance = (wanted & 0xFFFF) / 2**16
        for least in (0, 0.25, 0.5, 0.75):
            chosen = (chance > least) & (chance <= least + 0.25)
            assert went_up[chosen].mean() == pytest.approx(chance[chosen].mean(), abs=0.03)


@pytest.mark.nccl
def test_bf16_moments_take_the_same_bits_in_any_layout(new_run, one_rank, tiny_config):
    settings = {"optimizer.moments": "bf16", "train.steps": 3, "optimizer.eps": SMOOTH_EPS}
    expected = one_rank(tiny_config("gpt2"), settings)
    run = new_run(tiny_config("gpt2"), settings)
    run.train({"parallel.tensor": 2, "memory.zero": 2, "run.stop-at": 2}, ranks=4)
    run.train({"memory.placement": "host", "memory.chunk-size": "6KiB"}, ranks=2)
    assert_tensors_close(run.tensors(), expected.tensors())
    for group in MOMENTS:
        assert np.mean(flat(run.tensors(group)) == flat(expected.tensors(group))) > 0.98


def test_a_planted_spike_is_skipped(new_run, tiny_config, tmp_path):
    steps, planted, step_tokens = 200, 180, 64
    # The text uses eight tokens, and the planted batch all of them.
    clean = random_tokens(steps * step_tokens + 1, 8)
    spoilt = clean.copy()
    first = (planted - 1) * step_tokens + 1
    spoilt[first : first + step_tokens - 1] = random_tokens(step_tokens - 1, VOCABULARY)
    settings = {"train.steps": steps, "optimizer.lr": 1e-2, "checkpoint.keep": 9}
    settings |= {"optimizer.spike-sigma": 6, "checkpoint.every": "1h"}

    def run_on(name, tokens, changes=None):
        data = {"data.train": write_megatron(tmp_path / name, [tokens])}
        return new_run(tiny_config("llama"), {**settings, **data, **(changes or {})})

    unharmed, run, resumed = run_on("clean", clean), run_on("a", spoilt), run_on("b", spoilt)
    unharmed.train()
    assert f"Step {planted} is a spike" in run.train().stdout
    assert [line["step"] for line in run.metrics() if line.get("skipped")] == [planted]
    assert run.column("loss")[-1] == pytest.approx(unharmed.column("loss")[-1], rel=0.01)

    # The window is saved, and the skipped step changes no weight or moment.
    for stop in (planted - 1, planted, None):
        resumed.train({"run.stop-at": stop})
    for group in ["model", *MOMENTS]:
        assert_identical(resumed.tensors(group, planted), resumed.tensors(group, planted - 1))
        assert_identical(resumed.tensors(group), run.tensors(group))


def test_warm_up_and_decay_as_shares(new_run, one_rank, tiny_config):
    def rates(warmup, decay):
        schedule = {"optimizer.warmup-steps": warmup, "optimizer.decay-steps": decay}
        settings = {"train.steps": 10, "optimizer.schedule": "wsd", **schedule}
        return one_rank(tiny_config("llama"), settings).column("lr")

    assert rates("12.5%", "30 %") == rates(2, 3)
    refused = new_run(tiny_config("llama"), {"optimizer.warmup-steps": "101%"}).train(expect=2)
    assert "from 0% to 100%" in refused.stderr


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("adamw", {"parallel.pipeline": 2, "memory.zero": 0}),
        ("muon", {"parallel.tensor": 2, "memory.zero": 3, "memory.placement": "host"}),
    ],
)
def test_metrics_by_layer(new_run, tiny_config, name, layout):
    settings = {"train.steps": 2, "checkpoint.every": 1, "optimizer.name": name}
    settings |= {"optimizer.clip-norm": 0, "optimizer.beta1": 0, "run.layer-metrics-every": 2}
    run = new_run(tiny_config("llama"), {**settings, "optimizer.momentum": 0})
    run.train(layout, ranks=4)

    def by_layer(tensors):
        squares = np.zeros(4)
        for name, tensor in tensors.items():
            block = re.search(r"layers\.(\d)", name)
            place = int(block[1]) + 1 if block else 0 if "embed_tokens" in name else 3
            squares[place] += np.sum(tensor.astype("float64") ** 2)
        return np.sqrt(squares)

    before, after = run.tensors(step=1), run.tensors(step=2)
    gradients = run.tensors("optimizer/exp_avg")
    if name == "muon":
        gradients |= run.tensors("optimizer/momentum_buffer")
    first, second = run.metrics()
    assert "layer_grad_norm" not in first
    for key, tensors in {
        "layer_grad_norm": gradients,
        "layer_weight_norm": after,
        "layer_update_norm": {name: after[name] - before[name] for name in after},
    }.items():
        np.testing.assert_allclose(second[key], by_layer(tensors), rtol=1e-5)


@pytest.mark.nccl
def test_z_loss_follows_torch(new_run, tiny_model, tokens):
    import torch

    from harness import reference

    model = reference.load(tiny_model("llama"))
    inputs, labels = next(reference.batches_in_order(tokens, 4, 16))
    logits = model(inputs).logits.flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(logits, labels.flatten())
    z_loss = 0.1 * logits.logsumexp(1).square().mean()
    (loss + z_loss).backward()
    expected = {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}
    for ranks, layout in [(1, {}), (4, {"parallel.tensor": 2, "parallel.pipeline": 2})]:
        run = new_run(tiny_model("llama"), {"train.z-loss": 0.1, "optimizer.clip-norm": 0})
        run.train(layout, ranks=ranks)
        assert run.column("loss") == pytest.approx([loss.item()], rel=1e-5)
        assert run.column("z_loss") == pytest.approx([z_loss.item()], rel=1e-5)
        assert_tensors_close(run.gradients(), expected)


def test_a_ramp_and_a_budget_follow_torch_across_a_resume(new_run, tiny_model, tokens):
    from harness import reference

    sizes = [1, 2, 4, 5, 7, 7]
    settings = {"train.steps": None, "train.tokens": 16 * sum(sizes[:-1]) + 1}
    settings |= {"train.global-batch": 7, "train.batch-ramp": "1:4", "optimizer.eps": SMOOTH_EPS}
    run = new_run(tiny_model("llama"), {**settings, "optimizer.schedule": "linear"})
    run.train({"run.stop-at": 2, "train.micro-batch": 2}, ranks=2)
    run.train({"parallel.pipeline": 2}, ranks=2)

    inputs, labels = next(reference.batches_in_order(tokens, sum(sizes), 16))
    batches = zip(inputs.split(sizes), labels.split(sizes), strict=True)
    expected = reference.train(run, {"train.steps": len(sizes)}, batches)
    assert run.column("tokens") == list(16 * np.cumsum(sizes))
    np.testing.assert_allclose(run.column("lr"), expected.rates, rtol=1e-6)
    np.testing.assert_allclose(run.column("loss"), expected.losses, rtol=0, atol=1e-4)
    assert_tensors_close(run.tensors(), expected.groups["model"])
    assert "above train.global-batch" in run.train({"train.batch-ramp": "8:4"}, expect=2).stderr


def test_budgets_and_epochs_count_rows_of_any_length(new_run, tiny_config, words, tmp_path):
    rows = [{"prompt": "w5 w6 ", "completion": "w7 " * (1 + n * n % 9)} for n in range(20)]
    settings = {"data.train": tasks.write_rows(tmp_path / "rows.jsonl", rows), "data.eos": 3}
    settings |= {"data.tokenizer": words, "train.steps": None, "train.batch-ramp": "1:3"}
    run = new_run(tiny_config("llama"), {**settings, "train.tokens": 300, "data.shuffle": True})
    run.train({"run.stop-at": 3})
    run.train()
    assert run.column("tokens")[-2] < 300 <= run.column("tokens")[-1]
    one_epoch = new_run(tiny_config("llama"), {**settings, "train.epochs": 1})
    one_epoch.train()
    assert len(one_epoch.metrics()) == len([1, 2, 3, 4, 4, 4, 2])
