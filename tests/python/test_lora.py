"""LoRA and frozen weights, against PEFT and transformers."""

import json
import shutil

import numpy as np
import pytest

from harness import (
    SMOOTH_EPS,
    assert_identical,
    assert_same_training,
    assert_tensors_close,
    is_cuda_build,
    relative_errors,
    weft,
)
from harness.models import DROPOUT, write_model

LORA = {"lora.rank": 3, "optimizer.clip-norm": 0}
NO_BALANCE = {"moe.balance-loss": 0}
UNEVEN = {"num_attention_heads": 8, "intermediate_size": 53, "num_hidden_layers": 4}
MODELS = {
    "gpt2": {"n_inner": 53, "n_layer": 4},
    "llama": UNEVEN,
    "qwen2": UNEVEN,
    "deepseek": {**UNEVEN, "moe_layer_freq": 2, "moe_intermediate_size": 11},
}


@pytest.fixture(scope="module")
def adapted(tiny_model, tmp_path_factory):
    """adapted(family, **options): a PEFT folder and its base."""
    from harness import adapters

    made = {}

    def make(family, **options):
        key = repr((family, options))
        if key not in made:
            base = tiny_model(family, **MODELS[family])
            made[key] = (
                adapters.write_adapter(tmp_path_factory.mktemp("peft"), base, **options),
                base,
            )
        return made[key]

    return make


def first_batch(run):
    from harness import reference

    return next(reference.batches_in_order(run.settings["data.train"], 4, 16))


def assert_step_equals_peft(run, adapter, base):
    from harness import adapters, reference

    model = adapters.load(adapter, base)
    loss = reference.loss_of(model, first_batch(run))
    loss.backward()
    assert run.column("loss")[0] == pytest.approx(loss.item(), abs=1e-5)
    assert_tensors_close(run.gradients(), adapters.gradients(model))


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("family", "layout", "ranks"),
    [
        ("llama", {}, 1),
        ("llama", {"parallel.tensor": 4, "memory.recompute": "full"}, 4),
        ("qwen2", {"parallel.context": 2, "memory.zero": 3, "memory.placement": "host"}, 2),
        (
            "gpt2",
            {"parallel.tensor": 2, "parallel.pipeline": 2, "memory.recompute": "selective"},
            4,
        ),
        ("deepseek", {"memory.recompute": "full"}, 1),
        ("deepseek", {"parallel.expert": 2, "parallel.expert-tensor": 2, "memory.zero": 2}, 4),
    ],
)
def test_loss_and_gradients_equal_peft(new_run, adapted, family, layout, ranks):
    adapter, base = adapted(family)
    run = new_run(adapter, LORA | (NO_BALANCE if family == "deepseek" else {}))
    run.train(layout, ranks=ranks)
    assert_step_equals_peft(run, adapter, base)


def test_some_matrices_of_a_fused_one_and_whole_modules_train_as_in_peft(new_run, adapted):
    targets, whole = ["v_proj", "q_proj", "up_proj"], ["lm_head", "post_attention_layernorm"]
    adapter, base = adapted("qwen2", target_modules=targets, modules_to_save=whole, use_rslora=True)
    run = new_run(adapter, {**LORA, "lora.also-train": whole, "train.micro-batch": 2})
    run.train({"parallel.tensor": 2}, ranks=2)
    assert_step_equals_peft(run, adapter, base)


