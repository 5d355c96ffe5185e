"""train.epochs takes every sample, and ends with a short batch."""

import pytest

from harness import SMOOTH_EPS, assert_same_training, random_tokens, tasks, write_megatron
from harness.models import VOCABULARY
from task_data import CLASSIFIER, LENGTH

ONE_EPOCH = {"train.steps": None, "train.epochs": 1, "optimizer.eps": SMOOTH_EPS}


def windows(prefix, count, length=16):
    return write_megatron(prefix, [random_tokens(count * length + 1, VOCABULARY)])


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("llama", 4, {"parallel.pipeline": 2, "memory.zero": 3}),
        ("gpt2", 4, {"parallel.tensor": 2, "parallel.context": 2, "train.micro-batch": 2}),
        ("mixtral", 2, {"parallel.expert": 2}),
        ("masked", 1, {"train.micro-batch": 2}),
        ("classify", 2, {"train.micro-batch": 2}),
    ],
)
def test_a_short_batch_is_a_batch_of_its_size(
    new_run, tiny_config, task_settings, rows, tmp_path, family, ranks, layout
):
    """Three samples of eight leave whole micro-batches and whole ranks without one."""
    settings = {**task_settings, **ONE_EPOCH, "data.train": windows(tmp_path / "ids", 3, LENGTH)}
    if family == "classify":
        settings["data.train"] = tasks.write_rows(tmp_path / "rows.jsonl", rows[:3])
        model = tiny_config("bert", **CLASSIFIER)
    else:
        model = tiny_config("bert" if family == "masked" else family)
    short, full = (new_run(model, {**settings, "train.global-batch": size}) for size in (8, 3))
    short.train(layout, ranks=ranks)
    full.train()
    assert_same_training(short, full)


def test_an_extended_run_takes_the_samples_that_remain(new_run, tiny_config, tmp_path):
    settings = {**ONE_EPOCH, "data.train": windows(tmp_path / "ids", 9), "train.global-batch": 8}
    run = new_run(tiny_config("llama"), settings)
    estimated = run.command("plan", {}, "--ranks=1", "--json").last_json()["estimated"]
    assert estimated["run_s"] == pytest.approx(2 * estimated["step_s"])
    run.train({"run.stop-at": 1})
    run.train()
    assert "nothing to do" in run.train().stdout
    allowed = {"run.allow-change": "train.epochs, train.steps"}
    run.train({**allowed, "train.epochs": 2})
    run.train({**allowed, "train.steps": 5})
    assert [tokens // 16 for tokens in run.column("tokens")] == [8, 9, 17, 18, 26]


@pytest.mark.parametrize(("begins_with_epochs", "samples"), [(True, 3), (False, 2)])
def test_epochs_take_the_last_text_rows(
    new_run, tiny_config, tmp_path, begins_with_epochs, samples
):
    """Two samples hold eight of the ten rows. A resume cuts the stream as its run began to."""
    rows = tasks.write_rows(tmp_path / "rows.jsonl", [{"text": 3 * c} for c in "abcdefghij"])
    settings = {"data.train": rows, "data.valid": rows, "data.tokenizer": "bytes"}
    settings |= {"train.global-batch": 1, "optimizer.lr": 0, "data.shuffle": True}
    run = new_run(tiny_config("llama", vocab_size=256), {**settings, **ONE_EPOCH})
    run.train({"run.stop-at": 1} | ({} if begins_with_epochs else {"train.steps": 9}))
    log = run.train({"run.allow-change": "train.epochs, train.steps"}).stdout
    assert "another order" not in log
    losses = sorted(run.column("loss"))
    assert len(set(losses)) == len(losses) == samples
    if begins_with_epochs:
        whole = run.evaluate()
        means = [(16 * sum(losses) - 10 * short) / 38 for short in losses]
        assert whole["tokens"] == 38
        assert pytest.approx(whole["loss"], abs=1e-5) in means
