"""The masked and classify tasks against transformers, with padded batches, in several layouts."""

import functools
import json
import shutil

import numpy as np
import pytest

from harness import (
    assert_identical,
    assert_tensors_close,
    random_tokens,
    relative_errors,
    tasks,
    weft,
    write_megatron,
)
from harness.models import VOCABULARY, edited_weights, write_model

LENGTH = 15  # Two ranks then share the rows of one sample unevenly.
BATCH = 6
RATE = 0.3
CLASSIFIER = {"architectures": ("BertForSequenceClassification",), "num_labels": 3}
DROPOUT = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2}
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
def words(tmp_path_factory):
    return tasks.write_word_tokenizer(tmp_path_factory.mktemp("words"))


@pytest.fixture(scope="module")
def rows():
    return tasks.labelled_rows(23)


@pytest.fixture(scope="module")
def stream():
    """Its last sample is short."""
    ids = random_tokens(20 * LENGTH + 7, VOCABULARY)
    ids[3] = 0  # [PAD], whose embedding gets no gradient from being looked up.
    return ids


@pytest.fixture(scope="module")
def common(words):
    return {
        "data.tokenizer": words,
        "data.sequence-length": LENGTH,
        "train.global-batch": BATCH,
        "optimizer.clip-norm": 0,
    }


@pytest.fixture(scope="module")
def classify(common, rows, tmp_path_factory):
    path = tasks.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows)
    return {**common, "data.train": path, "data.valid": path}


@pytest.fixture(scope="module")
def masked(common, stream, tmp_path_factory):
    prefix = write_megatron(tmp_path_factory.mktemp("stream") / "stream", [stream])
    return {**common, "data.train": prefix, "data.valid": prefix, "data.mask-rate": RATE}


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


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def weights_in(model):
    return {name: tensor.detach().numpy() for name, tensor in model.named_parameters()}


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
    model = tiny_config("bert", **DROPOUT, **(CLASSIFIER if task == "classify" else {}))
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


def test_fine_tuning_resumes_scores_and_exports(
    new_run, tiny_model, classify, words, rows, tmp_path
):
    source = tiny_model("bert", **DROPOUT)
    settings = {**classify, "model.task": "classify", "train.steps": 4}
    settings["model.set"] = f"id2label={json.dumps(tasks.CLASSES)}"
    unbroken, run = new_run(source, settings), new_run(source, settings)
    log = unbroken.train().stdout
    assert "the files lack bert.pooler.dense.weight, bert.pooler.dense.bias, classifier.w" in log
    assert "leaves out the files' cls.predictions.bias" in log
    run.train({"run.stop-at": 2})
    assert "the files lack" not in run.train().stdout
    assert_identical(run.tensors(), unbroken.tensors())

    weft("export", run.dir, tmp_path)
    config = config_in(tmp_path)
    assert config["architectures"] == ["BertForSequenceClassification"]
    assert config["label2id"] == {"no": 0, "maybe": 1, "yes": 2}
    exported = tasks.load(tmp_path)
    assert exported.config.id2label == dict(enumerate(tasks.CLASSES))
    assert_identical(weights_in(exported), run.tensors())

    batch = tasks.classified_batch(words, rows, LENGTH)
    scored = tasks.forward(exported, batch)
    score = run.evaluate({"train.micro-batch": 2}, ranks=2)
    assert score.keys() == {"model", "loss", "accuracy", "tokens"}
    assert score["tokens"] == len(rows)
    assert score["loss"] == pytest.approx(scored.loss.item(), abs=1e-5)
    assert score["accuracy"] == np.mean(scored.logits.argmax(1).numpy() == batch["labels"])

    more_classes = {"model.set": f"id2label={json.dumps(list('abcde'))}", "train.steps": 5}
    log = new_run(tmp_path, {**classify, **more_classes}).train().stdout
    assert "the files lack classifier.weight, classifier.bias, which start at random" in log
    allowed = {"run.allow-change": "model.set, train.steps"}
    assert "cannot add a head" in run.train({**more_classes, **allowed}, expect=2).stderr


def test_a_language_model_becomes_a_classifier(new_run, tiny_model, classify, tmp_path):
    settings = {**classify, "model.task": "classify", "model.set": "num_labels=3"}
    run = new_run(tiny_model("llama"), settings)
    log = run.train().stdout
    assert "the files lack score.weight, which starts at random" in log
    assert "leaves out the files' lm_head.weight" in log
    weft("export", run.dir, tmp_path)
    assert config_in(tmp_path)["architectures"] == ["LlamaForSequenceClassification"]
    assert_identical(weights_in(tasks.load(tmp_path)), run.tensors())


def test_a_bare_bert_goes_in_and_comes_out(new_run, tiny_model, masked, tmp_path):
    source = tiny_model("bert", architectures=("BertModel",))
    weft("export", source, tmp_path / "bare")
    assert config_in(tmp_path / "bare")["architectures"] == ["BertModel"]
    assert_identical(weights_in(tasks.load(tmp_path / "bare")), weights_in(tasks.load(source)))

    run = new_run(source, masked)
    assert "the files lack cls.predictions.transform.dense.weight" in run.train().stdout
    weft("export", run.dir, tmp_path / "trained")
    assert config_in(tmp_path / "trained")["architectures"] == ["BertForMaskedLM"]
    assert_identical(weights_in(tasks.load(tmp_path / "trained")), run.tensors())