@pytest.mark.parametrize(
    ("family", "globs", "layout", "ranks"),
    [
        ("qwen2", ["*.k_proj.*", "*.up_proj.weight", "model.layers.3.*.o_proj.*"], {}, 1),
        (
            "llama",
            ["model.embed_tokens.*", "model.layers.[0-2].*", "*.q_proj.*"],
            {"parallel.pipeline": 2, "memory.zero": 3},
            4,
        ),
        ("deepseek", ["*.experts.*.gate_proj.*", "*.mlp.gate.*"], {"parallel.expert": 2}, 2),
    ],
)
def test_freezing_leaves_the_other_gradients_and_keeps_the_weights(
    new_run, tiny_model, tmp_path, family, globs, layout, ranks
):
    from fnmatch import fnmatch

    from safetensors.numpy import load_file

    from harness import experts, reference

    base = tiny_model(family, **MODELS[family])
    settings = {"model.freeze": globs, "optimizer.clip-norm": 0}
    run = new_run(base, settings | (NO_BALANCE if family == "deepseek" else {}))
    run.train(layout, ranks=ranks)
    model = experts.load(base)
    reference.loss_of(model, first_batch(run)).backward()
    frozen = {name for name in model.state_dict() if any(fnmatch(name, glob) for glob in globs)}
    expected = {name: p.grad.numpy() for name, p in model.named_parameters() if name not in frozen}
    assert_tensors_close(run.gradients(), expected)
    assert run.tensors().keys() == expected.keys()

    weft("export", run.dir, tmp_path / "out")
    before, after = (load_file(path / "model.safetensors") for path in (base, tmp_path / "out"))
    assert {name for name in before if np.array_equal(before[name], after[name])} == frozen


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("gpt2", {}, {"lora.also-train": "wte"}),
        ("llama", {}, {"lora.targets": ["q_proj", "down_proj"], "model.freeze": "*.layers.0.*"}),
        ("mixtral", {}, {}),
        ("qwen3_moe", {"tie_word_embeddings": True}, {}),
    ],
)
def test_peft_and_transformers_load_the_exports(
    new_run, tiny_model, tmp_path, family, changes, settings
):
    import torch

    from harness import adapters, reference

    base = tiny_model(family, **changes)
    run = new_run(base, {**LORA, **settings, "train.steps": 3, "optimizer.lr": 0.02})
    run.train()
    weft("export", run.dir, tmp_path / "adapter", "--adapter")
    weft("export", run.dir, tmp_path / "merged")
    inputs, _ = first_batch(run)
    models = adapters.load(tmp_path / "adapter", base), reference.load(tmp_path / "merged")
    with torch.no_grad():
        with_adapter, merged, untuned = (m(inputs).logits for m in (*models, reference.load(base)))
    assert (with_adapter - untuned).abs().max() > 0.1
    torch.testing.assert_close(with_adapter, merged, atol=2e-5, rtol=0)

    valid = {"data.valid": run.settings["data.train"], "data.sequence-length": 128}
    whole = next(reference.batches_in_order(run.settings["data.train"], 32, 128))
    with torch.no_grad():
        expected = reference.loss_of(models[0], whole).item()
    for model in (run.dir, tmp_path / "adapter"):
        assert run.evaluate(valid, "--model", model)["loss"] == pytest.approx(expected, abs=1e-5)


