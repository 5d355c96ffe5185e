"""Checkpoints share their frozen weights through hard links, and each one is still complete."""

import shutil
import signal

import pytest

from checkpoint_format import read_frozen
from harness import assert_identical, weft
from harness.models import write_model
from preloads import preloading

LORA = {"lora.rank": 3, "optimizer.clip-norm": 0}
SAVING = {**LORA, "train.steps": 4, "checkpoint.every": 1, "checkpoint.keep": 2}


def test_checkpoints_share_the_frozen_weights_and_outlive_the_base(new_run, tmp_path):
    from safetensors.torch import load_file, save_file

    base = write_model(tmp_path / "base", "llama")
    weights = {name: w.bfloat16() for name, w in load_file(base / "model.safetensors").items()}
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    settings = {**LORA, "lora.dropout": 0.1, "train.steps": 5, "checkpoint.every": 1}
    settings |= {"checkpoint.keep": 2, "optimizer.lr": 0.01}
    whole, broken = new_run(base, settings), new_run(base, settings)
    whole.train()
    broken.train({"run.stop-at": 2})
    assert all(".lora_" in name for name in broken.tensors())
    (frozen,) = broken.checkpoint().glob("frozen-*")
    stored = load_file(frozen)
    assert_identical(
        read_frozen(broken.checkpoint()), {name: w.float().numpy() for name, w in weights.items()}
    )
    assert all(
        stored[name].dtype == w.dtype and stored[name].equal(w) for name, w in weights.items()
    )
    inode = frozen.stat().st_ino

    copy = shutil.copytree(broken.checkpoint(), tmp_path / "copy")
    shutil.rmtree(base)
    broken.train()
    assert_identical(broken.tensors(), whole.tensors())
    assert sorted((broken.dir / "checkpoints").iterdir()) == broken.checkpoints()
    assert [(folder / frozen.name).stat().st_ino for folder in broken.checkpoints()] == [inode] * 2
    branch = new_run(base, {**settings, "run.from": copy})
    branch.train()
    assert_identical(branch.tensors(), whole.tensors())

    assert set(weft("inspect", copy, "--check", "--json").last_json()["frozen"]) == set(weights)
    damaged = bytearray((copy / frozen.name).read_bytes())
    damaged[-1] ^= 1
    (copy / frozen.name).unlink()
    (copy / frozen.name).write_bytes(damaged)
    assert "checksum" in weft("export", copy, tmp_path / "out", expect=2).stderr


def test_without_hard_links_each_checkpoint_gets_copies(new_run, one_rank, tiny_config):
    settings = {**SAVING, "checkpoint.shard-size": "40KiB"}
    run, whole = new_run(tiny_config("llama"), settings), one_rank(tiny_config("llama"), settings)
    env = preloading("faulty_disk", FAULTY_NO_LINKS="1")
    run.train({"run.stop-at": 2}, env=env)
    run.train(env=env)
    assert_identical(run.tensors(), whole.tensors())
    assert sorted((run.dir / "checkpoints").iterdir()) == run.checkpoints()
    for checkpoint in run.checkpoints():
        assert [file.stat().st_nlink for file in checkpoint.glob("frozen-*")][:2] == [1, 1]
        assert_identical(read_frozen(checkpoint), read_frozen(whole.checkpoint()))


@pytest.mark.parametrize("killed_in", ["/.linked/", "/.unpublished-"])
def test_a_run_that_is_killed_in_its_first_save_and_then_copied_goes_on(
    new_run, one_rank, tiny_config, killed_in
):
    run, whole = new_run(tiny_config("llama"), SAVING), one_rank(tiny_config("llama"), SAVING)
    env = preloading("faulty_disk", FAULTY_KILL=killed_in)
    run.train(env=env, ranks=None, expect=-signal.SIGKILL)
    assert (run.dir / "checkpoints/.linked").is_dir()
    assert not run.checkpoints()
    run.train({"run.stop-at": 2})

    # A plain copy has no links, and the new checkpoints link to the newest one's files.
    copy = new_run(tiny_config("llama"), SAVING)
    shutil.copytree(run.dir, copy.dir)
    shutil.rmtree(run.dir)
    copy.train()
    assert_identical(copy.tensors(), whole.tensors())
    assert_identical(read_frozen(copy.checkpoint()), read_frozen(whole.checkpoint()))
    assert sorted((copy.dir / "checkpoints").iterdir()) == copy.checkpoints()
    assert {file.stat().st_nlink for file in copy.dir.glob("checkpoints/*/frozen-*")} == {2}
