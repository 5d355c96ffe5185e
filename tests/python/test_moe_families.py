"""The families with experts, in fp32, against transformers and harness/deepseek.py."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness import assert_identical, assert_tensors_close, weft
from harness.models import MOE_FAMILIES, config_in, edited_weights, write_config, write_model

FEATURES = {
    "mixtral-window-top-3": ("mixtral", {"sliding_window": 5, "num_experts_per_tok": 3}),
    "mixtral-top-1": ("mixtral", {"num_experts_per_tok": 1, "router_aux_loss_coef": 0.5}),
    "qwen3-renormalised-window": (
        "qwen3_moe",
        {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 5},
    ),
    "qwen3-dense-layers": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "head_dim": 12},
    ),
    "deepseek-dense-layers": (
        "deepseek",
        {"num_hidden_layers": 4, "first_k_dense_replace": 1, "moe_layer_freq": 2},
    ),
    "deepseek-renormalised-unshared": (
        "deepseek",
        {"norm_topk_prob": True, "n_shared_experts": None, "aux_loss_alpha": 0.05},
    ),
    "deepseek-top-1": ("deepseek", {"norm_topk_prob": True, "num_experts_per_tok": 1}),
}


def assert_as_reference(run, balance, z=0):
    from harness import experts, reference

    batch = next(reference.batches_in_order(run.settings["data.train"], 4, 16))
    expected = experts.first_step(run.settings["model.path"], batch, balance, z)
    run.train({"train.micro-batch": 2, "optimizer.clip-norm": 0})
    (metrics,) = run.metrics()
    assert metrics["loss"] == pytest.approx(expected.loss, abs=1e-5)
    assert_tensors_close(run.gradients(), expected.gradients)
    if balance:
        assert metrics["balance_loss"] == pytest.approx(expected.balance_loss, rel=1e-5)


@pytest.mark.parametrize(("balance", "z"), [(0, 0), (0.1, 0.01)])
@pytest.mark.parametrize(
    "family", ["mixtral", "qwen3_moe", pytest.param("deepseek", marks=pytest.mark.nccl)]
)
def test_family(new_run, tiny_model, family, balance, z):
    run = new_run(tiny_model(family), {"moe.balance-loss": balance, "moe.z-loss": z})
    assert_as_reference(run, balance, z)


@pytest.mark.parametrize(("family", "changes"), FEATURES.values(), ids=FEATURES)
def test_feature(new_run, tmp_path, family, changes):
    write_model(tmp_path, family, **changes)
    write_config(tmp_path, family, **changes)  # Without the defaults that saving spelt out.
    assert_as_reference(new_run(tmp_path), changes.get("aux_loss_alpha", 0.001))


@pytest.mark.parametrize(
    ("family", "changes"), [("mixtral", {}), ("qwen3_moe", {"mlp_only_layers": [0]})]
)
def test_the_configs_coefficient_weighs_as_in_transformers(new_run, tmp_path, family, changes):
    """With routers of zeros all probabilities are equal, and so are the two formulas."""
    from harness import reference

    write_model(tmp_path, family, num_hidden_layers=3, router_aux_loss_coef=0.3, **changes)
    with edited_weights(tmp_path) as weights:
        for name in [name for name in weights if name.endswith(".gate.weight")]:
            weights[name] = 0 * weights[name]
    run = new_run(tmp_path, {"model.set": "output_router_logits=true"})
    run.train()
    tokens, _ = next(reference.batches_in_order(run.settings["data.train"], 4, 16))
    theirs = reference.load(tmp_path)(tokens, output_router_logits=True).aux_loss.item()
    assert run.column("balance_loss") == [pytest.approx(0.3 * theirs, rel=1e-5)]

    off = new_run(tmp_path, {"model.set": "router_aux_loss_coef=0"})
    off.train()
    assert off.metrics()[0].get("balance_loss", 0) == 0


def save_fused(source, folder, headless=False):
    from harness import reference

    model = reference.load(source)
    (model.base_model if headless else model).save_pretrained(folder, save_original_format=False)
    return folder


@pytest.mark.parametrize(("family", "headless"), [("mixtral", False), ("qwen3_moe", True)])
def test_fused_experts_load(tiny_model, tmp_path, family, headless):
    fused = save_fused(tiny_model(family), tmp_path / "fused", headless)
    assert any(name.endswith("gate_up_proj") for name in load_file(fused / "model.safetensors"))
    weft("export", fused, tmp_path / "out")
    expected = load_file(tiny_model(family) / "model.safetensors")
    if headless:
        del expected["lm_head.weight"]
        expected = {name.removeprefix("model."): tensor for name, tensor in expected.items()}
    assert_identical(load_file(tmp_path / "out/model.safetensors"), expected)


def test_a_misshapen_fused_tensor_is_named(tiny_model, tmp_path):
    name = "model.layers.1.mlp.experts.down_proj"
    with edited_weights(save_fused(tiny_model("mixtral"), tmp_path)) as weights:
        weights[name] = np.ascontiguousarray(weights[name].swapaxes(1, 2))
    result = weft("inspect", tmp_path, "--check", expect=2)
    assert f"{name} is [4, 56, 32], and should be [4, 32, 56]" in result.stderr


def test_a_missing_and_an_extra_expert_are_named(tiny_model, tmp_path):
    missing, extra = (f"model.layers.0.mlp.experts.{index}.up_proj.weight" for index in (3, 4))
    with edited_weights(shutil.copytree(tiny_model("deepseek"), tmp_path / "model")) as weights:
        weights[extra] = weights.pop(missing)
    result = weft("inspect", tmp_path / "model", "--check", expect=2)
    assert f"Missing: {missing}. Unexpected: {extra}." in result.stderr


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_a_model_trained_with_expert_parallelism_exports(
    new_run, tiny_config, tokens, tmp_path, family
):
    from harness import experts, reference

    run = new_run(tiny_config(family), {"train.steps": 2, "data.valid": tokens})
    run.train({"parallel.expert": 2, "train.eval-samples": 4, "train.eval-every": 2}, ranks=2)
    result = weft("export", run.dir, tmp_path)
    assert ("transformers cannot load" in result.stderr) == (family == "deepseek")

    model = experts.load(tmp_path)
    assert_identical(experts.as_on_disk(model, model.state_dict()), run.tensors())
    expected = reference.loss_of(model, next(reference.batches_in_order(tokens, 256, 16))).item()
    score = run.evaluate({"train.micro-batch": 4}, "--model", tmp_path)
    assert score["loss"] == pytest.approx(expected, abs=1e-5)


def test_a_headless_deepseek_goes_in_and_comes_out(new_run, tiny_model, tmp_path):
    from harness import deepseek

    source = tiny_model("deepseek", architectures=("DeepseekModel",))
    weft("export", source, tmp_path)
    assert config_in(tmp_path)["architectures"] == ["DeepseekModel"]
    weights = load_file(source / "model.safetensors")
    loaded = deepseek.load(tmp_path).state_dict()
    assert_identical({name: tensor.numpy() for name, tensor in loaded.items()}, weights)

    run = new_run(source, {"optimizer.lr": 0})
    assert "lm_head.weight" in run.train().output
    trained = run.tensors()
    assert_identical({name: trained["model." + name] for name in weights}, weights)
