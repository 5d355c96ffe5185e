"""weft upcycle: the mixture of experts computes what the dense model did, and trains on."""

import json
import shutil
from pydoc_data.topics import topics

import numpy as np
import pytest

from harness import (
    assert_identical,
    random_tokens,
    read_tensors,
    weft,
    write_megatron,
)
from harness.hub import download
from harness.models import config_in, edited_weights, write_config, write_model

SIZE = {"vocab_size": 256, "initializer_range": 0.05, "bos_token_id": 0, "eos_token_id": 0}
INTERLEAVED = {"parallel.pipeline": 2, "parallel.virtual-stages": 2}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}


def upcycle(source, folder, experts, top_k, *options, **launch):
    return weft(
        "upcycle", source, folder, "--experts", experts, "--top-k", top_k, *options, **launch
    )


def dense_logits(run, folder):
    import torch

    from harness import reference

    shape = run.settings["train.global-batch"], run.settings["data.sequence-length"]
    inputs, _ = next(reference.batches_in_order(run.settings["data.train"], *shape))
    with torch.no_grad():
        return reference.load(folder)(inputs).logits.numpy()


def assert_logits_of(dense, run, ranks=1):
    weft(run.deck, run.folder / "logits", ranks=ranks, program="first_logits")
    expected = dense_logits(run, dense)
    actual = np.fromfile(run.folder / "logits", "f4").reshape(expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def without_biases(gpt2, folder):
    """The same GPT-2 twice: with zero biases for transformers, and with none for weft."""
    zeroed, bare = (shutil.copytree(gpt2, folder / name) for name in ("zeroed", "bare"))
    with edited_weights(zeroed) as zeros, edited_weights(bare) as weights:
        for name in [name for name in zeros if ".c_" in name and name.endswith(".bias")]:
            zeros[name] = np.zeros_like(weights.pop(name))
    config = config_in(gpt2)
    config |= {"model_type": "weft", "base_model_type": "gpt2", "linear_bias": False}
    (bare / "config.json").write_text(json.dumps(config))
    return zeroed, bare


@pytest.mark.parametrize(
    ("layers", "experts", "top_k", "granularity", "layout", "ranks"),
    [
        pytest.param(2, 2, 2, 1, {}, 2, id="2-experts"),
        pytest.param(
            4, 2, 2, 1, {"parallel.tensor": 2, **INTERLEAVED}, 4, id="tensor-and-pipeline"
        ),
        pytest.param(2, 8, 2, 1, {"parallel.context": 2}, 2, id="8-experts"),
        pytest.param(2, 8, 4, 4, {}, 2, id="granularity-4"),
    ],
)
@pytest.mark.parametrize("kind", ["gpt", "gpt-without-biases", "llama"])
def test_the_logits_are_the_dense_ones(
    new_run, tiny_model, tmp_path, kind, layers, experts, top_k, granularity, layout, ranks
):
    if kind == "llama":
        shape = {"hidden_size": 128, "num_attention_heads": 8, "num_hidden_layers": layers}
        dense = source = tiny_model("llama", **SIZE, **shape, max_position_embeddings=256)
    else:
        dense = source = tiny_model(
            "gpt2", **SIZE, n_embd=128, n_head=8, n_layer=layers, n_positions=256
        )
    if kind == "gpt-without-biases":
        dense, source = without_biases(dense, tmp_path)
    upcycle(source, tmp_path / "moe", experts, top_k, "--granularity", granularity)
    settings = {
        "data.train": write_megatron(tmp_path / "tokens", [random_tokens(513, 256)]),
        "data.sequence-length": 256,
        "train.global-batch": 2,
        "parallel.expert": 2,
    }
    assert_logits_of(dense, new_run(tmp_path / "moe", settings | layout), ranks)


@pytest.mark.parametrize(
    ("family", "changes", "becomes"),
    [
        ("llama", {"tie_word_embeddings": True}, "mixtral"),
        ("llama", {"attention_bias": True, "mlp_bias": True}, "weft"),
        ("mistral", {"sliding_window": 5}, "mixtral"),
        ("qwen2", {}, "weft"),
        ("qwen3", {"attention_bias": True}, "qwen3_moe"),
        ("qwen3", {**WINDOW, "max_window_layers": 0}, "qwen3_moe"),
        ("qwen3", {**WINDOW, "max_window_layers": 1}, "weft"),
        ("gpt2", {}, "weft"),
    ],
)
def test_each_family_keeps_its_logits_through_export(new_run, tmp_path, family, changes, becomes):
    dense, out = write_model(tmp_path / "dense", family, **changes), tmp_path / "out"
    write_config(dense, family, **changes)  # Without the defaults that saving spelt out.
    assert not upcycle(dense, tmp_path / "moe", 4, 2).stderr
    exported = weft("export", tmp_path / "moe", out)
    assert config_in(out)["model_type"] == becomes
    assert ("transformers cannot load" in exported.stderr) == (becomes == "weft")
    run = new_run(out)
    assert_logits_of(dense, run)
    if becomes != "weft":
        np.testing.assert_allclose(dense_logits(run, out), dense_logits(run, dense), 0, 1e-4)


def test_a_run_goes_on_as_a_mixture_with_unseen_data(new_run, tiny_config, tmp_path):
    shuffled = {"data.shuffle": True, "data.tokenizer": "bytes", "train.steps": 3}
    dense = new_run(tiny_config("gpt2"), shuffled)
    dense.train({"run.stop-at": 2})
    upcycle(dense.dir, tmp_path, 8, 4, "--granularity", 2)
    weft("inspect", tmp_path, "--check")
    sparse = new_run(tmp_path, {**shuffled, "data.continue-from": tmp_path})
    sparse.train({"run.stop-at": 1})
    sparse.train()
    dense.train()
    assert sparse.column("step") == [1, 2, 3]
    assert sparse.column("loss")[0] == pytest.approx(dense.column("loss")[2], abs=1e-5)


def test_a_model_from_the_hub_has_no_data_position(new_run, tiny_model, tmp_path):
    upcycle(tiny_model("llama"), tmp_path, 2, 2)
    result = new_run(tmp_path, {"data.continue-from": tmp_path}).train(expect=2)
    assert "has no data position" in result.stderr


def test_routers_follow_the_seed_and_repeat_within_a_group(tiny_model, tmp_path):
    def routers(seed):
        upcycle(tiny_model("llama"), tmp_path, 64, 4, "--granularity=2", "--seed", seed, "--force")
        return np.stack([t for name, t in read_tensors(tmp_path).items() if "gate.w" in name])

    first = routers(1)
    assert np.array_equal(first[:, ::2], first[:, 1::2])
    assert len(np.unique(first[:, :, 0])) == 2 * 32
    assert (first.mean(), first.std()) == pytest.approx((0, 0.1), abs=0.01)
    assert np.array_equal(routers(1), first)
    assert not np.isclose(routers(2), first).any()


@pytest.mark.parametrize("granularity", [1, 2])
def test_a_router_without_a_task_gradient_is_warned_of(new_run, tiny_model, tmp_path, granularity):
    result = upcycle(tiny_model("llama"), tmp_path, 4, granularity, "--granularity", granularity)
    assert "gives the router no gradient" in result.stderr
    run = new_run(tmp_path, {"moe.balance-loss": 0})
    run.train()
    router = run.gradients()["model.layers.0.block_sparse_moe.gate.weight"]
    assert abs(router.reshape(-1, granularity, 32).sum(1)).max() < 1e-7


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", (2, 3), "must not exceed --experts"),
        ("llama", (0, 1), "--experts"),
        ("llama", (10**12, 2), "at most 1024"),
        ("llama", (6, 4, "--granularity=4"), "multiples of --granularity"),
        ("llama", (8, 2, "--granularity=4"), "multiples of --granularity"),
        ("llama", (6, 6, "--granularity=3"), "must divide the MLP's width, which is 56"),
        ("mixtral", (4, 2), "already has experts"),
    ],
)
def test_a_bad_request_writes_nothing(tiny_model, tmp_path, family, options, message):
    assert message in upcycle(tiny_model(family), tmp_path / "moe", *options, expect=2).stderr
    assert not list(tmp_path.iterdir())


