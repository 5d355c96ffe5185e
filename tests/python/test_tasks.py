"""The masked and classify tasks against transformers, with padded batches, in several layouts."""

import functools

import numpy as np
import pytest

from harness import (
    assert_tensors_close,
    relative_errors,
    tasks,
    weft,
)
from task_data import BATCH, BERT_DROPOUT, CLASSIFIER, LENGTH, RATE

DECODERS = {"gpt2": "GPT2", "llama": "Llama", "qwen3": "Qwen3"}

LAYOUTS = [
    pytest.param(1, {"train.micro-batch": 3}, id="one-rank", marks=pytest.mark.nccl),
    pytest.param(
        2,
        {"parallel.tensor": 2, "train.micro-batch": 3, "memory.recompute": "selective"},
        id="tensor",
        marks=pytest.mark.nccl,
    ),
    pytest.param(
        4,
        {"parallel.pipeline": 2, "memory.zero": 3, "memory.recompute": "full"},
        id="pipeline-zero3",
        marks=pytest.mark.nccl,
    ),
    pytest.param(
        4,
        {"parallel.tensor": 2, "parallel.context": 2, "train.micro-batch": 2, "memory.zero": 2},
        id="tensor-context",
    ),
]


@pytest.fixture(scope="module")
def expected(words, rows, stream):
    """expected(model, task): transformers' loss and gradients for the first batch."""
    batches = {
        "classify": tasks.classified_batch(words, rows[:BATCH], LENGTH),
        "masked": tasks.masked_batch(words, stream, range(BATCH), LENGTH, RATE, training=True),
    }
    lengths = np.sum(batches["classify"]["attention_mask"], axis=1)
    assert lengths.min() <= LENGTH // 2 < LENGTH == lengths.max()
    return functools.cache(lambda model, task: tasks.loss_and_gradients(model, batches[task]))


def assert_first_step(run, loss, gradients):
    assert run.column("loss")[0] == pytest.approx(loss, abs=1e-5)
    assert_tensors_close(run.gradients(), gradients)


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_bert_classifies(new_run, tiny_model, classify, expected, words, rows, ranks, layout):
    model = tiny_model("bert", **CLASSIFIER)
    run = new_run(model, {**classify, "optimizer.lr": 0, "train.eval-every": 1})
    run.train(layout, ranks=ranks)
    assert_first_step(run, *expected(model, "classify"))

    batch = tasks.classified_batch(words, rows, LENGTH)
    scored = tasks.forward(tasks.load(model), batch)
    assert run.column("valid_loss") == [pytest.approx(scored.loss.item(), abs=1e-5)]
    assert run.column("valid_accuracy") == [
        np.mean(scored.logits.argmax(1).numpy() == batch["labels"])
    ]


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_bert_fills_masks(new_run, tiny_model, masked, expected, words, stream, ranks, layout):
    model = tiny_model("bert")
    run = new_run(model, {**masked, "optimizer.lr": 0, "train.eval-every": 1})
    run.train(layout, ranks=ranks)
    assert_first_step(run, *expected(model, "masked"))

    padded = tasks.masked_batch(words, stream, range(21), LENGTH, RATE, training=False)
    loss = tasks.forward(tasks.load(model), padded).loss.item()
    assert run.column("valid_loss") == [pytest.approx(loss, abs=1e-5)]


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("gpt2", 2, {"parallel.pipeline": 2}),
        ("llama", 4, {"parallel.tensor": 2, "parallel.context": 2, "train.micro-batch": 3}),
        pytest.param("qwen3", 1, {"train.micro-batch": 2}, marks=pytest.mark.nccl),
    ],
)
def test_a_decoder_classifies_by_its_last_token(
    new_run, tiny_model, classify, words, rows, family, ranks, layout
):
    name = f"{DECODERS[family]}ForSequenceClassification"
    model = tiny_model(family, architectures=(name,), num_labels=3, pad_token_id=0)
    run = new_run(model, classify)
    run.train(layout, ranks=ranks)
    batch = tasks.classified_batch(words, rows[:BATCH], LENGTH)
    assert_first_step(run, *tasks.loss_and_gradients(model, batch))


@pytest.mark.parametrize(
    ("family", "prefix", "layout"),
    [
        # Gemma's soft cap, which is on, must spare the classes' logits.
        ("gemma3_text", "Gemma3Text", {"parallel.context": 2}),
        ("qwen3_5_text", "Qwen3_5Text", {"parallel.tensor": 2}),
        ("deepseek_v3", "DeepseekV3", {"parallel.expert": 2, "moe.balance-loss": 0}),
    ],
)
def test_a_recent_family_classifies_and_exports(
    new_run, tiny_model, classify, words, rows, tmp_path, family, prefix, layout
):
    from harness import experts

    name = f"{prefix}ForSequenceClassification"
    folder = tiny_model(family, architectures=(name,), num_labels=3, pad_token_id=0)
    run = new_run(folder, {**classify, "train.micro-batch": 3, "train.eval-every": 1})
    run.train(layout, ranks=2)
    model = tasks.load(folder)
    loss = tasks.forward(model, tasks.classified_batch(words, rows[:BATCH], LENGTH)).loss
    loss.backward()
    gradients = {name: tensor.grad for name, tensor in model.named_parameters()}
    assert_first_step(run, loss.item(), experts.as_on_disk(model, gradients))

    weft("export", run.dir, tmp_path)
    scored = tasks.forward(tasks.load(tmp_path), tasks.classified_batch(words, rows, LENGTH))
    assert run.column("valid_loss") == [pytest.approx(scored.loss.item(), abs=1e-5)]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_decoder_passes_over_an_end_token_that_is_also_the_padding(
    new_run, tiny_model, classify, words, rows, family
):
    name = f"{DECODERS[family]}ForSequenceClassification"
    model = tiny_model(family, architectures=(name,), num_labels=3, pad_token_id=3)  # [SEP]
    run = new_run(model, classify)
    run.train()
    batch = tasks.classified_batch(words, rows[:BATCH], LENGTH)
    batch["input_ids"] = [[token or 3 for token in ids] for ids in batch["input_ids"]]
    assert_first_step(run, *tasks.loss_and_gradients(model, batch))