def test_a_peft_folder_merges_as_peft_does(adapted, tmp_path):
    from safetensors.numpy import load_file

    from harness import adapters

    adapter, base = adapted("llama", target_modules=["k_proj", "lm_head"])
    beside = shutil.copytree(base, tmp_path / "beside")
    shutil.copytree(adapter, beside, dirs_exist_ok=True)
    config = json.loads((beside / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = "someone/some-model"
    (beside / "adapter_config.json").write_text(json.dumps(config))
    weft("export", beside, tmp_path / "merged")
    expected = adapters.load(adapter, base).merge_and_unload().state_dict()
    assert_tensors_close(
        load_file(tmp_path / "merged/model.safetensors"),
        {name: tensor.numpy() for name, tensor in expected.items()},
        1e-6,
    )

    (beside / "model.safetensors").unlink()
    assert "someone/some-model" in weft("inspect", beside, expect=2).stderr
    for option, value in {"use_dora": True, "rank_pattern": {"k_proj": 2}, "bias": "all"}.items():
        (beside / "adapter_config.json").write_text(json.dumps(config | {option: value}))
        assert option in weft("inspect", beside, expect=2).stderr


def test_checkpoints_share_the_frozen_weights_and_outlive_the_base(new_run, tmp_path):
    from safetensors.torch import load_file, save_file

    base = write_model(tmp_path / "base", "llama")
    weights = {name: w.bfloat16() for name, w in load_file(base / "model.safetensors").items()}
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    settings = {**LORA, "lora.dropout": 0.1, "train.steps": 5, "checkpoint.every": 1}
    settings |= {"checkpoint.keep": 2, "optimizer.lr": 0.01}
    whole, broken = new_run(base, settings), new_run(base, settings)
    whole.train()
    broken.train({"run.stop-at": 2})
    assert all(".lora_" in name for name in broken.tensors())
    (frozen,) = broken.checkpoint().glob("frozen-*")
    stored = load_file(frozen)
    assert all(
        stored[name].dtype == w.dtype and stored[name].equal(w) for name, w in weights.items()
    )
    inode = frozen.stat().st_ino

    copy = shutil.copytree(broken.checkpoint(), tmp_path / "copy")
    shutil.rmtree(base)
    broken.train()
    assert_identical(broken.tensors(), whole.tensors())
    assert sorted((broken.dir / "checkpoints").iterdir()) == broken.checkpoints()
    assert [(folder / frozen.name).stat().st_ino for folder in broken.checkpoints()] == [inode] * 2
    branch = new_run(base, {**settings, "run.from": copy})
    branch.train()
    assert_identical(branch.tensors(), whole.tensors())

    assert set(weft("inspect", copy, "--check", "--json").last_json()["frozen"]) == set(weights)
    damaged = bytearray((copy / frozen.name).read_bytes())
    damaged[-1] ^= 1
    (copy / frozen.name).unlink()
    (copy / frozen.name).write_bytes(damaged)
    assert "checksum" in weft("export", copy, tmp_path / "out", expect=2).stderr


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        (
            "gpt2",
            DROPOUT,
            {"parallel.context": 2, "parallel.tensor": 2, "memory.recompute": "full"},
        ),
        ("llama", {"intermediate_size": 53}, {"parallel.tensor": 4, "train.micro-batch": 2}),
        ("deepseek", {}, {"parallel.expert": 2, "parallel.expert-tensor": 2}),
    ],
)
def test_dropout_and_random_frozen_weights_do_not_depend_on_the_layout(
    new_run, one_rank, tiny_config, family, changes, layout
):
    model = tiny_config(family, **changes)
    settings = {**LORA, "train.steps": 3, "optimizer.lr": 0.05, "optimizer.eps": SMOOTH_EPS}
    run = new_run(model, {**settings, "lora.dropout": 0.3})
    run.train({**layout, "run.stop-at": 2}, ranks=4)
    run.train()
    assert_same_training(run, one_rank(model, {**settings, "lora.dropout": 0.3}))
    assert abs(run.column("loss")[2] - one_rank(model, settings).column("loss")[2]) > 1e-4


def test_the_gradient_with_dropout_is_that_of_the_loss(new_run, adapted, tmp_path):
    from safetensors.numpy import load_file, save_file

    adapter, _ = adapted("deepseek")
    settings = {**LORA, **NO_BALANCE, "lora.dropout": 0.5}
    run = new_run(adapter, settings)
    run.train()
    gradients, step, losses = run.gradients(), 5e-4, []
    norm = run.column("grad_norm")[0]
    for sign in (1, -1):
        moved = shutil.copytree(adapter, tmp_path / f"moved{sign}")
        factors = load_file(moved / "adapter_model.safetensors")
        for name, factor in factors.items():
            factor += sign * step / norm * gradients[name.removeprefix("base_model.model.")]
        save_file(factors, moved / "adapter_model.safetensors")
        other = new_run(moved, settings)
        other.train()
        losses += other.column("loss")
    assert (losses[0] - losses[1]) / (2 * step) == pytest.approx(norm, rel=2e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"lora.dropout": 0.2, "memory.recompute": "selective"}),
        ("deepseek", {"memory.recompute": "full", "lora.dropout": 0.2, **NO_BALANCE}),
    ],
)
def test_low_precisions_give_nearly_the_gradients_of_fp32(
    new_run, tiny_model, tmp_path, family, settings
):
    from harness import adapters

    shape = {"intermediate_size": 64, "initializer_range": 0.05}
    experts = {"moe_intermediate_size": 32, "num_experts_per_tok": 4} if family != "llama" else {}
    adapter = adapters.write_adapter(tmp_path, tiny_model(family, **shape, **experts))
    gradients = {}
    for precision in ("fp32", "bf16", "fp8"):
        run = new_run(adapter, {**LORA, **settings, "train.precision": precision})
        run.train()
        gradients[precision] = run.gradients()
    assert_tensors_close(gradients["bf16"], gradients["fp32"], 0.05)
    errors = relative_errors(gradients["fp8"], gradients["fp32"])
    assert np.median(list(errors.values())) < 0.25
    assert max(errors.values()) < 0.6


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model.freeze": "model.layer.0.*"}, "matches no tensor"),
        ({"model.freeze": "*"}, "nothing would train"),
        ({"model.freeze": "*.experts.1.*"}, "experts"),
        ({"lora.rank": 2, "lora.targets": "query"}, "q_proj"),
        ({"lora.targets": "q_proj"}, "lora.rank"),
    ],
)
def test_a_choice_that_cannot_work_is_refused(new_run, tiny_config, settings, named):
    assert named in new_run(tiny_config("mixtral"), settings).train(expect=2).stderr