def test_only_force_replaces_a_model(tiny_model, tmp_path):
    dense = tiny_model("llama")
    folder = shutil.copytree(dense, tmp_path / "copy")
    assert "is being read" in upcycle(folder, folder, 2, 2, "--force", expect=2).stderr
    assert "already holds a model" in upcycle(dense, folder, 2, 2, expect=2).stderr
    upcycle(dense, folder, 2, 2, "--force")
    assert not (folder / "model.safetensors").exists()
    before = read_tensors(folder)
    assert "already holds a model" in upcycle(dense, folder, 4, 2, expect=2).stderr
    assert_identical(read_tensors(folder), before)


@pytest.fixture
def first_layers_of_smollm(tmp_path):
    import torch
    import transformers

    whole = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    transformers.AutoModelForCausalLM.from_pretrained(
        whole, num_hidden_layers=3, dtype=torch.float32
    ).save_pretrained(tmp_path / "dense")
    shutil.copy(whole / "tokenizer.json", tmp_path / "dense")
    return tmp_path / "dense"


@pytest.mark.hub
def test_a_real_model_keeps_its_loss_then_improves(new_run, first_layers_of_smollm, tmp_path):
    from tokenizers import Tokenizer

    from harness import reference

    dense = first_layers_of_smollm
    ids = Tokenizer.from_file(str(dense / "tokenizer.json")).encode(topics["execmodel"]).ids
    unseen = write_megatron(tmp_path / "unseen", [ids[-65:]])
    batch = next(reference.batches_in_order(unseen, 1, 64))
    expected = reference.loss_of(reference.load(dense), batch).item()
    upcycle(dense, tmp_path / "moe", 4, 2)
    run = new_run(
        tmp_path / "moe",
        {
            "data.train": write_megatron(tmp_path / "prose", [ids[:-65]]),
            "data.valid": unseen,
            "data.sequence-length": 64,
            "train.global-batch": 1,
            "train.steps": 3,
            "train.eval-every": 3,
            "optimizer.name": "sgd",
            "optimizer.lr": 0.1,
            "optimizer.weight-decay": 0,
        },
    )
    assert run.evaluate()["loss"] == pytest.approx(expected, abs=1e-4)
    run.train()
    assert run.metrics()[-1]["valid_loss"] < expected - 0.1

    def distinct_experts(weights):
        names = (f"model.layers.1.block_sparse_moe.experts.{j}.w2.weight" for j in range(4))
        return len({weights[name].tobytes() for name in names})

    assert distinct_experts(read_tensors(tmp_path / "moe")) == 1
    assert distinct_experts(run.tensors()) == 4


def test_an_upcycled_folder_and_a_run_are_kept_apart(new_run, tiny_model, tmp_path):
    dense, moe = tiny_model("llama"), tmp_path / "moe"
    upcycle(dense, moe, 4, 2)
    run = new_run(moe)
    assert "itself a checkpoint" in run.train({"run.dir": moe}, expect=2).stderr
    assert "model.path" in run.train({"run.from": moe}, expect=2).stderr
    run.train()
    assert "run's checkpoint" in upcycle(dense, run.checkpoint(), 4, 2, "--force", expect=2).stderr
    run.train()
