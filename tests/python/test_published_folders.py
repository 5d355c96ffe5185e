"""Folders as they are published: multimodal, quantised, or with old tokenizer files."""

import itertools
import json
import shutil

import pytest
from safetensors import safe_open

import tokenizer_kinds as kinds
from harness import weft
from harness.models import config_in, edit_config, edited_weights, load_strictly, write_model
from harness.recent_models import RECENT
from test_tokenizer import hard_texts, tokenize, write_rows

TOWER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 72,
    "num_position_embeddings": 4,
}
WRAPPERS = {
    "gemma3": ("gemma3_text", {"vision_config": TOWER, "mm_tokens_per_image": 4}),
    "mistral3": ("ministral3", {"vision_config": TOWER | {"model_type": "pixtral"}}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": QWEN_TOWER}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": QWEN_TOWER}),
}


def write_multimodal(folder, wrapper):
    import torch
    import transformers

    family, options = WRAPPERS[wrapper]
    text = {**RECENT[family], "model_type": family, "vocab_size": 259, "architectures": None}
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.set_experts_implementation("eager")
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_multimodal_model_trains_its_text_model_and_keeps_the_rest(
    new_run, tokens, tmp_path, wrapper
):
    import torch

    from harness import reference

    model = write_multimodal(tmp_path / "published", wrapper)
    (tmp_path / "published/preprocessor_config.json").write_text("{}")
    batches = reference.batches_in_order(tokens, 4, 16)

    run = new_run(tmp_path / "published", {"optimizer.lr": 0.01})
    run.train()
    assert run.column("loss") == [
        pytest.approx(reference.loss_of(model, next(batches)).item(), abs=1e-5)
    ]
    weft("export", run.dir, tmp_path / "first")
    run.train({"train.steps": 2, "run.allow-change": "train.steps"}, ranks=2)
    after_one = reference.loss_of(load_strictly(tmp_path / "first"), next(batches)).item()
    assert run.column("loss")[1] == pytest.approx(after_one, abs=1e-5)

    shutil.rmtree(tmp_path / "published")
    weft("export", run.dir, tmp_path / "tuned")
    tuned = load_strictly(tmp_path / "tuned")
    assert type(tuned) is type(model)
    assert (tmp_path / "tuned/preprocessor_config.json").exists()
    for name, before in model.named_parameters():
        is_text = "language_model" in name or "lm_head" in name
        assert torch.equal(tuned.get_parameter(name), before) != is_text, name


def test_a_text_model_cut_out_of_a_multimodal_one_loads(new_run, tokens, tmp_path):
    from safetensors.numpy import load_file

    from harness import reference

    write_multimodal(tmp_path / "published", "qwen3_5_moe")
    model = reference.load(tmp_path / "published")
    model.save_pretrained(tmp_path / "text")
    assert config_in(tmp_path / "text")["model_type"] == "qwen3_5_moe_text"
    assert "model.language_model.norm.weight" in load_file(tmp_path / "text/model.safetensors")
    edit_config(tmp_path / "text", architectures=["Qwen3_5MoeForConditionalGeneration"])

    run = new_run(tmp_path / "text")
    run.train()
    loss = reference.loss_of(model, next(reference.batches_in_order(tokens, 4, 16)))
    assert run.column("loss") == [pytest.approx(loss.item(), abs=1e-5)]
    weft("export", run.dir, tmp_path / "tuned")
    assert type(load_strictly(tmp_path / "tuned")) is type(model)


@pytest.mark.parametrize(
    ("kind", "field", "modules"),
    [
        ("qwen3_next", None, ["mtp"]),
        ("qwen3_5", "mtp_num_hidden_layers", ["mtp"]),
        ("deepseek_v3", "num_nextn_predict_layers", ["model.layers.3"]),
        ("glm4_moe", "num_nextn_predict_layers", ["model.layers.3", "model.layers.4"]),
    ],
)
def test_prediction_layers_are_left_out_and_named(new_run, tokens, tmp_path, kind, field, modules):
    from harness import reference

    folder = tmp_path / "published"
    if kind in WRAPPERS:
        model = write_multimodal(folder, kind)
        edit_config(folder, text_config=config_in(folder)["text_config"] | {field: 1})
    else:
        model = reference.load(write_model(folder, kind))
        edit_config(folder, **{field: len(modules)} if field else {})
    with edited_weights(folder) as weights:
        block = {
            name.split("layers.1.")[1]: weights[name] for name in weights if "layers.1." in name
        }
        for module in modules:
            inner = "mtp.layers.0" if module == "mtp" else module
            weights |= {f"{inner}.{name}": tensor for name, tensor in block.items()}
            weights[f"{module}.norm.weight"] = block["input_layernorm.weight"]

    run = new_run(folder)
    assert f"leaves out {', '.join(modules)}, which" in run.train().stdout
    loss = reference.loss_of(model, next(reference.batches_in_order(tokens, 4, 16)))
    assert run.column("loss") == [pytest.approx(loss.item(), abs=1e-5)]
    assert ", ".join(modules) in weft("export", folder, tmp_path / "copy").stderr
    weft("export", run.dir, tmp_path / "tuned")
    for export in (tmp_path / "copy", tmp_path / "tuned"):
        # transformers would pass over these tensors, so the file itself must show them gone.
        with safe_open(export / "model.safetensors", "np") as file:
            assert set(file.keys()) == {n for n in weights if not n.startswith(tuple(modules))}
        text = load_strictly(export).config.get_text_config()
        assert not field or getattr(text, field) == 0

    with edited_weights(folder) as weights:
        weights["model.layers.5.input_layernorm.weight"] = block["input_layernorm.weight"]
    assert "Unexpected: model.layers.5." in new_run(folder).train(expect=2).stderr


