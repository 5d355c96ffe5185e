"""Update rules, clipping and learning-rate schedules against torch.optim."""

import numpy as np
import pytest

from harness import SMOOTH_EPS, assert_tensors_close

SGD = {"optimizer.name": "sgd", "optimizer.lr": 0.05}
DECAY = {"optimizer.min-lr": 1e-4, "optimizer.warmup-steps": 3}
RECIPES = {
    "adamw": {"optimizer.beta1": 0.8, "optimizer.beta2": 0.999, "optimizer.weight-decay": 2},
    "adamw-unclipped": {"optimizer.clip-norm": 0, "optimizer.weight-decay": 0},
    "adamw-clipped": {"optimizer.clip-norm": 0.1},
    "adamw-below-the-clip": {"optimizer.clip-norm": 100},
    "sgd": {**SGD, "optimizer.clip-norm": 0},
    "sgd-momentum-clipped": {**SGD, "optimizer.momentum": 0.9, "optimizer.clip-norm": 0.5},
    "constant": {**DECAY, "optimizer.schedule": "constant", "optimizer.min-lr": 0},
    "linear": {**DECAY, "optimizer.schedule": "linear"},
    "cosine": {**DECAY, "optimizer.schedule": "cosine"},
    "cosine-without-warm-up": {"optimizer.schedule": "cosine"},
    "linear-without-warm-up": {"optimizer.schedule": "linear"},
    "wsd-of-one-step": {"optimizer.schedule": "wsd", "optimizer.decay-steps": 1},
    "wsd": {**DECAY, "optimizer.schedule": "wsd", "optimizer.decay-steps": 4},
}


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_ten_steps_follow_torch(new_run, tiny_model, recipe):
    from harness import reference

    run = new_run(tiny_model("gpt2"), {"train.steps": 10, "optimizer.eps": SMOOTH_EPS, **recipe})
    expected = reference.train(run)
    run.train()
    np.testing.assert_allclose(run.column("lr"), expected.rates, rtol=1e-6, atol=1e-12)
    np.testing.assert_allclose(run.column("loss"), expected.losses, rtol=0, atol=1e-4)
    np.testing.assert_allclose(run.column("grad_norm"), expected.grad_norms, rtol=1e-4)
    for group, tensors in expected.groups.items():
        assert_tensors_close(run.tensors(group), tensors)

    # Weights hardly move, so a slightly wrong update shows only in the distance travelled.
    start = {
        name: p.detach().numpy()
        for name, p in reference.load(tiny_model("gpt2")).named_parameters()
    }
    moved, expected_to_move = (
        {name: weights[name] - start[name] for name in start}
        for weights in (run.tensors(), expected.groups["model"])
    )
    assert_tensors_close(moved, expected_to_move, 1e-3)


def test_the_default_rate_suits_the_weights(new_run, tiny_config, one_rank):
    config = tiny_config("llama")
    unset = {"optimizer.lr": None, "optimizer.schedule": "cosine"}
    random = one_rank(config, unset)
    assert random.column("lr") == [3e-4]
    assert one_rank(random.dir, unset).column("lr") == [2e-5]
    assert one_rank(random.dir, {**unset, "optimizer.min-lr": 1e-3}).column("lr") == [1e-3]
    refused = new_run(config, {**unset, "optimizer.min-lr": 1e-3}).train(expect=2)
    assert "is above optimizer.lr" in refused.stderr


def test_a_resume_and_a_branch_keep_the_recorded_rate(new_run, tiny_config):
    unset = {"optimizer.lr": None, "train.steps": 2}
    run = new_run(tiny_config("llama"), unset)
    run.train({"run.stop-at": 1})
    run.train()
    branch = new_run(None, {**unset, "run.from": run.checkpoint(1)})
    branch.train()
    assert run.column("lr") + branch.column("lr") == [3e-4] * 3


@pytest.mark.parametrize(("name", "least"), [("linear", 0), ("cosine", 0), ("cosine", 1e-4)])
def test_the_decay_is_that_of_transformers_trainer(new_run, tiny_config, name, least):
    import torch
    import transformers

    steps, warmup = 7, 2
    schedule = {"optimizer.schedule": name, "optimizer.min-lr": least}
    run = new_run(tiny_config("llama"), {"train.steps": steps, "optimizer.warmup-steps": warmup})
    run.train(schedule)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=run.settings["optimizer.lr"])
    kind, options = ("cosine_with_min_lr", {"min_lr": least}) if least else (name, None)
    scheduler = transformers.get_scheduler(kind, optimizer, warmup, steps, options)
    rates = []
    for _ in range(steps):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    np.testing.assert_allclose(run.column("lr")[warmup:], rates[warmup:], rtol=1e-12)
