"""What a run trained is what transformers loads from its export, whatever the layout was."""

import itertools
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from exported import FORMATS, assert_equal, through_weft
from harness import assert_identical, deepseek, experts, reference, tasks, weft
from harness.models import FAMILIES, MOE_FAMILIES, config_in, load_strictly

ZERO_3 = {"memory.zero": 3, "memory.chunk-size": "auto"}
IN_EVERY_WAY = ["gpt2", "bert", "mixtral"]
ONCE = [
    ("llama", "device", "safetensors", None),
    ("mistral", "host", "torch", None),
    ("qwen2", "device", "torch", "epoch"),
    ("qwen3", "host", "safetensors", "epoch"),
    ("qwen3_moe", "device", "torch", None),
    ("deepseek", "host", "torch", "epoch"),
]


@pytest.fixture(scope="module")
def on_four_ranks(new_run, tiny_config, words, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    classify = {
        "model.task": "classify",
        "model.set": "num_labels=3",
        "data.tokenizer": words,
        "data.train": tasks.write_rows(folder / "rows.jsonl", tasks.labelled_rows(8)),
    }
    runs = {}

    def trained(family, placement):
        if (family, placement) not in runs:
            layout = {**ZERO_3, "memory.placement": placement}
            if family in MOE_FAMILIES:
                layout["parallel.expert"] = 2
            task = classify if family == "bert" else {}
            run = new_run(tiny_config(family), {"train.steps": 2, **task})
            run.train(layout, ranks=4)
            runs[family, placement] = run
        return runs[family, placement]

    return trained


def read_shards(folder, file_format, total):
    """All tensors, each from the file that the index names. No file has over a third of them."""
    (index_file,) = folder.glob("*.index*.json")
    index = json.loads(index_file.read_text())
    assert index["metadata"]["total_size"] == total
    tensors, places = {}, {}
    for file in set(index["weight_map"].values()):
        shard = (torch.load if file_format == "torch" else load_file)(folder / file)
        assert len(shard) == 1 or sum(tensor.nbytes for tensor in shard.values()) <= total // 3
        tensors |= shard
        places |= dict.fromkeys(shard, file)
    assert places == index["weight_map"]
    assert 3 <= len(set(places.values())) <= 5
    return tensors


@pytest.mark.parametrize(
    ("family", "placement", "file_format", "variant"),
    [*itertools.product(IN_EVERY_WAY, ["device", "host"], FORMATS, [None, "epoch"]), *ONCE],
)
def test_zero_3_goes_out_in_thirds_and_comes_back(
    on_four_ranks, tmp_path, family, placement, file_format, variant
):
    run = on_four_ranks(family, placement)
    trained = run.tensors()
    total = sum(tensor.nbytes for tensor in trained.values())
    out = tmp_path / "out"
    options = ["--format", file_format, "--max-shard-size", total // 3]
    weft("export", run.dir, out, *options, *(["--variant", variant] if variant else []))

    shards = read_shards(out, file_format, total)
    if config_in(out)["model_type"] == "deepseek":
        model = deepseek.build(out)
        model.load_state_dict(shards, strict=True)
    else:
        model = load_strictly(out, variant=variant)
    assert isinstance(model, transformers.BertForSequenceClassification) == (family == "bert")
    assert_identical(experts.as_on_disk(model, dict(model.named_parameters())), trained)

    back = through_weft(out, tmp_path / "back", *(["--from-variant", variant] if variant else []))
    assert_identical({name: tensor.numpy() for name, tensor in back.items()}, trained)


def test_a_variants_shards_start_a_run_on_four_ranks(on_four_ranks, new_run, tmp_path):
    source = on_four_ranks("gpt2", "host")
    options = ["--format", "torch", "--max-shard-size", "50KB", "--variant", "epoch"]
    weft("export", source.dir, tmp_path, *options)
    run = new_run(tmp_path, {"model.variant": "epoch", "optimizer.lr": 0})
    run.train(ZERO_3, ranks=4)
    assert_identical(run.tensors(), source.tensors())


def assert_exports_what_it_trained(run, tokens, folder, *options):
    """from_pretrained gives the checkpoint's tensors and `weft eval`'s loss. Returns the model."""
    weft("export", run.dir, folder, *options)
    model = load_strictly(folder)
    trained = {name: torch.from_numpy(array) for name, array in run.tensors().items()}
    assert_equal(model.named_parameters(), trained)

    score = run.evaluate({"data.valid": tokens}, "--model", folder)
    batch = next(reference.batches_in_order(tokens, score["tokens"] // 16, 16))
    assert score["loss"] == pytest.approx(reference.loss_of(model, batch).item(), abs=1e-5)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_from_a_bare_config_exports(new_run, tiny_config, tokens, tmp_path, family):
    run = new_run(tiny_config(family), {"model.set": "vocab_size=300"})
    run.train()
    assert assert_exports_what_it_trained(run, tokens, tmp_path).config.vocab_size == 300


def test_tied_embeddings_stay_tied_after_a_pipeline(new_run, tiny_model, tokens, tmp_path):
    run = new_run(tiny_model("llama", tie_word_embeddings=True), {"train.steps": 2})
    run.train({"parallel.pipeline": 2}, ranks=2)
    model = assert_exports_what_it_trained(run, tokens, tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_trained_headless_model_gains_a_head_and_keeps_its_files(
    new_run, tiny_model, tokens, tmp_path
):
    source = tmp_path / "source"
    load_strictly(tiny_model("llama")).base_model.save_pretrained(source)
    template = b"{{ messages }}\r\n\xe2\x96\x81"
    (source / "chat_template.jinja").write_bytes(template)
    run = new_run(source)
    assert "lm_head" in run.train().output
    shutil.rmtree(source)
    model = assert_exports_what_it_trained(run, tokens, tmp_path / "out")
    assert isinstance(model, transformers.LlamaForCausalLM)
    assert (tmp_path / "out/chat_template.jinja").read_bytes() == template