@pytest.mark.nccl
@pytest.mark.parametrize("task", ["classify", "masked"])
def test_bf16_stays_near_fp32(request, new_run, tiny_model, expected, task):
    model = tiny_model("bert", **(CLASSIFIER if task == "classify" else {}))
    run = new_run(model, {**request.getfixturevalue(task), "train.micro-batch": 3})
    run.train({"train.precision": "bf16"})
    loss, gradients = expected(model, task)
    assert run.column("loss")[0] == pytest.approx(loss, abs=0.02)
    assert max(relative_errors(run.gradients(), gradients).values()) < 0.1


def test_a_bias_of_two_elements_on_three_ranks_with_zero_3(
    assert_as_one_rank, tiny_config, classify, tmp_path
):
    data = tasks.write_rows(tmp_path / "two.jsonl", tasks.labelled_rows(18, classes=2))
    settings = {**classify, "model.task": "classify", "data.train": data, "data.valid": None}
    layout = {"memory.zero": 3, "memory.chunk-size": "off"}
    run = assert_as_one_rank(tiny_config("bert"), layout, 3, settings)
    assert run.tensors()["classifier.bias"].shape == (2,)
    assert run.tensors()["classifier.bias"].all()


def test_experts_classify_as_on_one_rank(assert_as_one_rank, tiny_config, classify):
    settings = {**classify, "model.task": "classify", "model.set": "num_labels=3"}
    assert_as_one_rank(tiny_config("mixtral"), {"parallel.expert": 2}, 2, settings)


@pytest.mark.parametrize("task", ["classify", "masked"])
def test_verify_passes_with_dropout(request, new_run, tiny_config, task):
    model = tiny_config("bert", **BERT_DROPOUT, **(CLASSIFIER if task == "classify" else {}))
    run = new_run(model, request.getfixturevalue(task))
    layout = {"parallel.tensor": 2, "parallel.pipeline": 2, "memory.recompute": "full"}
    assert "Verified" in run.command("verify", {**layout, "train.micro-batch": 3}, ranks=4).stdout


def test_the_classifiers_dropout_has_its_own_gradient(new_run, tiny_config, classify):
    """With one sample, a dropped feature leaves a column of one gradient and a row of another 0."""
    model = tiny_config("bert", **CLASSIFIER, classifier_dropout=0.5)
    run = new_run(model, {**classify, "train.global-batch": 1})
    run.train()
    gradients = run.gradients()
    kept = gradients["classifier.weight"].any(axis=0)
    assert 8 <= kept.sum() <= 24
    assert (kept == gradients["bert.pooler.dense.weight"].any(axis=1)).all()


def test_a_validation_with_nothing_masked_has_no_loss(new_run, tiny_config, masked):
    run = new_run(tiny_config("bert"), {**masked, "data.mask-rate": 1e-9, "train.eval-every": 1})
    assert "no valid loss, since no token was scored: data.mask-rate" in run.train().stdout
    assert "valid_loss" not in run.metrics()[0]


@pytest.mark.parametrize(
    ("family", "settings", "phrase"),
    [
        ("bert", {"model.task": "causal"}, "Set it to masked or classify"),
        ("llama", {"model.task": "masked"}, "Set it to causal or classify"),
        ("bert", {"model.set": "num_labels=1"}, "regression"),
        ("bert", {"model.set": "problem_type=multi_label_classification"}, "problem_type"),
        ("bert", {"model.set": "num_labels=2"}, "none of the model's 2 classes"),
        ("bert", {"model.set": ["num_labels=3", "type_vocab_size=1"]}, "type_vocab_size is 1"),
        ("bert", {"model.set": 'id2label=["a", "b", "a"]'}, 'names two classes "a"'),
        ("bert", {"model.set": 'id2label=["1", "2", "3"]'}, "is ambiguous"),
        ("bert", {"data.sequence-length": 129}, "max_position_embeddings"),
    ],
)
def test_what_cannot_work_is_refused(new_run, tiny_config, classify, family, settings, phrase):
    run = new_run(tiny_config(family), {**classify, "model.task": "classify", **settings})
    assert phrase in run.train(expect=2).stderr
    assert not run.checkpoints()
