"""Expert parallelism, where trainers tend to go wrong. The layout sweep has more."""

import json
import re

import numpy as np
import pytest

from harness import (
    SMOOTH_EPS,
    assert_identical,
    assert_same_training,
    assert_tensors_close,
    write_megatron,
)
from harness.models import edited_weights, write_model

SMALLEST = {
    "hidden_size": 16,
    "num_key_value_heads": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 1,
}
# Adam would hide a wrong factor on the experts' gradients, and so would clipping.
TWO_SGD_STEPS = {
    "data.sequence-length": 7,
    "train.steps": 2,
    "train.global-batch": 16,
    "train.micro-batch": 4,
    "optimizer.name": "sgd",
    "optimizer.lr": 1,
    "optimizer.clip-norm": 0,
    "optimizer.weight-decay": 0,
    "memory.zero": 1,
}
EXPERT_4 = {"parallel.expert": 4}
CUT_EXPERTS = {"parallel.tensor": 2, "parallel.expert": 2, "parallel.expert-tensor": 2}
ROUTER_LOSSES = {"moe.balance-loss": 0.1, "moe.z-loss": 0.01}


def with_tied_routers(folder, **changes):
    """Every logit is 0, so every token takes the first of eight experts."""
    model = write_model(folder, "deepseek", n_routed_experts=8, num_experts_per_tok=1, **changes)
    with edited_weights(model) as weights:
        for name in weights:
            if name.endswith(".gate.weight"):
                weights[name] = np.zeros_like(weights[name])
    return model


@pytest.mark.nccl
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({}, id="expert-1"),
        pytest.param({"parallel.expert": 2}, id="expert-2"),
        pytest.param(EXPERT_4, id="expert-4"),
        pytest.param({"parallel.tensor": 2, "parallel.expert-tensor": 2}, id="tensor-2"),
        pytest.param(CUT_EXPERTS, id="tensor-2-expert-2"),
        pytest.param({"parallel.tensor": 2, "parallel.expert": 2}, id="whole-experts"),
    ],
)
def test_two_sgd_steps_equal_one_ranks(new_run, one_rank, tiny_config, precision, layout):
    model = tiny_config("deepseek", **SMALLEST)
    settings = {**TWO_SGD_STEPS, "train.precision": precision}
    start = one_rank(model, {"optimizer.lr": 0}).tensors()
    one, four = one_rank(model, settings), new_run(model, settings)
    four.train(layout, ranks=4)
    updates = [
        {name: new - start[name] for name, new in run.tensors().items()} for run in (four, one)
    ]
    assert_tensors_close(*updates, 1e-4 if precision == "fp32" else 1e-2)
    if precision == "fp32":
        assert_same_training(four, one)
    else:
        assert four.column("skipped") == one.column("skipped") == [False, False]


@pytest.mark.parametrize(
    "layout",
    [pytest.param(EXPERT_4, marks=pytest.mark.nccl), {**CUT_EXPERTS, "memory.zero": 3}],
)
def test_one_expert_gets_every_token_and_whole_ranks_none(assert_as_one_rank, tmp_path, layout):
    run = assert_as_one_rank(with_tied_routers(tmp_path), layout, 4, {"train.steps": 1})
    assert run.column("expert_load_max") == [8]
    # With equal probabilities, each of the two layers has a balance term of 1.
    assert run.column("balance_loss") == [pytest.approx(2 * 0.001)]
    for name, gradient in run.gradients().items():
        assert gradient.any() == (re.search(r"\.experts\.[1-7]\.", name) is None), name


def test_router_losses_span_whole_sequences(assert_as_one_rank, one_rank, tiny_config):
    model = tiny_config("qwen3_moe", head_dim=8)
    settings = {**ROUTER_LOSSES, "data.sequence-length": 13, "train.micro-batch": 2}
    run = assert_as_one_rank(model, {"parallel.tensor": 2, "parallel.context": 2}, 4, settings)
    assert min(run.column("balance_loss")) > 0.15
    run.command("verify", {**CUT_EXPERTS, "parallel.context": 2}, ranks=4)


