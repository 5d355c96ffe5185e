"""Packed rows and documents against transformers, which sees each of them on its own."""

import functools
import itertools
import json
import re

import numpy as np
import pytest
import torch

from harness import (
    SMOOTH_EPS,
    assert_same_training,
    assert_tensors_close,
    experts,
    random_tokens,
    tasks,
    write_megatron,
)
from harness.models import DROPOUT, VOCABULARY
from harness.sweep import MESH, covering_cases, possible_cases, ranks_of
from task_data import BERT_DROPOUT, CLASSIFIER

LENGTH = 45
BATCH = 11
END = 0  # The end token of the `bytes` tokenizer.
BALANCE = 0.1
SHAPES = {
    "gpt2": {"n_layer": 8, "n_head": 8},
    "llama": {"num_hidden_layers": 8, "num_attention_heads": 8},
    "mistral": {"sliding_window": 7},
    "mixtral": {},
}


def mesh_pairs_in(case):
    return set(itertools.combinations([(key, case[key]) for key in MESH], 2))


# Every pair of parallel sizes, and then experts, a ring, a window and more ranks than rows.
CASES = [
    *covering_cases(possible_cases(), mesh_pairs_in),
    {"family": "llama", "data": 5, "train.micro-batch": 2, "memory.zero": 3},
    {"family": "mixtral", "data": 2, "parallel.tensor": 2, "parallel.expert": 4},
    {"family": "mixtral", "parallel.context": 3, "parallel.context-mode": "ring"},
    {"family": "mistral", "data": 3, "train.micro-batch": 3},
]
OVER_NCCL = [
    {"family": "llama", "train.micro-batch": 4},
    {"family": "gpt2", "parallel.tensor": 2, "parallel.pipeline": 2, "train.micro-batch": 2},
    {"family": "mixtral", "data": 2, "parallel.context": 2, "parallel.expert": 2},
]


def layout_of(case):
    layout = {key: value for key, value in case.items() if "." in key}
    return {"train.micro-batch": 1, **layout}


def name_of(case):
    return ",".join(f"{key.split('.')[-1]}={value}" for key, value in case.items() if value != 1)


@pytest.fixture(scope="module")
def completions():
    """Of log-normal lengths. One is cut off, and one has no room left for its completion."""
    random = np.random.default_rng(2)

    def text(median):
        return "".join(map(chr, random.integers(97, 123, 1 + int(random.lognormal(median, 0.8)))))

    rows = [{"prompt": text(1.5), "completion": text(1.8)} for _ in range(3 * BATCH)]
    rows[2]["completion"] = "long " * LENGTH
    rows[5]["prompt"] = "longer " * LENGTH
    return rows


@pytest.fixture(scope="module")
def row_settings(completions, tmp_path_factory):
    path = tasks.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", completions)
    return {
        "data.train": path,
        "data.tokenizer": "bytes",
        "data.sequence-length": LENGTH,
        "train.global-batch": BATCH,
        "optimizer.clip-norm": 0,
    }


def sequence_of(row):
    """The inputs, and the label of each."""
    prompt, completion = list(row["prompt"].encode()), [*row["completion"].encode(), END]
    labels = [tasks.IGNORED] * len(prompt) + completion
    return (prompt + completion)[:-1][:LENGTH], labels[1:][:LENGTH]


def one_by_one(folder, sequences):
    """The mean loss and balance loss, and the gradients of their sum."""
    model = experts.load(folder)
    routers = []
    for name, module in model.named_modules():
        if name.endswith(".mlp.gate"):
            module.register_forward_pre_hook(lambda gate, x: routers.append(x[0] @ gate.weight.T))
    logits = torch.cat([model(torch.tensor([ids])).logits[0] for ids, _ in sequences])
    labels = torch.tensor([label for _, labels in sequences for label in labels])
    loss = torch.nn.functional.cross_entropy(logits, labels)
    balance = sum(experts.imbalance(one[None], model.config.num_experts_per_tok) for one in routers)
    balance = torch.as_tensor(BALANCE * balance / len(sequences))
    (loss + balance).backward()
    gradients = experts.as_on_disk(model, {name: p.grad for name, p in model.named_parameters()})
    return experts.Expected(loss.item(), balance.item(), gradients)


def assert_first_step(run, expected):
    line = run.metrics()[0]
    assert line["loss"] == pytest.approx(expected.loss, abs=1e-5)
    assert line.get("balance_loss", 0) == pytest.approx(expected.balance_loss, rel=1e-5)
    assert_tensors_close(run.gradients(), expected.gradients)


@pytest.fixture(scope="module")
def expected(completions):
    sequences = [sequence_of(row) for row in completions[:BATCH]]
    return functools.cache(lambda model: one_by_one(model, sequences))