def test_an_export_keeps_what_pre_training_left(tiny_model, tmp_path):
    source = tiny_model("bert", architectures=("BertForPreTraining",))
    weft("export", source, tmp_path / "whole")
    assert config_in(tmp_path / "whole")["architectures"] == ["BertForPreTraining"]
    assert_identical(weights_in(tasks.load(tmp_path / "whole")), weights_in(tasks.load(source)))

    with edited_weights(shutil.copytree(source, tmp_path / "prefixed")) as weights:
        for name in [name for name in weights if name.startswith("cls.predictions.")]:
            del weights[name]
    warning = weft("export", tmp_path / "prefixed", tmp_path / "bare").stderr
    assert "leaves out cls.seq_relationship" in warning
    assert_identical(weights_in(tasks.load(tmp_path / "bare")), weights_in(tasks.load(source).bert))


@pytest.mark.parametrize(
    ("name", "size", "phrase"),
    [
        ("cls.predictions.decoder.bias", VOCABULARY, "differs from cls.predictions.bias"),
        ("bert.pooler.dense.scale", 32, "Unexpected: bert.pooler.dense.scale"),
        ("cls.seq_relationship.bias", 3, "Unexpected: cls.seq_relationship.bias"),
    ],
)
def test_a_stray_tensor_of_bert_is_refused(tiny_model, tmp_path, name, size, phrase):
    with edited_weights(shutil.copytree(tiny_model("bert"), tmp_path / "model")) as weights:
        weights[name] = np.ones(size, np.float32)
    refusal = weft("inspect", "--check", tmp_path / "model", expect=2).stderr
    assert phrase in refusal
    assert "whose head" not in refusal


def test_export_and_inspect_name_a_head_that_weft_lacks(tiny_model, tmp_path):
    source = tiny_model("bert", architectures=("BertForTokenClassification",))
    for command in [("export", source, tmp_path), ("inspect", "--check", source)]:
        refusal = weft(*command, expect=2).stderr
        assert '"BertForTokenClassification", whose head weft lacks' in refusal


def test_eval_does_not_pass_off_a_random_head(new_run, tiny_model, classify, masked, tokens):
    classifier = tiny_model("bert", **CLASSIFIER)
    for model, settings in [
        (tiny_model("bert"), {**classify, "model.task": "classify", "model.set": "num_labels=3"}),
        (classifier, {**classify, "model.set": "num_labels=4"}),
        (classifier, {**masked, "model.task": "masked"}),
    ]:
        assert "random head" in new_run(model, settings).command("eval", expect=2).stderr

    bare = tiny_model("llama", architectures=("LlamaModel",))
    result = new_run(bare, {"data.valid": tokens}).command("eval")
    assert "random head" in result.stderr
    assert result.last_json()["tokens"] > 0


def test_numerals_name_classes_if_labels_are_strings(new_run, tiny_model, classify, rows, tmp_path):
    model = tiny_model("bert", **CLASSIFIER)
    named = [{**row, "label": str(row["label"] + 1)} for row in rows]
    settings = {
        "data.valid": tasks.write_rows(tmp_path / "named.jsonl", named),
        "model.set": 'id2label=["1", "2", "3"]',
    }
    result = new_run(model, {**classify, **settings}).command("eval")
    assert "classes LABEL_0, LABEL_1, LABEL_2 are renamed 1, 2, 3" in result.stdout
    in_place = {**classify, "model.set": 'id2label=["0", "1", "2"]'}
    assert result.last_json() == new_run(model, in_place).evaluate()


def test_a_validation_with_nothing_masked_has_no_loss(new_run, tiny_config, masked):
    run = new_run(tiny_config("bert"), {**masked, "data.mask-rate": 1e-9, "train.eval-every": 1})
    assert "no valid loss, since no token was scored: data.mask-rate" in run.train().stdout
    assert "valid_loss" not in run.metrics()[0]


def test_a_resume_cannot_change_the_task(new_run, tiny_config, classify, masked):
    run = new_run(tiny_config("bert"), masked)
    run.train()
    other = {**classify, "model.task": "classify", "model.set": "num_labels=3"}
    refusal = run.train({**other, "data.mask-rate": 0.15}, expect=2).stderr
    assert "name the checkpoint in model.path" in refusal
    assert "allow-change" not in refusal


def test_the_files_of_pre_training_load(new_run, masked, words, stream, tmp_path):
    import transformers

    write_model(tmp_path, "bert", architectures=["BertForPreTraining"])
    batch = tasks.masked_batch(words, stream, range(21), LENGTH, RATE, training=False)
    loss = tasks.forward(transformers.BertForMaskedLM.from_pretrained(tmp_path), batch).loss.item()
    with edited_weights(tmp_path) as weights:
        for name in [name for name in weights if "LayerNorm" in name]:
            weights[name.replace("weight", "gamma").replace("bias", "beta")] = weights.pop(name)
        weights["bert.embeddings.position_ids"] = np.arange(128)[None]
        weights["cls.predictions.decoder.weight"] = weights[
            "bert.embeddings.word_embeddings.weight"
        ]
        weights["cls.predictions.decoder.bias"] = weights["cls.predictions.bias"]
    score = new_run(tmp_path, masked).evaluate()
    assert score["tokens"] == (batch["labels"] != tasks.IGNORED).sum()
    assert score["perplexity"] == pytest.approx(np.exp(loss), rel=1e-5)

    with edited_weights(tmp_path) as weights:
        del weights["cls.predictions.transform.dense.bias"]
    refusal = new_run(tmp_path, masked).train(expect=2).stderr
    assert "Missing: cls.predictions.transform.dense.bias" in refusal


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
