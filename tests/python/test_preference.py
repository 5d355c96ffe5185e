"""DPO keeps its reference's scores. test_tuning_sweep.py compares it with TRL."""

import math
import shutil

import pytest

from checkpoint_format import read_reference_scores
from harness import assert_identical, weft
from harness.models import write_model
from harness.preferences import DPO, write_pair_tokenizer, write_pairs


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_pair_tokenizer(tmp_path_factory.mktemp("pair-words"))


@pytest.mark.nccl
def test_dpo_with_adapters_and_dropout_does_not_depend_on_the_layout(
    assert_as_one_rank, tiny_config, tokenizer, tmp_path
):
    write_pairs(tmp_path / "pairs.jsonl", 18)
    settings = {**DPO, "data.train": tmp_path / "pairs.jsonl", "data.tokenizer": tokenizer}
    settings |= {"lora.rank": 3, "lora.dropout": 0.2, "train.steps": 3, "optimizer.lr": 0.02}
    layout = {"parallel.context": 2, "parallel.tensor": 2, "parallel.expert": 2, "memory.zero": 3}
    assert_as_one_rank(tiny_config("mixtral"), layout, 4, settings)


@pytest.mark.nccl
def test_the_reference_outlives_the_starting_model(new_run, tokenizer, tmp_path):
    base = write_model(tmp_path / "base", "llama")
    write_pairs(tmp_path / "pairs.jsonl", 40)
    write_pairs(tmp_path / "valid.jsonl", 5, seed=1)
    settings = {**DPO, "data.train": tmp_path / "pairs.jsonl", "data.tokenizer": tokenizer}
    settings |= {"data.valid": tmp_path / "valid.jsonl", "train.eval-every": 1}
    settings |= {"data.shuffle": True, "train.steps": 4, "train.deterministic": True}
    whole, broken = new_run(base, settings), new_run(base, settings)
    whole.train({"train.steps": 5})
    assert whole.column("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert "scoring" in broken.train({"run.stop-at": 1}).stdout

    # A job that is killed before its first checkpoint has lost only the record that it was writing.
    shutil.rmtree(broken.dir / "checkpoints")
    journal = broken.dir / "reference-scores.bin"
    with journal.open("ab") as file:
        file.write(b"cut off")
    assert "scoring" not in broken.train({"run.stop-at": 2}).stdout

    journal.unlink()
    hidden = base.rename(tmp_path / "hidden")
    assert "scoring" not in broken.train().stdout
    assert broken.column("loss") == whole.column("loss")[:4]
    score = broken.evaluate()
    assert score["reward_margin"] == pytest.approx(
        broken.column("valid_reward_margin")[-1], abs=1e-5
    )

    longer = {"train.steps": 5, "run.allow-change": "train.steps"}
    assert "no reference score" in broken.train(longer, expect=2).stderr
    hidden.rename(base)
    assert "scoring" in broken.train(longer).stdout
    assert_identical(broken.tensors(), whole.tensors())

    weft("export", broken.dir, tmp_path / "tuned")
    exported = broken.evaluate({}, "--model", tmp_path / "tuned", ranks=2)
    assert exported["loss"] == pytest.approx(whole.column("valid_loss")[-1], abs=1e-5)


def test_dpo_goes_on_with_the_adapter_of_a_tuned_run(new_run, tiny_model, tokenizer, tmp_path):
    tuned = new_run(tiny_model("llama"), {"lora.rank": 2, "train.steps": 2, "optimizer.lr": 0.05})
    tuned.train()
    write_pairs(tmp_path / "pairs.jsonl", 6)
    settings = {**DPO, "data.train": tmp_path / "pairs.jsonl", "data.tokenizer": tokenizer}
    run = new_run(tuned.dir, {**settings, "lora.rank": 2, "optimizer.lr": 0})
    run.train()
    assert_identical(run.tensors(), tuned.tensors())
    (frozen,) = tuned.checkpoint().glob("frozen-*")
    assert (run.checkpoint() / frozen.name).samefile(frozen)
    assert len(read_reference_scores(run.checkpoint())) == 6
    branch = new_run(tuned.dir, {**settings, "lora.rank": 2, "run.from": tuned.dir})
    assert "model.path" in branch.train(expect=2).stderr