def test_a_stored_adapter_is_not_trained_under_other_keys(new_run, adapted):
    adapter, _ = adapted("llama")
    assert "lora.rank is 3" in new_run(adapter, {"lora.rank": 4}).train(expect=2).stderr
    run = new_run(adapter, {**LORA, "lora.targets": "q_proj"})
    assert "down_proj" in run.train(expect=2).stderr


def test_dropout_does_not_depend_on_the_packing(new_run, one_rank, adapted, tmp_path):
    rows = tmp_path / "rows.jsonl"
    lines = (
        json.dumps({"prompt": "p" * (n % 3 + 1), "completion": "abc" * n}) for n in range(1, 9)
    )
    rows.write_text("\n".join(lines))
    settings = {**LORA, "lora.dropout": 0.3, "data.train": rows, "data.tokenizer": "bytes"}
    settings |= {"data.sequence-length": 32, "train.global-batch": 8, "optimizer.eps": SMOOTH_EPS}
    adapter, _ = adapted("llama")
    run = new_run(adapter, settings)
    run.train({"parallel.tensor": 2, "train.micro-batch": 3}, ranks=2)
    assert_same_training(run, one_rank(adapter, {**settings, "train.micro-batch": 1}))


def test_a_classifier_trains_beside_the_adapters_and_peft_loads_both(new_run, tiny_model, tmp_path):
    import peft
    import torch
    import transformers

    rows = tmp_path / "rows.jsonl"
    rows.write_text(
        "".join(json.dumps({"text": "ab" * n, "label": n % 3}) + "\n" for n in range(1, 5))
    )
    base = tiny_model("llama", pad_token_id=258)
    settings = {**LORA, "model.task": "classify", "model.set": "num_labels=3", "train.steps": 2}
    settings |= {"data.train": rows, "data.valid": rows, "data.tokenizer": "bytes"}
    run = new_run(base, {**settings, "optimizer.lr": 0.02})
    run.train()
    weft("export", run.dir, tmp_path / "adapter", "--adapter")
    weft("export", tmp_path / "adapter", tmp_path / "merged")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    adapted_model = peft.PeftModel.from_pretrained(load(base, num_labels=3), tmp_path / "adapter")
    inputs = torch.arange(12).view(2, 6)
    torch.testing.assert_close(
        adapted_model(inputs).logits, load(tmp_path / "merged")(inputs).logits
    )
    losses = [
        run.evaluate({}, "--model", model)["loss"] for model in (run.dir, tmp_path / "merged")
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({**LORA, "memory.zero": 3}, 2),
        ({**LORA, "lora.dropout": 0.1, "train.precision": "fp8"}, 1),
        ({"model.freeze": ["*embed*", "*.layers.0.*"], "parallel.pipeline": 2}, 2),
    ],
)
def test_the_plan_has_the_memory_and_the_checkpoint(new_run, tiny_config, settings, ranks):
    run = new_run(tiny_config("llama", intermediate_size=64), settings)
    run.train(ranks=ranks)
    gpu = "h100" if is_cuda_build() else "none"
    plan = run.command("plan", {}, f"--ranks={ranks}", f"--gpu={gpu}", "--json", ranks=None)
    planned = plan.last_json()
    assert planned["device_bytes"] == pytest.approx(run.column("device_bytes")[-1], rel=0.03)
    assert planned["checkpoint_bytes"] == 12 * sum(tensor.size for tensor in run.tensors().values())
