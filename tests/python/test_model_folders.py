"""What a published folder may hold besides the plain model, and what an export keeps of it."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import assert_identical, weft
from harness.models import VOCABULARY, config_in, edit_config, edited_weights, load_strictly

UNTRAINED = {"optimizer.lr": 0}
GROWN = VOCABULARY + 200  # The second tensor-parallel shard has old and new rows.


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama"), tmp_path / "model")


@pytest.mark.parametrize(("family", "grown_tensors"), [("llama", 2), ("gpt2", 1), ("bert", 2)])
def test_a_larger_vocabulary_grows_about_the_mean(
    new_run, tiny_model, masked, tmp_path, family, grown_tensors
):
    source = shutil.copytree(tiny_model(family), tmp_path / "model")
    with edited_weights(source) as old:
        tables = [name for name in old if len(old[name]) == VOCABULARY]
        for name in tables:  # A mean that no draw about zero could pass for.
            old[name] = old[name] + np.linspace(1, 2, old[name][0].size, dtype=np.float32)
    assert len(tables) == grown_tensors
    settings = {**(masked if family == "bert" else {}), "model.set": f"vocab_size={GROWN}"}
    run, sharded = (new_run(source, {**settings, **UNTRAINED}) for _ in range(2))
    assert "the vocabulary grows by 200 tokens" in run.train().stdout
    sharded.train({"parallel.tensor": 2, "memory.zero": 3}, ranks=4)
    weights = run.tensors()
    assert_identical(sharded.tensors(), weights)

    weft("export", run.dir, tmp_path / "out")
    assert load_strictly(tmp_path / "out").config.vocab_size == GROWN
    assert_identical(load_file(tmp_path / "out/model.safetensors"), weights)
    assert_identical({name: weights[name][: len(old[name])] for name in old}, old)
    for name in tables:
        new = weights[name][VOCABULARY:]
        assert np.abs(new - old[name].mean(axis=0)).max() < 0.05 * old[name].std(axis=0).min()
        assert len(np.unique(new, axis=0)) > 190


def test_a_vocabulary_grows_only_on_request_and_at_the_start(new_run, folder):
    grow = {"model.set": f"vocab_size={GROWN}"}
    run = new_run(folder, {"train.steps": 2})
    run.train({"run.stop-at": 1})
    refusal = run.train({**grow, "run.allow-change": "model.set"}, expect=2).stderr
    assert "cannot grow the vocabulary" in refusal

    edit_config(folder, vocab_size=GROWN)
    assert f"model.set=vocab_size={GROWN}" in new_run(folder).train(expect=2).stderr
    run = new_run(folder, {**grow, "train.steps": 2})
    run.train({"run.stop-at": 1})
    assert "grows" not in run.train().stdout


@pytest.mark.parametrize("prefix", ["transformer.", ""])
def test_a_head_that_the_task_does_not_use_is_left_out_and_named(
    new_run, one_rank, tiny_model, tmp_path, prefix
):
    source = shutil.copytree(tiny_model("gpt2"), tmp_path / "model")
    edit_config(source, architectures=["GPT2DoubleHeadsModel"])
    heads = ["multiple_choice_head.summary.weight", "score.weight", "v_head.summary.weight"]
    with edited_weights(source) as weights:
        for name in list(weights):
            weights[prefix + name.removeprefix("transformer.")] = weights.pop(name)
        weights.update({name: np.ones((1, 32), np.float32) for name in heads})
    run = new_run(source)
    logs = [
        run.train().stdout,
        weft("inspect", "--check", source).stdout,
        weft("generate", source, "--prompt=a", "--tokenizer=bytes", "--max-tokens=1").stderr,
        weft("upcycle", source, tmp_path / "moe", "--experts=2", "--top-k=2").stderr,
    ]
    assert all(", ".join(heads) in log for log in logs)
    assert_identical(run.tensors(), one_rank(tiny_model("gpt2")).tensors())

    weft("export", source, tmp_path / "out")
    assert set(heads) < load_file(tmp_path / "out/model.safetensors").keys()
    assert config_in(tmp_path / "out")["architectures"] == ["GPT2DoubleHeadsModel"]


def test_integers_are_refused_only_where_the_task_needs_weights(new_run, folder, tmp_path):
    with edited_weights(folder) as weights:
        weights["v_head.norm.num_batches_tracked"] = np.ones(1, np.int64)
    assert "leaves out the files' v_head.norm" in new_run(folder).train().stdout
    assert "leaves out v_head.norm" in weft("export", folder, tmp_path / "out").stderr
    for name in ["lm_head.weight", "model.norm.weight"]:
        with edited_weights(shutil.copytree(folder, tmp_path / name)) as weights:
            weights[name] = weights[name].astype(np.int8)
        assert f"{name} is not F32" in new_run(tmp_path / name).train(expect=2).stderr


def test_half_a_surrogate_pair_in_a_config_stops_nothing(folder, tmp_path):
    edit_config(folder, remarks=["cut \ud83d", "\ud83d\U0001f600", "\\ud83d"])
    weft("export", folder, tmp_path / "out")
    assert config_in(tmp_path / "out")["remarks"] == ["cut \ufffd", "\ufffd\U0001f600", "\\ud83d"]


def test_a_head_under_a_wrong_name_does_not_start_at_random(new_run, folder):
    with edited_weights(folder) as weights:
        weights["output.weight"] = weights.pop("lm_head.weight")
    refusal = new_run(folder).train(expect=2).stderr
    assert "Missing: lm_head.weight. Unexpected: output.weight." in refusal


def test_an_adapter_is_never_ignored(new_run, tiny_model, folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert "adapter_model.safetensors" in new_run(folder).train(expect=2).stderr
    assert "PEFT adapter" in weft("export", tiny_model("llama"), folder, "--force", expect=2).stderr
    for name in ["model.safetensors", "config.json"]:
        (folder / name).unlink()
        assert "adapter_model.safetensors" in weft("inspect", folder, expect=2).stderr
    refusal = new_run(folder).command("plan", {}, "--ranks=1", expect=2).stderr
    assert "adapter_model.safetensors" in refusal


def test_the_file_that_the_config_names_is_loaded(folder, tmp_path):
    tuned = {name: 2 * tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tuned, folder / "tuned.safetensors", {"format": "pt"})
    edit_config(folder, transformers_weights="tuned.safetensors")
    weft("export", folder, tmp_path / "out")
    for model in (load_strictly(folder), load_strictly(tmp_path / "out")):
        assert_identical({name: value.numpy() for name, value in model.state_dict().items()}, tuned)


def test_the_log_names_fields_that_weft_does_not_follow(new_run, tiny_config, tmp_path):
    shutil.copy(tiny_config("mixtral"), tmp_path)
    edit_config(tmp_path, router_aux_loss_coef=0.02, auto_map={"AutoModel": "own.Model"})
    log = new_run(tmp_path / "config.json").train().stdout
    assert "router_aux_loss_coef needs output_router_logits" in log
    assert "auto_map names is not run" in log


@pytest.mark.parametrize(
    ("base", "precision", "exported"),
    [
        ("bf16", "fp32", "float32"),
        ("bf16", "bf16", "bfloat16"),
        ("bf16", "fp8", "bfloat16"),
        ("bf16", "fp16", "float32"),
        ("fp16", "bf16", "float32"),
        ("fp16", "fp16", "float16"),
        ("fp32", "bf16", "float32"),
    ],
)
def test_an_export_is_never_narrower_than_its_run(
    new_run, tiny_model, tmp_path, base, precision, exported
):
    weft("export", tiny_model("llama", intermediate_size=64), tmp_path / "base", "--dtype", base)
    run = new_run(tmp_path / "base", {"train.precision": precision, "optimizer.loss-scale": 8})
    run.train()
    weft("upcycle", run.dir, tmp_path / "moe", "--experts=2", "--top-k=2")
    for source, out in [(tmp_path / "moe", tmp_path / "sparse"), (run.dir, tmp_path / "dense")]:
        weft("export", source, out)
        assert config_in(out)["dtype"] == config_in(out)["torch_dtype"] == exported
    model = load_strictly(tmp_path / "dense")
    assert str(model.dtype) == f"torch.{exported}"
    if exported == "float32":
        assert_identical(load_file(tmp_path / "dense/model.safetensors"), run.tensors())


@pytest.mark.parametrize("named", ["bfloat16", "auto"])
def test_an_export_is_never_narrower_than_its_files(folder, tmp_path, named):
    edit_config(folder, dtype=named)
    weft("export", folder, tmp_path / "out")
    weights = load_file(tmp_path / "out/model.safetensors")
    assert_identical(weights, load_file(folder / "model.safetensors"))
