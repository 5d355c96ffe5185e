"""Each validation source's own scores, and multiple choice, against transformers."""

import numpy as np
import pytest
import torch

from harness import random_tokens, reference, tasks, write_megatron
from harness.models import VOCABULARY

LENGTH = 24


def random_text(random, most):
    return "".join(map(chr, random.integers(97, 123, random.integers(1, most))))


def summed_loss(model, context, continuation):
    """Long contexts lose their beginning, as in lm-evaluation-harness."""
    ids = torch.tensor([*context, *continuation][-LENGTH - 1 :])
    with torch.no_grad():
        logits = model(ids[None, :-1]).logits[0, -len(continuation) :]
    return torch.nn.functional.cross_entropy(logits, ids[-len(continuation) :], reduction="sum")


def mean_loss(model, pairs):
    total = sum(summed_loss(model, *pair) for pair in pairs).item()
    return total / sum(len(continuation) for _, continuation in pairs)


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("llama")


@pytest.fixture(scope="module")
def sources(model, tmp_path_factory):
    """The paths of a stream and of rows, with the loss of each, and the loss of both."""
    folder, random = tmp_path_factory.mktemp("sources"), np.random.default_rng(3)
    ids = random_tokens(3 * LENGTH + 5, VOCABULARY).tolist()
    windows = [(ids[at : at + 1], ids[at + 1 :][:LENGTH]) for at in range(0, len(ids), LENGTH)]
    rows = [
        {"prompt": random_text(random, 9), "completion": random_text(random, 9)} for _ in range(40)
    ]
    completions = [(row["prompt"].encode(), row["completion"].encode() + b"\0") for row in rows]
    loaded = reference.load(model)
    losses = {
        str(write_megatron(folder / "stream", [np.array(ids)])): mean_loss(loaded, windows),
        str(tasks.write_rows(folder / "rows.jsonl", rows)): mean_loss(loaded, completions),
    }
    return losses, mean_loss(loaded, windows + completions)


@pytest.fixture(scope="module")
def quiz(model, tmp_path_factory):
    """The path of items with 2 to 6 choices, and their scores."""
    random, loaded = np.random.default_rng(4), reference.load(model)
    items, right, right_norm = [], [], []
    for _ in range(30):
        prompt = random_text(random, LENGTH)
        # A character of two bytes tells characters from bytes and tokens.
        choices = [random_text(random, 5) + "é" * random.integers(3) for _ in range(6)]
        choices = choices[: random.integers(2, 7)]
        label = int(random.integers(len(choices)))
        items.append({"prompt": prompt, "choices": choices, "label": label})
        losses = np.array(
            [summed_loss(loaded, prompt.encode(), f" {one}".encode()).item() for one in choices]
        )
        right.append(losses.argmin() == label)
        right_norm.append((losses / [len(one) for one in choices]).argmin() == label)
    answers = [(i["prompt"].encode(), f" {i['choices'][i['label']]}".encode()) for i in items]
    scores = {
        "loss": mean_loss(loaded, answers),
        "accuracy": np.mean(right),
        "accuracy_norm": np.mean(right_norm),
    }
    assert scores["accuracy"] != scores["accuracy_norm"]
    return str(tasks.write_rows(tmp_path_factory.mktemp("quiz") / "quiz.jsonl", items)), scores


def settings_for(*paths):
    return {
        "data.valid": list(paths),
        "data.tokenizer": "bytes",
        "data.sequence-length": LENGTH,
        "train.global-batch": 3,
        "train.eval-every": 1,
        "optimizer.lr": 0,
    }


def test_each_source_has_its_own_loss(new_run, model, sources):
    losses, overall = sources
    expected = {name: {"loss": pytest.approx(loss, abs=1e-5)} for name, loss in losses.items()}
    run = new_run(model, {**settings_for(*losses), "train.steps": 2})
    run.train(ranks=2)
    assert run.column("valid") == [expected] * 2
    assert run.column("valid_loss") == [pytest.approx(overall, abs=1e-5)] * 2
    assert run.column("epoch") == [3 / (4096 // LENGTH), 6 / (4096 // LENGTH)]
    assert run.evaluate()["sources"] == expected


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        pytest.param(4, {"parallel.pipeline": 2}, marks=pytest.mark.nccl),
        (4, {"parallel.tensor": 2, "parallel.context": 2, "train.micro-batch": 2}),
    ],
)
def test_multiple_choice_is_scored_in_training(new_run, model, sources, quiz, ranks, layout):
    (losses, overall), (path, scores) = sources, quiz
    run = new_run(model, settings_for(path, *losses))
    run.train(layout, ranks=ranks)
    (line,) = run.metrics()
    assert line["valid"][path] == pytest.approx(scores, abs=1e-5)
    assert line["valid_accuracy"] == pytest.approx(scores["accuracy"])
    assert line["valid_loss"] == pytest.approx(overall, abs=1e-5)


def test_multiple_choice_alone_gives_the_loss(new_run, model, quiz):
    path, scores = quiz
    score = new_run(model, settings_for(path)).evaluate()
    assert {name: score[name] for name in scores} == pytest.approx(scores, abs=1e-5)
