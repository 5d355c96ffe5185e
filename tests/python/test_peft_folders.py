"""PEFT loads the folders that weft writes, and weft loads those that PEFT writes."""

import json
import shutil

import pytest

from harness import assert_identical, assert_tensors_close, weft

LORA = {"lora.rank": 3, "optimizer.clip-norm": 0}
FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("gpt2", {}, {"lora.also-train": "wte"}),
        ("llama", {}, {"lora.targets": ["q_proj", "down_proj"], "model.freeze": "*.layers.0.*"}),
        ("gpt_neox", {}, {"lora.also-train": "embed_out"}),
        ("mixtral", {}, {"lora.also-train": "gate", "lora.dropout": 0.1}),
        ("mixtral", {}, {"model.freeze": "model.layers.0", "lora.targets": ["w1", "o_proj"]}),
        ("qwen3_moe", {"tie_word_embeddings": True}, {}),
        ("gpt_oss", {}, {}),
        ("qwen3_5_moe_text", {}, {"model.freeze": "model.layers.1"}),
    ],
)
def test_peft_and_transformers_load_the_exports(
    new_run, tiny_model, tmp_path, family, changes, settings
):
    import torch
    from safetensors.numpy import load_file

    from harness import adapters, reference

    base = tiny_model(family, **changes)
    run = new_run(base, {**LORA, **settings, "train.steps": 3, "optimizer.lr": 0.02})
    run.train()
    weft("export", run.dir, tmp_path / "adapter", "--adapter")
    weft("export", run.dir, tmp_path / "merged")
    inputs, _ = next(reference.batches_in_order(run.settings["data.train"], 4, 16))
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
    # The folder is read back at its own rank, whatever form the experts' factors have in it.
    weft("export", tmp_path / "adapter", tmp_path / "again", "--adapter")
    first, again = (tmp_path / name / "adapter_model.safetensors" for name in ("adapter", "again"))
    assert_identical(load_file(again), load_file(first))


def test_a_peft_folder_merges_as_peft_does(tiny_model, tmp_path):
    from safetensors.numpy import load_file

    from harness import adapters

    base = tiny_model("llama")
    adapter = adapters.write_adapter(tmp_path / "peft", base, target_modules=["k_proj", "lm_head"])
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


@pytest.mark.parametrize(
    ("family", "options", "rank"),
    [
        # PEFT doubles the rank of the fused gate and up projections, and adapts the router too.
        ("mixtral", {"target_modules": "all-linear", "use_rslora": True}, None),
        ("qwen3_moe", {}, 6),
        ("qwen3_moe", {"target_modules": [], "target_parameters": FUSED[:1]}, 3),
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": FUSED}, 3),
    ],
)
def test_factors_that_peft_stacked_for_experts_score_merge_and_train(
    new_run, tiny_model, tmp_path, family, options, rank
):
    import torch

    from harness import adapters, reference

    base = tiny_model(family)
    adapter = adapters.write_adapter(tmp_path / "peft", base, **options)
    run = new_run(adapter, {"lora.rank": rank})
    run.train()
    weft("export", adapter, tmp_path / "merged")
    batch = next(reference.batches_in_order(run.settings["data.train"], 4, 16))
    model = adapters.load(adapter, base)
    with torch.no_grad():
        loss, logits = reference.loss_of(model, batch).item(), model(batch[0]).logits
        merged = reference.load(tmp_path / "merged")(batch[0]).logits
    assert run.column("loss")[0] == pytest.approx(loss, abs=1e-5)
    torch.testing.assert_close(merged, logits, atol=2e-5, rtol=0)


def test_what_peft_cannot_hold_is_not_exported(new_run, tiny_config, tmp_path):
    run = new_run(tiny_config("qwen2"), {**LORA, "lora.also-train": "*.bias"})
    run.train()
    assert "k_proj" in weft("export", run.dir, tmp_path / "out", "--adapter", expect=2).stderr
    assert not (tmp_path / "out").exists()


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