def test_router_losses_are_under_the_loss_scale(one_rank, tiny_config):
    model = tiny_config("mixtral", num_experts_per_tok=1)  # Its task gives the router no gradient.
    routers = [
        {name: g for name, g in one_rank(model, settings).gradients().items() if ".gate." in name}
        for settings in (ROUTER_LOSSES, {**ROUTER_LOSSES, "train.precision": "fp16"})
    ]
    assert_tensors_close(*routers, 1e-2)


def test_padding_takes_no_part(new_run, tiny_config, tmp_path):
    rows = tmp_path / "rows.jsonl"
    texts = [{"prompt": "ab" * n, "completion": "weft"[:n]} for n in range(1, 5)]
    rows.write_text("".join(json.dumps(text) + "\n" for text in texts))
    settings = {
        **ROUTER_LOSSES,
        "data.train": rows,
        "data.tokenizer": "bytes",
        "optimizer.eps": SMOOTH_EPS,
    }
    snug, roomy = (new_run(tiny_config("deepseek"), settings) for _ in range(2))
    snug.train()
    # The second context rank has nothing but padding.
    roomy.train({"data.sequence-length": 41, "parallel.context": 2, "parallel.expert": 2}, ranks=2)
    assert_same_training(roomy, snug)


def test_eval_with_experts_on_several_ranks(new_run, tiny_config, tmp_path):
    # Ten samples, the last one short, which do not fill the ranks' micro-batches.
    valid = write_megatron(tmp_path / "valid", [np.arange(150)])
    run = new_run(tiny_config("deepseek"), {"data.valid": valid, "train.micro-batch": 2})
    score = run.evaluate({"parallel.expert": 2, "parallel.expert-tensor": 2}, ranks=4)
    assert score["loss"] == pytest.approx(run.evaluate()["loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("width", "layout"),
    [
        pytest.param(16, EXPERT_4, marks=pytest.mark.nccl, id="narrow"),
        pytest.param(16, {**CUT_EXPERTS, "memory.recompute": "full"}, id="narrow-cut-replayed"),
        pytest.param(64, {"parallel.expert": 2, "parallel.pipeline": 2}, id="wide-pipelined"),
    ],
)
def test_the_worst_routing_runs_in_the_least_memory(
    new_run, assert_as_one_rank, tmp_path, width, layout
):
    """In step 1 all tokens go to one rank, in several rounds of which it can keep few or none."""
    model = with_tied_routers(tmp_path, hidden_size=32, moe_intermediate_size=width)
    settings = {**TWO_SGD_STEPS, "data.sequence-length": 64, "train.global-batch": 12}
    settings |= {"train.micro-batch": 1, "train.deterministic": True}
    roomy, tight = new_run(model, settings), new_run(model, settings)
    roomy.train(layout, ranks=4)
    assert roomy.column("expert_load_max")[0] == 8
    # The seven idle experts are still tied in step 2, where the order of a sum decides among them.
    assert_as_one_rank(model, layout, 4, {**settings, "train.steps": 1})

    limit = int(1.005 * tight.least_device_bytes(layout, ranks=4))
    result = tight.train({**layout, "memory.limit": limit}, ranks=4)
    # Of a pipeline, the summary may show the stage that has more room.
    assert "parallel.pipeline" in layout or "beyond 0." in result.stdout
    assert "spills" not in result.stderr
    assert max(tight.column("device_bytes")) <= limit
    assert_identical(tight.tensors(), roomy.tensors())


@pytest.mark.parametrize(
    ("family", "settings", "phrases"),
    [
        ("llama", {"parallel.expert-tensor": 2}, ["has none", "--parallel.expert-tensor=1"]),
        ("llama", {"moe.z-loss": 0.1}, ["moe.z-loss", "no experts"]),
        ("mixtral", {"parallel.expert": 3}, ["4 experts", "--parallel.expert=1"]),
    ],
)
def test_keys_that_do_not_fit_the_model_are_refused(
    new_run, tiny_config, family, settings, phrases
):
    message = new_run(tiny_config(family), settings).train(expect=2).stderr
    assert all(phrase in message for phrase in phrases), message
