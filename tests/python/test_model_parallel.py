"""Tensor, pipeline and context parallelism in the cases where trainers tend to go wrong."""

import re

import numpy as np
import pytest

from harness import write_megatron
from harness.models import VOCABULARY

TENSOR_2_PIPELINE_2 = {"parallel.tensor": 2, "parallel.pipeline": 2}


@pytest.mark.nccl
@pytest.mark.parametrize("start", ["tiny_config", "tiny_model"])
def test_llama_learns_in_bf16_with_tensor_and_pipeline(request, new_run, tmp_path, start):
    model = request.getfixturevalue(start)("llama", head_dim=32)
    settings = {
        "data.train": write_megatron(tmp_path / "counting", [np.arange(2000) % 23]),
        "train.steps": 12,
        "train.precision": "bf16",
        "optimizer.lr": 5e-3,
    }
    one, four = new_run(model, settings), new_run(model, settings)
    one.train()
    four.train(TENSOR_2_PIPELINE_2, ranks=4)
    losses = four.column("loss")
    assert losses[-1] < losses[0] / 2
    np.testing.assert_allclose(losses, one.column("loss"), rtol=0.02)


@pytest.mark.parametrize("family", ["gpt2", "mistral", "qwen2", "qwen3"])
def test_each_family_loads_its_own_slices(assert_as_one_rank, tiny_model, family):
    model = tiny_model(family, **({"sliding_window": 5} if family == "mistral" else {}))
    layout = {"parallel.tensor": 2, "parallel.context": 2, "memory.zero": 3}
    assert_as_one_rank(model, layout, 4)


@pytest.mark.parametrize("stages", [2, 4])
def test_five_layers_are_all_trained_and_saved(assert_as_one_rank, tiny_config, stages):
    model = tiny_config("llama", num_hidden_layers=5)
    run = assert_as_one_rank(model, {"parallel.pipeline": stages}, stages)
    moments = run.tensors("optimizer/exp_avg")
    assert all(moments[f"model.layers.{n}.mlp.up_proj.weight"].any() for n in range(5))


def test_fewer_kv_heads_than_ranks(assert_as_one_rank, tiny_model):
    model = tiny_model("llama", num_attention_heads=8, attention_bias=True, mlp_bias=True)
    assert_as_one_rank(model, {"parallel.tensor": 4}, 4)


def test_qk_norm_gradients_are_summed_and_counted_once(assert_as_one_rank, tiny_model):
    run = assert_as_one_rank(tiny_model("qwen3"), {"parallel.tensor": 2}, 2)
    run.command("verify", {"parallel.tensor": 2}, ranks=2)


@pytest.mark.parametrize(("ranks", "vocabulary"), [(2, VOCABULARY), (4, VOCABULARY), (2, 50257)])
def test_a_vocabulary_and_seven_tokens_that_do_not_divide(
    assert_as_one_rank, tiny_config, ranks, vocabulary
):
    model = tiny_config("gpt2", vocab_size=vocabulary)
    run = assert_as_one_rank(model, {"parallel.tensor": ranks}, ranks, {"data.sequence-length": 7})
    assert run.tensors()["transformer.wte.weight"].shape == (vocabulary, 32)


def test_fewer_tokens_than_ranks(assert_as_one_rank, tiny_config):
    layout = {"parallel.tensor": 2, "parallel.context": 2}
    assert_as_one_rank(tiny_config("llama"), layout, 4, {"data.sequence-length": 3})


@pytest.mark.parametrize("micro_batches", [1, 3, pytest.param(4, marks=pytest.mark.nccl)])
def test_interleaving_on_two_stages_takes_no_activation_for_a_gradient(
    assert_as_one_rank, tiny_config, micro_batches
):
    model = tiny_config("llama", num_hidden_layers=4)
    layout = {"parallel.pipeline": 2, "parallel.virtual-stages": 2}
    assert_as_one_rank(model, layout, 2, {"train.global-batch": micro_batches})


def test_eval_under_a_layout(new_run, tiny_model, tmp_path):
    # Ten samples, the last one short, which do not fill the ranks' micro-batches.
    valid = write_megatron(tmp_path / "valid", [np.arange(150)])
    run = new_run(tiny_model("gpt2"), {"data.valid": valid, "train.micro-batch": 2})
    expected = run.evaluate()
    score = run.evaluate({**TENSOR_2_PIPELINE_2, "memory.zero": 3}, ranks=8)
    assert score["tokens"] == expected["tokens"] == 149
    assert score["loss"] == pytest.approx(expected["loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        ({"parallel.tensor": 3}, 3),
        ({"parallel.tensor": 2}, 3),
        ({"parallel.context": 3, "parallel.context-mode": "ulysses"}, 3),
        ({"parallel.pipeline": 4}, 4),
        ({"parallel.pipeline": 2, "parallel.virtual-stages": 2}, 2),
    ],
)
def test_an_impossible_layout_names_one_that_works(new_run, tiny_config, layout, ranks):
    run = new_run(tiny_config("llama"), {"train.global-batch": 12, **layout})
    message = run.train(ranks=ranks, expect=2).stderr
    assert not run.dir.exists()
    suggestions = re.findall(r"(?:--parallel\.[a-z-]+=\d+ ?)+", message)
    assert suggestions, message
    run.command("train", {}, *suggestions[0].split(), ranks=ranks)