def test_block_scaled_fp8_is_widened_and_prediction_layers_are_named(new_run, tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    from exported import assert_equal

    folder = write_model(tmp_path / "fp8", "deepseek_v3")
    weights = load_file(folder / "model.safetensors")
    stored = dict(weights)
    for name in [name for name in weights if "_proj" in name and name.endswith(".weight")]:
        rows, cols = weights[name].shape
        scales = torch.rand(-(-rows // 8), -(-cols // 16)) / 100 + 0.005
        factors = scales.repeat_interleave(8, 0).repeat_interleave(16, 1)[:rows, :cols]
        if "o_proj" in name:
            scales = factors = torch.tensor(0.01)
            stored[name.replace("weight", "activation_scale")] = torch.tensor(1.0)
        stored[name] = (weights[name] / factors).to(torch.float8_e4m3fn)
        stored[name + "_scale_inv"] = scales
        weights[name] = stored[name].float() * factors
    stored["model.layers.3.eh_proj.weight"] = torch.ones(3, 3)
    save_file(stored, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 16]})

    warning = weft("export", folder, tmp_path / "wide")
    assert "model.layers.3" in warning.stdout + warning.stderr
    assert_equal(load_file(tmp_path / "wide/model.safetensors"), weights)
    load_strictly(tmp_path / "wide")
    quantised, wide = new_run(folder), new_run(tmp_path / "wide")
    assert "model.layers.3" in quantised.train({"parallel.tensor": 2}, ranks=2).stdout
    quantised.train({"train.steps": 2, "run.allow-change": "train.steps"})
    wide.train({"train.steps": 2})
    assert quantised.column("loss") == pytest.approx(wide.column("loss"), abs=1e-5)

    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    assert "does not fit" in weft("export", folder, tmp_path / "no", expect=2).stderr
    edit_config(folder, quantization_config={"quant_method": "awq"})
    assert "quantization_config" in weft("export", folder, tmp_path / "no", expect=2).stderr


def test_mxfp4_is_widened_as_transformers_does(tmp_path):
    import torch
    from safetensors.torch import load_file, save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    from exported import assert_equal, through_weft

    folder = write_model(tmp_path / "fp4", "gpt_oss", hidden_size=64, intermediate_size=96)
    weights = load_file(folder / "model.safetensors")
    stored = dict(weights)
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        stored[name + "_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        stored[name + "_scales"] = torch.randint(118, 130, shape, dtype=torch.uint8)
        weights[name] = convert_moe_packed_tensors(
            stored[name + "_blocks"], stored[name + "_scales"], dtype=torch.float32
        )
    save_file(stored, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    assert_equal(through_weft(folder, tmp_path / "wide"), weights)


@pytest.mark.parametrize(
    ("kind", "file", "settings"),
    [
        ("gpt2", "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"}),
        ("gpt2", "tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer"}),
        ("qwen3.5", "tokenizer_config.json", {"tokenizer_class": "Qwen3_5Tokenizer"}),
        ("bert", "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"}),
        ("gpt2", "config.json", {"model_type": "qwen3"}),
        ("qwen3.5", "config.json", {"model_type": "qwen3_5_text"}),
    ],
)
def test_vocabulary_files_give_the_ids_of_transformers(tmp_path, kind, file, settings):
    import transformers

    folder = tmp_path / "old"
    folder.mkdir()
    kinds.make(kind).model.save(str(folder))
    (folder / file).write_text(json.dumps(settings))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    if kind == "qwen3.5":  # This class does not look for the files by itself.
        theirs = type(theirs)(vocab=str(folder / "vocab.json"), merges=str(folder / "merges.txt"))
    texts = [text for text in hard_texts()[:100] if "<|endoftext|>" not in text]
    ours = tokenize(folder, write_rows(tmp_path / "rows.jsonl", texts), folder=tmp_path)
    assert ours == theirs(texts)["input_ids"]


def test_an_adapter_of_a_multimodal_model_loads_in_peft(new_run, tokens, tmp_path):
    import peft

    from harness import reference

    base = write_multimodal(tmp_path / "published", "gemma3")
    run = new_run(tmp_path / "published", {"lora.rank": 2, "optimizer.lr": 0.02, "train.steps": 2})
    run.train({"run.stop-at": 1})
    weft("export", run.dir, tmp_path / "adapter", "--adapter")
    weft("export", run.dir, tmp_path / "merged")
    weft("export", tmp_path / "adapter", tmp_path / "reopened")
    run.train()
    batch = list(itertools.islice(reference.batches_in_order(tokens, 4, 16), 2))[1]
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    merged = [load_strictly(tmp_path / name) for name in ("merged", "reopened")]
    assert {type(model) for model in merged} == {type(base)}
    for model in (adapted, *merged):
        assert reference.loss_of(model, batch).item() == pytest.approx(
            run.column("loss")[1], abs=1e-5
        )
