"""Fixtures with data and settings for the masked and classify tasks. conftest.py loads them."""

import pytest

from harness import random_tokens, tasks, write_megatron
from harness.models import VOCABULARY

LENGTH = 15  # Two ranks then share the rows of one sample unevenly.
BATCH = 6
RATE = 0.3
CLASSIFIER = {"architectures": ("BertForSequenceClassification",), "num_labels": 3}
BERT_DROPOUT = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2}


@pytest.fixture(scope="session")
def rows():
    return tasks.labelled_rows(23)


@pytest.fixture(scope="session")
def stream():
    """Its last sample is short."""
    ids = random_tokens(20 * LENGTH + 7, VOCABULARY)
    ids[3] = 0  # [PAD], whose embedding gets no gradient from being looked up.
    return ids


@pytest.fixture(scope="session")
def task_settings(words):
    return {
        "data.tokenizer": words,
        "data.sequence-length": LENGTH,
        "train.global-batch": BATCH,
        "optimizer.clip-norm": 0,
    }


@pytest.fixture(scope="session")
def classify(task_settings, rows, tmp_path_factory):
    path = tasks.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows)
    return {**task_settings, "data.train": path, "data.valid": path}


@pytest.fixture(scope="session")
def masked(task_settings, stream, tmp_path_factory):
    prefix = write_megatron(tmp_path_factory.mktemp("stream") / "stream", [stream])
    return {**task_settings, "data.train": prefix, "data.valid": prefix, "data.mask-rate": RATE}
