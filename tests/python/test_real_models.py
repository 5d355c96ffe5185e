"""Published weights give the loss that transformers gives, and can be fine-tuned.

WEFT_LARGE_MODELS=1 adds two models that download 11 GB together, and need 20 GB of memory.
"""

import itertools
import os
from pydoc_data.topics import topics

import pytest

from harness import tasks, write_megatron
from harness.hub import download, download_shards

pytestmark = pytest.mark.hub

SAMPLES, LENGTH = 2, 48


@pytest.fixture(
    scope="module",
    params=[
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "EleutherAI/pythia-70m",
    ],
)
def model(request):
    return download(request.param)


def run_with_the_loss_of_transformers(new_run, model, tmp_path):
    """Returns the run, which is scored but not trained, and that loss."""
    from tokenizers import Tokenizer

    from harness import reference

    ids = Tokenizer.from_file(str(model / "tokenizer.json")).encode(topics["execmodel"]).ids
    prose = write_megatron(tmp_path / "prose", [ids[: SAMPLES * LENGTH + 1]])
    batch = next(reference.batches_in_order(prose, SAMPLES, LENGTH))
    expected = reference.loss_of(reference.load(model), batch).item()
    run = new_run(
        model,
        {
            "data.train": prose,
            "data.valid": prose,
            "data.sequence-length": LENGTH,
            "train.global-batch": SAMPLES,
            "train.micro-batch": SAMPLES,
            "train.steps": 2,
            "train.eval-every": 2,
            "optimizer.lr": 5e-5,
            "checkpoint.every": "off",
        },
    )
    score = run.evaluate()
    assert score["tokens"] == SAMPLES * LENGTH
    assert score["loss"] == pytest.approx(expected, abs=1e-4)
    return run, expected


def test_loss_equals_transformers_and_fine_tuning_lowers_it(new_run, model, tmp_path):
    run, loss = run_with_the_loss_of_transformers(new_run, model, tmp_path)
    run.train()
    assert run.metrics()[-1]["valid_loss"] < loss - 0.1


@pytest.mark.skipif(not os.environ.get("WEFT_LARGE_MODELS"), reason="needs WEFT_LARGE_MODELS=1")
@pytest.mark.parametrize(
    "name", ["ibm-granite/granite-3.3-2b-instruct", "HuggingFaceTB/SmolLM3-3B"]
)
def test_a_larger_model_has_the_loss_of_transformers(new_run, tmp_path, name):
    run_with_the_loss_of_transformers(new_run, download_shards(name), tmp_path)


def test_bert_base_gives_the_masked_loss_of_transformers(new_run, tmp_path):
    import transformers

    bert = download("google-bert/bert-base-uncased")
    ids = tasks.read_tokenizer(bert).encode(topics["execmodel"]).ids[: LENGTH + 20]
    batch = tasks.masked_batch(bert, ids, range(2), LENGTH, 0.15, training=False)
    expected = tasks.forward(transformers.BertForMaskedLM.from_pretrained(bert), batch).loss.item()
    prose = write_megatron(tmp_path / "prose", [ids])
    score = new_run(bert, {"data.valid": prose, "data.sequence-length": LENGTH}).evaluate()
    assert score["loss"] == pytest.approx(expected, abs=1e-4)


def test_bert_base_learns_to_classify_words_that_it_was_not_shown(new_run, tmp_path):
    kinds = {
        "animal": "dog cat horse lion wolf bear tiger fox deer goat monkey snake eagle elephant",
        "city": "paris london berlin tokyo rome madrid moscow cairo vienna boston sydney dublin "
        "oslo lisbon",
    }
    pairs = zip(
        *(itertools.product(words.split(), [kind]) for kind, words in kinds.items()), strict=True
    )
    rows = [{"text": word, "label": kind} for pair in pairs for word, kind in pair]
    run = new_run(
        download("google-bert/bert-base-uncased"),
        {
            "model.task": "classify",
            "model.set": 'id2label=["animal", "city"]',
            "data.train": tasks.write_rows(tmp_path / "train.jsonl", rows[:16]),
            "data.valid": tasks.write_rows(tmp_path / "valid.jsonl", rows[16:]),
            "data.sequence-length": 3,
            "train.global-batch": 16,
            "train.micro-batch": 16,
            "train.steps": 8,
            "train.eval-every": 8,
            "optimizer.lr": 5e-5,
            "checkpoint.every": "off",
        },
    )
    assert "lack classifier.weight, classifier.bias, which start at random" in run.train().stdout
    assert run.metrics()[-1]["valid_accuracy"] > 0.9
    assert run.metrics()[-1]["valid_loss"] < 0.5 < run.column("loss")[0]
