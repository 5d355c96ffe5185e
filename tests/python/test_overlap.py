"""Ring attention and the overlapped collectives give one rank's result under every mask."""

import numpy as np
import pytest

from harness import tasks
from harness.models import DROPOUT, write_model
from task_data import BERT_DROPOUT, CLASSIFIER

RING = {"parallel.context": 3, "parallel.context-mode": "ring"}
GROUPS = {"parallel.context": 2, "parallel.head-groups": 4}
PARTS = {"parallel.tensor": 2, "parallel.tensor-parts": 3}
TWO_AT_ONCE = {"train.micro-batch": 2, "train.global-batch": 4, "train.steps": 2}


@pytest.fixture(scope="module")
def uneven_rows(tmp_path_factory):
    """Some lie within one piece of a ring, and some span several."""
    random = np.random.default_rng(3)
    lengths = [40, 3, 9, 22, 2, 5, 31, 12, 4, 4, 17, 6]
    texts = ["".join(map(chr, random.integers(97, 123, length))) for length in lengths]
    path = tmp_path_factory.mktemp("rows") / "rows.jsonl"
    return {
        "data.train": tasks.write_rows(path, [{"prompt": "a", "completion": t} for t in texts]),
        "data.tokenizer": "bytes",
        "data.sequence-length": 45,
        "train.global-batch": 6,
        "train.micro-batch": 2,
        "train.steps": 2,
    }


@pytest.mark.nccl
def test_auto_takes_a_ring_where_the_heads_do_not_divide(assert_as_one_rank, tiny_model):
    settings = {**TWO_AT_ONCE, "data.sequence-length": 29}
    run = assert_as_one_rank(tiny_model("llama"), {"parallel.context": 3}, 3, settings)
    plan = run.command("plan", {"parallel.context": 3}, "--ranks=3", ranks=None)
    assert "ring attention" in plan.stdout


@pytest.mark.parametrize("window", [3, 12])
def test_a_window_cuts_and_hides_the_blocks_of_a_ring(assert_as_one_rank, tiny_model, window):
    settings = {**TWO_AT_ONCE, "data.sequence-length": 29}
    assert_as_one_rank(tiny_model("mistral", sliding_window=window), RING, 3, settings)


@pytest.mark.parametrize(("layout", "ranks"), [(RING, 3), (GROUPS, 2)], ids=["ring", "ulysses"])
def test_packs_with_dropout(assert_as_one_rank, tiny_config, uneven_rows, layout, ranks):
    assert_as_one_rank(tiny_config("gpt2", **DROPOUT), layout, ranks, uneven_rows)


@pytest.mark.parametrize("task", ["masked", "classify"])
def test_a_bidirectional_ring(request, assert_as_one_rank, tiny_config, task):
    """The masked task has padded samples, and the other has packs."""
    head = CLASSIFIER if task == "classify" else {}
    settings = {**request.getfixturevalue(task), **TWO_AT_ONCE}
    assert_as_one_rank(tiny_config("bert", **BERT_DROPOUT, **head), RING, 3, settings)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "gemma2"])
def test_sinks_latent_heads_and_soft_caps(assert_as_one_rank, tmp_path, family):
    model = write_model(tmp_path / "model", family)
    settings = {**TWO_AT_ONCE, "data.sequence-length": 15}
    assert_as_one_rank(model, RING, 3, settings)
    assert_as_one_rank(model, GROUPS, 2, settings)


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("precision", "bound", "layout"),
    [("bf16", 0.03, PARTS | RING | {"parallel.context": 2}), ("fp8", 0.25, PARTS | GROUPS)],
    ids=["bf16-ring", "fp8-ulysses"],
)
def test_low_precision_follows_one_rank(new_run, tiny_model, precision, bound, layout):
    """On a GPU, these shapes reach the fused kernels."""
    model = tiny_model("llama", head_dim=64, num_attention_heads=8, intermediate_size=64)
    settings = {
        "data.sequence-length": 512,
        "train.global-batch": 1,
        "train.micro-batch": 1,
        "train.precision": precision,
        "optimizer.clip-norm": 0,
    }
    one, many = new_run(model, settings), new_run(model, settings)
    one.train()
    many.train(layout, ranks=4)
    expected = one.gradients()
    for name, gradient in many.gradients().items():
        error = np.linalg.norm(gradient - expected[name]) / np.linalg.norm(expected[name])
        assert error < bound, name
