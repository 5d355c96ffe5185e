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
