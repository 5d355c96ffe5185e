"""Which checkpoints and which lines of metrics a run keeps."""

import json
import shutil

import pytest

from endless_runs import step_of
from harness import weft, write_deck, write_megatron

EACH_STEP = {"train.steps": 100, "checkpoint.every": 1}


def steps_of(run):
    return [step_of(checkpoint) for checkpoint in run.checkpoints()]


@pytest.mark.parametrize("validates", [False, True])
def test_a_run_that_diverges_keeps_its_good_checkpoint(new_run, tiny_config, tokens, validates):
    settings = {"train.steps": 100, "checkpoint.every": 2}
    if validates:
        settings |= {"data.valid": tokens, "train.eval-every": 2, "train.eval-samples": 8}
    run = new_run(tiny_config("llama"), settings)
    run.train({"run.stop-at": 12})
    assert len(steps_of(run)) <= 3 + validates

    wild = {"optimizer.lr": 3, "run.allow-change": "optimizer.lr"}
    assert "The loss has risen since step 13" in run.train({**wild, "run.stop-at": 20}).stdout
    run.train({**wild, "run.stop-at": 26})
    assert min(run.column("loss")[13:]) > 1.2 * max(run.column("loss")[:13])
    scores = [(line["valid_loss"], line["step"]) for line in run.metrics() if "valid_loss" in line]
    best = {min(scores)[1]} if validates else set()
    assert set(steps_of(run)) == best | {12, 22, 24, 26}


def test_each_validation_set_has_its_own_best(new_run, tiny_config, tmp_path):
    """The model learns the easy set, and so gets worse at the hard one with every step."""
    easy, valid = (write_megatron(tmp_path / name, [[1] * 200]) for name in ("train", "valid"))
    settings = {**EACH_STEP, "data.train": easy, "train.eval-every": 1, "checkpoint.keep": 1}
    run = new_run(tiny_config("llama"), {**settings, "optimizer.lr": 0.01})
    run.train({"data.valid": valid, "run.stop-at": 4})
    write_megatron(valid, [[2] * 200])
    run.train({"data.valid": valid, "run.stop-at": 9})
    losses = run.column("valid_loss")
    best = 1 + losses.index(min(losses[4:]))
    assert losses[3] < losses[best - 1] < losses[8]
    assert steps_of(run) == [4, best, 9]


def test_a_save_by_the_clock_is_judged_by_the_next_validation(new_run, tiny_config, tmp_path):
    easy, hard = (write_megatron(tmp_path / f"all-{id_}", [[id_] * 200]) for id_ in (1, 2))
    settings = {"data.train": easy, "data.valid": hard, "train.eval-every": 2, "train.steps": 9}
    run = new_run(tiny_config("llama"), {**settings, "optimizer.lr": 0.01, "checkpoint.keep": 1})
    for step in (1, 3, 5, 7):
        run.train({"run.stop-at": step})
    _, best = min((line["valid_loss"], line["step"]) for line in run.metrics()[1::2])
    assert steps_of(run) == [best - 1, 7]


@pytest.mark.parametrize("in_deck", [None, 2])
def test_what_was_kept_stays_until_the_key_is_lowered(new_run, tiny_config, in_deck):
    run = new_run(tiny_config("llama"), {**EACH_STEP, "checkpoint.keep": in_deck})
    run.train({"checkpoint.keep": 100, "run.stop-at": 5})
    assert "checkpoint.keep stays at 100" in run.train({"run.stop-at": 6}).stdout
    weft("train", run.dir / "deck.ini", "--run.stop-at=7")
    run.train({"run.stop-at": 8})
    assert steps_of(run) == [1, 2, 3, 4, 5, 6, 7, 8]

    if in_deck:
        write_deck(run.deck, {**run.settings, "checkpoint.keep": 3})
    run.train({"run.stop-at": 9, "checkpoint.keep": None if in_deck else 3})
    assert steps_of(run) == [7, 8, 9]


def test_a_milestone_outlasts_its_key(new_run, tiny_config):
    run = new_run(tiny_config("llama"), EACH_STEP)
    run.train({"run.stop-at": 3})
    run.train({"run.stop-at": 4, "checkpoint.keep-every": 2})
    run.train({"run.stop-at": 9})
    assert steps_of(run) == [2, 4, 7, 8, 9]


def test_a_write_protected_checkpoint_can_become_a_milestone(new_run, tiny_config):
    run = new_run(tiny_config("llama"), EACH_STEP)
    run.train({"run.stop-at": 2})
    run.checkpoint(2).chmod(0o555)
    run.train({"run.stop-at": 3, "checkpoint.keep-every": 2})
    assert not (run.checkpoint(2) / "keep").exists()


def test_a_branch_credits_no_validation_to_its_parent(new_run, tiny_config, tokens):
    settings = {"data.valid": tokens, "train.eval-every": 2, "train.steps": 9}
    parent = new_run(tiny_config("llama"), settings)
    parent.train({"run.stop-at": 1})
    branch = new_run(tiny_config("llama"), {**settings, "run.from": parent.dir})
    branch.train({"run.stop-at": 3})
    assert b'"next ' not in (branch.checkpoint(3) / "index.h5").read_bytes()
    branch.train({"run.stop-at": 5})
    assert b'"next ' in (branch.checkpoint(5) / "index.h5").read_bytes()


def test_pruning_spares_the_users_files_and_a_write_protected_checkpoint(new_run, tiny_config):
    run = new_run(tiny_config("llama"), EACH_STEP)
    run.train({"run.stop-at": 2})
    (run.checkpoint(1) / "scores.json").write_text("hours of work")
    run.checkpoint(2).chmod(0o555)
    run.train({"run.stop-at": 6})
    assert steps_of(run) == [2, 4, 5, 6]
    (kept,) = run.dir.glob("checkpoints/files-of-step-00000001/*")
    assert kept.read_text() == "hours of work"


def test_no_line_of_metrics_is_lost(new_run, tiny_config, tmp_path):
    run = new_run(tiny_config("llama"), {"train.steps": 14, "checkpoint.every": 10})
    run.train({"run.stop-at": 12})
    shutil.rmtree(run.checkpoint(12))
    lines = run.metrics()
    lines[1]["step"] = 9
    (run.dir / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert "left out 1 damaged line" in weft("report", run.dir, cwd=tmp_path).stderr

    run.train()
    assert run.metrics()[:9] == [lines[0], *lines[2:10]]
    assert run.column("step")[9:] == [11, 12, 13, 14]
    dropped = (run.dir / "metrics-dropped.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in dropped] == [lines[1], *lines[10:]]
