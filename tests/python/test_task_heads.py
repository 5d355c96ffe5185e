"""A task's head on its way in and out: added, dropped, renamed, exported or refused."""

import json
import shutil

import numpy as np
import pytest

from harness import (
    assert_identical,
    tasks,
    weft,
)
from harness.models import VOCABULARY, config_in, edited_weights, write_model
from task_data import BERT_DROPOUT, CLASSIFIER, LENGTH, RATE


def weights_in(model):
    return {name: tensor.detach().numpy() for name, tensor in model.named_parameters()}


def test_fine_tuning_resumes_scores_and_exports(
    new_run, tiny_model, classify, words, rows, tmp_path
):
    source = tiny_model("bert", **BERT_DROPOUT)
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
    assert score.keys() == {"model", "loss", "accuracy", "tokens", "sources"}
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
    scores = result.last_json(), new_run(model, in_place).evaluate()
    for score in scores:
        score["sources"] = list(score["sources"].values())  # The two files have different names.
    assert scores[0] == scores[1]


def test_a_trained_class_keeps_its_row_in_another_order(
    new_run, tiny_model, classify, rows, tmp_path
):
    model = shutil.copytree(tiny_model("bert", **CLASSIFIER), tmp_path / "model")
    with edited_weights(model) as weights:
        weights["classifier.bias"] = np.array([1, 2, 4], np.float32)
    named = [{**row, "label": f"LABEL_{row['label']}"} for row in rows]
    run = new_run(
        model, {**classify, "data.valid": tasks.write_rows(tmp_path / "named.jsonl", named)}
    )
    score = run.evaluate({"model.set": 'id2label=["LABEL_1", "LABEL_2", "LABEL_0"]'})
    assert score["loss"] == pytest.approx(run.evaluate()["loss"], abs=1e-6)


def test_a_resume_cannot_reorder_the_classes(new_run, tiny_config, classify):
    def order(*names):
        return {"model.task": "classify", "model.set": f"id2label={json.dumps(names)}"}

    config = tiny_config("llama")
    run = new_run(config, {**classify, **order("no", "maybe", "yes"), "train.steps": 2})
    run.train({"run.stop-at": 1})
    reordered = {**order("yes", "maybe", "no"), "run.allow-change": "model.set, data.train"}
    assert "cannot reorder the classes" in run.train(reordered, expect=2).stderr


def test_a_resume_cannot_change_the_task(new_run, tiny_config, classify, masked):
    run = new_run(tiny_config("bert"), masked)
    run.train()
    other = {**classify, "model.task": "classify", "model.set": "num_labels=3"}
    refusal = run.train({**other, "data.mask-rate": 0.15}, expect=2).stderr
    assert "name the checkpoint in model.path" in refusal
    assert "allow-change" not in refusal
