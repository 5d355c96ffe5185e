"""train.residual = fp32 in each precision and layout. test_precision.py compares it with PyTorch.

The models here add a large constant to every feature of the residual stream. LayerNorm removes it
again, but rounding the stream to 16 bits anywhere before that destroys the features.
"""

import functools

import pytest

from harness import assert_identical, assert_tensors_close, relative_errors, tasks, weft
from harness.models import DROPOUT, edited_weights, write_model

FP32_STREAM = {"train.residual": "fp32"}
SETTINGS = {"train.global-batch": 16, "train.micro-batch": 4, "optimizer.clip-norm": 0}
TOLERANCES = {"bf16": 0.04, "fp16": 0.005, "fp8": 0.3}
CLASSIFIER = {"num_labels": 3, "pad_token_id": 0}
MODELS = {
    "gpt2": {},
    "gpt2-dropout": {**DROPOUT, "attn_pdrop": 0.0},
    "gpt2-classify": {**CLASSIFIER, "architectures": ["GPT2ForSequenceClassification"]},
    "bert": {"intermediate_size": 64},
    "bert-classify": {**CLASSIFIER, "architectures": ["BertForSequenceClassification"]},
}


@pytest.fixture(scope="module")
def offset_model(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "gpt2-experts":
            weft("upcycle", make("gpt2"), folder, "--experts", 2, "--top-k", 2)
            return folder
        write_model(folder, name.split("-")[0], **MODELS[name])
        with edited_weights(folder) as weights:
            for tensor in weights:
                if tensor.endswith(("wpe.weight", "position_embeddings.weight", "t.dense.bias")):
                    weights[tensor] = weights[tensor] + 256
        return folder

    return make


@pytest.fixture(scope="module")
def settings_of(tmp_path_factory, words):
    rows = tasks.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", tasks.labelled_rows(16))

    def settings(name):
        if "classify" in name:
            return {**SETTINGS, "data.tokenizer": words, "data.train": rows}
        return {**SETTINGS, "data.tokenizer": words} if name == "bert" else SETTINGS

    return settings


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("name", "precision", "ranks", "layout"),
    [
        ("gpt2", "bf16", 1, {}),
        ("gpt2", "fp8", 1, {"memory.recompute": "selective"}),
        ("gpt2", "fp16", 4, {"parallel.tensor": 2, "parallel.pipeline": 2}),
        ("gpt2-dropout", "bf16", 2, {"parallel.context": 2, "memory.recompute": "full"}),
        ("gpt2-experts", "bf16", 2, {"parallel.expert": 2, "memory.placement": "host"}),
        ("gpt2-classify", "bf16", 2, {"parallel.pipeline": 2}),
        ("bert", "fp8", 1, {}),
        ("bert", "bf16", 2, {"memory.zero": 3, "memory.recompute": "selective"}),
        ("bert-classify", "fp16", 2, {"parallel.tensor": 2, "memory.recompute": "full"}),
    ],
)
def test_the_stream_is_never_rounded(
    new_run, one_rank, offset_model, settings_of, name, precision, ranks, layout
):
    model, settings = offset_model(name), settings_of(name)
    exact = one_rank(model, settings).gradients()
    settings = {**settings, **FP32_STREAM, "train.precision": precision}
    run = new_run(model, {**settings, "optimizer.loss-scale": 256 if precision == "fp16" else None})
    run.train(layout, ranks=ranks)
    assert_tensors_close(run.gradients(), exact, TOLERANCES[precision])


def test_the_default_stream_has_the_working_precision(new_run, one_rank, offset_model):
    run = new_run(offset_model("gpt2"), {**SETTINGS, "train.precision": "bf16"})
    run.train()
    errors = relative_errors(run.gradients(), one_rank(offset_model("gpt2"), SETTINGS).gradients())
    assert max(errors.values()) > 1


def test_a_run_resumes_bit_for_bit_and_keeps_its_stream(new_run, tiny_config):
    settings = {**FP32_STREAM, "train.precision": "bf16", "train.steps": 2}
    settings |= {"train.deterministic": True}
    unbroken, resumed = (new_run(tiny_config("gpt2"), settings) for _ in range(2))
    unbroken.train()
    resumed.train({"run.stop-at": 1})
    refusal = resumed.train({"train.residual": "same"}, expect=2)
    assert "train.residual: fp32 -> same" in refusal.stderr
    resumed.train()
    assert_identical(resumed.tensors(), unbroken.tensors())


def test_a_plan_counts_the_wider_stream(new_run, tiny_config):
    run = new_run(tiny_config("llama"), {"train.precision": "bf16", "parallel.pipeline": 2})

    def stages(overrides):
        plan = run.command("plan", overrides, "--ranks=2", "--gpu=none", "--json", ranks=None)
        return plan.last_json()["stages"]

    for narrow, wide in zip(stages({}), stages(FP32_STREAM), strict=True):
        assert wide["device_bytes"] > narrow["device_bytes"]
        sent = [sum(stage["sent_bytes"]["pipeline"].values()) for stage in (narrow, wide)]
        assert sent[1] == 2 * sent[0] > 0
