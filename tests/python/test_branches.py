"""Branches: the checkpoint that wsd keeps for one, and a deck that starts from it."""

import pytest

from harness import tasks

WSD = {
    "train.steps": 4,
    "optimizer.schedule": "wsd",
    "optimizer.decay-steps": 2,
    "checkpoint.every": 1,
    "checkpoint.keep": 1,
}


@pytest.mark.parametrize("interrupted", [False, True])
def test_the_step_before_the_decay_is_kept(new_run, tiny_config, classify, tmp_path, interrupted):
    texts = tasks.write_rows(tmp_path / "texts.jsonl", [{"text": "w5", "label": 0}] * 8)
    one_token_type = {"model.task": "classify", "model.set": ["num_labels=3", "type_vocab_size=1"]}
    run = new_run(tiny_config("bert"), {**classify, **WSD, **one_token_type, "data.train": texts})
    if interrupted:
        # Only data.valid has pairs of texts, which is found when it is first scored.
        assert "type_vocab_size" in run.train({"train.eval-every": 2}, expect=2).stderr
        assert run.checkpoints() == [run.checkpoint(2)]
    run.train()
    assert run.checkpoints() == [run.checkpoint(2), run.checkpoint(4)]


def test_run_from_needs_no_model_path(new_run, tiny_config):
    config = tiny_config("llama")
    parent = new_run(config, WSD)
    parent.train()
    branch = new_run(None, {**WSD, "run.from": parent.checkpoint(2)})
    branch.command("verify")
    branch.train({"run.stop-at": 3})
    # It remembers its parent's model, so naming that is no change.
    branch.train({"model.path": config})
    assert branch.column("loss") == parent.column("loss")[2:]
    assert "model.path is not set" in new_run(None).train(expect=2).stderr