@pytest.mark.parametrize(
    "case",
    [*CASES, *(pytest.param(case, marks=pytest.mark.nccl) for case in OVER_NCCL)],
    ids=name_of,
)
def test_packs_equal_the_rows_one_by_one(new_run, tiny_model, row_settings, expected, case):
    family = case["family"]
    model = tiny_model(family, **SHAPES[family])
    run = new_run(model, {**row_settings, "moe.balance-loss": BALANCE if "x" in family else None})
    assert "packs of up to" in run.train(layout_of(case), ranks=ranks_of(case)).stdout
    assert_first_step(run, expected(model))


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_dropout_does_not_depend_on_the_packing(
    new_run, tiny_config, row_settings, classify, family
):
    """With three rows on three ranks, each pack holds one row. The last step has an empty rank."""
    if family == "bert":
        model, settings = tiny_config("bert", **BERT_DROPOUT, **CLASSIFIER), classify
    else:
        model, settings = tiny_config("gpt2", **DROPOUT), row_settings
    length = {"train.steps": None, "train.epochs": 0.33, "optimizer.eps": SMOOTH_EPS}
    alone, together = (
        new_run(model, {**settings, **length, "train.global-batch": 3}) for _ in "12"
    )
    alone.train({"train.micro-batch": 1}, ranks=3)
    together.train({"train.micro-batch": 3, "parallel.context": 2}, ranks=2)
    assert_same_training(together, alone)


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("llama", 1, {"train.precision": "fp8", "model.set": "intermediate_size=64"}),
        ("gpt2", 2, {"parallel.pipeline": 2, "parallel.virtual-stages": 2}),
        ("mixtral", 2, {"parallel.expert": 2, "memory.zero": 3}),
    ],
)
def test_trimmed_packs_fit_the_reserved_memory(
    new_run, tiny_config, row_settings, family, ranks, layout
):
    settings = {
        "data.sequence-length": 48,
        "data.shuffle": True,
        "train.steps": 12,
        "train.micro-batch": 2,
        **layout,
    }
    run = new_run(tiny_config(family, **SHAPES[family]), {**row_settings, **settings})
    summary = run.train({"checkpoint.every": "off"}, ranks=ranks).stdout
    number, unit = re.search(r"^device +(\S+) ([KM])iB", summary, re.MULTILINE).groups()
    reserved = float(number) * {"K": 2**10, "M": 2**20}[unit]
    assert max(run.column("device_bytes")) <= 1.005 * reserved  # It is printed to three digits.


def test_fp8_takes_rows_of_any_full_length(new_run, tiny_config, row_settings):
    """As a stream, 45 tokens would be refused. A pack is rounded up."""
    settings = {**row_settings, "train.precision": "fp8", "data.valid": row_settings["data.train"]}
    run = new_run(tiny_config("llama", intermediate_size=64), settings)
    run.train({"train.eval-every": 1})
    assert run.evaluate()["loss"] == pytest.approx(run.column("valid_loss")[0], abs=0.01)


def test_a_plan_takes_the_lengths_of_tokenised_rows(new_run, tiny_config, row_settings):
    settings = {**row_settings, "data.sequence-length": 128, "train.steps": 10}
    run = new_run(tiny_config("llama"), settings)
    unread = run.command("plan", {}, "--ranks=1").stdout
    assert "packs of up to" in unread
    assert "weft show-data" in unread
    shown = run.command("show-data", {}, "--json", f"--samples={3 * BATCH}").stdout
    mean = np.mean([len(json.loads(line)["ids"]) - 1 for line in shown.splitlines()])
    estimated = run.command("plan", {}, "--ranks=1", "--json").last_json()["estimated"]
    rows = estimated["rows"]
    assert rows["step_s"] < estimated["step_s"]
    assert rows["step_s"] * rows["tokens_per_s"] == pytest.approx(BATCH * round(mean))
    assert estimated["run_s"] == pytest.approx(10 * rows["step_s"])


def test_streams_on_ranks_that_divide_nothing(assert_as_one_rank, tiny_config):
    model = tiny_config("gpt2", **DROPOUT)
    assert_as_one_rank(model, {"train.micro-batch": 2}, 3, {"train.global-batch": 7})
    assert_as_one_rank(model, {"memory.zero": 2}, 3, {"train.global-batch": 2})


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    """Three windows. Documents end at a window's first and last token, and twice in a row."""
    ids = random_tokens(3 * LENGTH + 1, VOCABULARY - 3)
    ids[[0, 17, 18, LENGTH - 1, LENGTH + 30]] = 256  # config.json's eos_token_id.
    return ids, write_megatron(tmp_path_factory.mktemp("documents") / "stream", [ids])


def document_settings(prefix):
    return {
        "data.train": prefix,
        "data.valid": prefix,
        "data.document-mask": True,
        "data.sequence-length": LENGTH,
        "train.global-batch": 3,
        "optimizer.clip-norm": 0,
    }


@pytest.mark.nccl
def test_document_masks_part_a_stream(new_run, tiny_model, documents):
    ids, prefix = documents
    starts = sorted({*range(0, len(ids), LENGTH), *(np.flatnonzero(ids[:-1] == 256) + 1)})
    sequences = [
        (ids[first:end].tolist(), ids[first + 1 : end + 1].tolist())
        for first, end in itertools.pairwise(starts)
    ]
    model = tiny_model("gpt2")
    run = new_run(model, {**document_settings(prefix), "optimizer.lr": 0, "train.eval-every": 1})
    run.train({"parallel.context": 2, "train.micro-batch": 2}, ranks=2)
    expected = one_by_one(model, sequences)
    assert_first_step(run, expected)
    assert run.column("valid_loss") == [pytest.approx(expected.loss, abs=1e-5)]
    refusal = run.train({"data.document-mask": False, "train.steps": 2}, expect=2)
    assert "data.document-mask" in refusal.stderr


def test_documents_keep_their_dropout_in_any_layout(assert_as_one_rank, tiny_config, documents):
    model, settings = tiny_config("gpt2", **DROPOUT), document_settings(documents[1])
    assert_as_one_rank(model, {"train.micro-batch": 1}, 2, settings)
