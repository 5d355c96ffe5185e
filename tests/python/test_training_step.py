"""Loss weighting, empty steps, tied weights and replayed dropout."""

import json

import numpy as np
import pytest

from harness import assert_identical, assert_tensors_close
from harness.models import DROPOUT
from harness.tasks import IGNORED

END = 256
COMPLETIONS = {
    "data.tokenizer": "bytes",
    "data.eos": END,
    "data.sequence-length": 128,
    "train.global-batch": 2,
    "optimizer.clip-norm": 0,
}
SHORT = ("Say less: ", "ten bytes.")
LONG = ("Say more: ", "a hundred bytes go here. " * 4)


def write_rows(folder, rows):
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps({"prompt": p, "completion": c}) + "\n" for p, c in rows))
    return path


def as_batch(rows):
    import torch

    inputs, labels = torch.zeros(len(rows), 128).long(), torch.full((len(rows), 128), IGNORED)
    for row, (prompt, completion) in enumerate(rows):
        ids = torch.tensor([*(prompt + completion).encode(), END])
        inputs[row, : len(ids) - 1] = ids[:-1]
        labels[row, len(prompt) - 1 : len(ids) - 1] = ids[len(prompt) :]
    return inputs, labels


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        ({"train.micro-batch": 1}, 1),
        ({"train.micro-batch": 2}, 1),
        ({}, 2),
        ({"parallel.context": 2, "parallel.pipeline": 2}, 4),
        ({"parallel.tensor": 2, "train.micro-batch": 2, "memory.recompute": "full"}, 2),
        ({"parallel.tensor": 2, "memory.zero": 3, "memory.placement": "host"}, 4),
    ],
)
def test_every_labelled_token_weighs_the_same(new_run, tiny_model, tmp_path, layout, ranks):
    from harness import reference

    rows = [SHORT, LONG]
    model = tiny_model("llama", pad_token_id=END)  # Yet the end token is scored.
    run = new_run(model, {**COMPLETIONS, "data.train": write_rows(tmp_path, rows)})
    expected = reference.train(run, batches=[as_batch(rows)])
    run.train(layout, ranks=ranks)
    assert run.column("loss") == pytest.approx(expected.losses, abs=1e-5)
    assert_tensors_close(run.gradients(), expected.gradients)


def test_a_step_without_labels_leaves_the_weights_finite(new_run, tiny_config, tmp_path):
    cut_off = ("x" * 200, "never seen")
    rows = write_rows(tmp_path, [SHORT, LONG, cut_off, cut_off, LONG, SHORT])
    run = new_run(tiny_config("llama"), {**COMPLETIONS, "data.train": rows, "train.steps": 3})
    result = run.train(ranks=2)
    assert "data.sequence-length" in result.output
    assert run.column("grad_norm")[1] == 0
    assert run.column("loss")[2] < run.column("loss")[0]
    for group in ("model", "optimizer/exp_avg", "optimizer/exp_avg_sq"):
        assert all(np.isfinite(tensor).all() for tensor in run.tensors(group).values())


@pytest.mark.parametrize("unreached", [[], [SHORT]], ids=["all rows", "all rows that are reached"])
def test_a_run_in_which_every_prompt_fills_the_sequence_is_refused(
    new_run, tiny_config, tmp_path, unreached
):
    rows = write_rows(tmp_path, [("x" * 200, "never seen")] * 4 + unreached)
    run = new_run(tiny_config("llama"), {**COMPLETIONS, "data.train": rows, "train.steps": 2})
    assert "fills data.sequence-length" in run.train(expect=2).stderr
    assert not run.checkpoints()


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_matrix_tied_across_stages_enters_the_norm_once(assert_as_one_rank, tiny_model, ranks):
    model = tiny_model("llama", tie_word_embeddings=True)
    run = assert_as_one_rank(model, {"parallel.pipeline": 2}, ranks, {"optimizer.clip-norm": 0.1})
    assert min(run.column("grad_norm")) > 0.1


@pytest.mark.parametrize("recompute", ["selective", "full"])
@pytest.mark.parametrize(
    ("family", "dropout"), [("gpt2", DROPOUT), ("llama", {"attention_dropout": 0.1})]
)
def test_a_replay_draws_the_same_masks(one_rank, tiny_config, family, dropout, recompute):
    model, settings = tiny_config(family, **dropout), {"train.deterministic": True}
    replayed = one_rank(model, {**settings, "memory.recompute": recompute})
    assert_identical(replayed.gradients(), one_rank(model, settings).gradients())


@pytest.mark.parametrize("place", DROPOUT)
def test_dropout_acts_and_draws_new_masks_each_step(one_rank, tiny_config, tmp_path, place):
    same_sample = tmp_path / "same.txt"
    same_sample.write_text("sixteen bytes. \n" * 20)
    settings = {
        "data.train": same_sample,
        "data.tokenizer": "bytes",
        "optimizer.lr": 0,
        "train.steps": 2,
    }
    losses = one_rank(tiny_config("gpt2", **{place: 0.3}), settings).column("loss")
    assert abs(losses[0] - losses[1]) > 1e-4


def test_a_config_for_another_task_is_refused_unless_the_deck_names_the_task(new_run, tiny_config):
    run = new_run(tiny_config("llama", architectures=("LlamaForTokenClassification",)))
    assert "LlamaForTokenClassification" in run.train(expect=2).stderr
    run.train({"model.task": "causal"})
    assert run.column("step") == [1]
