"""What a checkpoint holds, and the ways to go on from one."""

import json
import os
import re
import shutil

import h5py
import numpy as np
import pytest

from checkpoint_format import read_checked
from harness import (
    SMOOTH_EPS,
    assert_identical,
    assert_same_training,
    random_tokens,
    weft,
    write_megatron,
)
from harness.models import VOCABULARY

SETTINGS = {
    "train.steps": 4,
    "data.shuffle": True,
    "optimizer.eps": SMOOTH_EPS,
    "optimizer.schedule": "cosine",
    "checkpoint.every": 2,
    "checkpoint.shard-size": "100KiB",
}


@pytest.fixture
def unbroken(one_rank, tiny_config):
    return one_rank(tiny_config("llama"), SETTINGS)


def test_h5py_shows_whole_tensors_after_a_move(unbroken, tmp_path):
    moved = shutil.copytree(unbroken.checkpoint(), tmp_path / "else where")
    tensors = read_checked(moved)
    shards = list(moved.glob("shard-*.h5"))
    assert len(shards) > 3
    assert max(shard.stat().st_size for shard in shards) <= 100 * 1024
    with h5py.File(moved / "index.h5") as index:
        assert_identical({name: index[name][()] for name in tensors}, tensors)
        name = "model/model.embed_tokens.weight"
        assert index[name].shape == (VOCABULARY, 32)
        assert np.array_equal(index[name][250:, 3:9], tensors[name][250:, 3:9])
        assert [index.attrs[key] for key in ("format_version", "step", "updates")] == [2, 4, 4]
        assert json.loads(index["config.json"][()].tobytes())["model_type"] == "llama"
        assert index["deck.ini"][()].tobytes() == (unbroken.dir / "deck.ini").read_bytes()
        assert index["settings"].attrs["train.steps"] == "4"


def test_inspect(unbroken, tiny_config, tmp_path):
    shapes = {name: list(tensor.shape) for name, tensor in unbroken.tensors().items()}
    parameters = sum(tensor.size for tensor in unbroken.tensors().values())
    report = weft("inspect", unbroken.dir, "--json", "--check").last_json()
    assert report["tensors"] == shapes
    assert (report["step"], report["parameters"], report["checked"]) == (4, parameters, True)
    assert report["bytes"] == sum(file.stat().st_size for file in unbroken.checkpoint().iterdir())
    assert f"{parameters:,} parameters" in weft("inspect", unbroken.checkpoint(2)).stdout

    weft("export", unbroken.dir, tmp_path / "hub")
    assert weft("inspect", tmp_path / "hub", "--json", "--check").last_json()["tensors"] == shapes
    assert weft("inspect", tiny_config("llama"), "--json").last_json()["tensors"] == shapes
    assert "nowhere" in weft("inspect", tmp_path / "nowhere", expect=2).stderr


def test_an_asynchronous_save_is_complete_on_exit(new_run, tiny_config):
    run = new_run(tiny_config("llama"), {**SETTINGS, "checkpoint.every": 1, "checkpoint.keep": 1})
    run.train({"checkpoint.async": True, "run.stop-at": 3}, ranks=2)
    assert [path.name for path in (run.dir / "checkpoints").iterdir()] == ["step-00000003"]
    weft("inspect", run.checkpoint(3), "--check")


def test_another_layout_resumes(new_run, tiny_config, unbroken):
    run = new_run(tiny_config("llama"), SETTINGS)
    run.train({"memory.zero": 3, "run.stop-at": 2}, ranks=4)
    run.train({"parallel.tensor": 2, "checkpoint.async": False}, ranks=2)
    assert_same_training(run, unbroken)


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [({"train.precision": "fp16"}, 1), ({"memory.zero": 3, "memory.placement": "host"}, 2)],
)
def test_a_checkpoint_can_be_restored_in_the_middle_of_a_run(new_run, tiny_config, layout, ranks):
    run = new_run(tiny_config("llama"), {**SETTINGS, **layout, "optimizer.schedule": "constant"})
    run.train({"run.stop-at": 2}, ranks=ranks)
    printed = weft(run.deck, program="restore_check", ranks=ranks).stdout.splitlines()
    run.train(ranks=ranks)
    later_steps = [[line["loss"], line["grad_norm"]] for line in run.metrics()[2:]]
    assert [list(map(float, line.split())) for line in printed] == 2 * later_steps


def test_a_branch_with_no_change_equals_its_parent(new_run, tiny_config, unbroken):
    branch = new_run(tiny_config("llama"), {**SETTINGS, "run.from": unbroken.checkpoint(2)})
    branch.train({"run.stop-at": 3})
    branch.train()
    assert branch.column("step") == [3, 4]
    assert branch.column("loss") == unbroken.column("loss")[2:]
    assert_identical(read_checked(branch.checkpoint()), read_checked(unbroken.checkpoint()))


def test_a_changed_key_must_be_allowed(new_run, tiny_config, unbroken):
    run = new_run(tiny_config("llama"), SETTINGS)
    run.train({"run.stop-at": 2})
    changes = {"optimizer.lr": 0.002, "optimizer.beta2": 0.9}
    refusal = run.train({**changes, "run.allow-change": "optimizer.lr"}, ranks=2, expect=2).stderr
    assert refusal.count("optimizer.beta2: 0.95 -> 0.9") == 1
    assert run.column("step") == [1, 2]

    log = run.train({**changes, "run.allow-change": list(changes), "run.stop-at": 3}).stdout
    assert "optimizer.lr: 0.001 -> 0.002" in log
    assert all(f"{lr:.6g}" in log for lr in run.column("lr")[1:])
    assert run.column("lr")[2] == pytest.approx(2 * unbroken.column("lr")[2])
    run.train(changes)


def test_a_changed_data_file_must_be_allowed(new_run, tiny_config, tmp_path):
    tokens = random_tokens(2049, VOCABULARY)
    prefix = write_megatron(tmp_path / "web", [tokens])
    run = new_run(tiny_config("llama"), {**SETTINGS, "data.train": prefix})
    run.train({"run.stop-at": 2})
    other = write_megatron(tmp_path / "code", [tokens[:999]])
    refusal = run.train({"data.train": other}, expect=2).stderr
    assert re.search(r"data.train code: \(none\) -> \w+\n  data.train web: \w+ -> \(none", refusal)

    (tmp_path / "moved").mkdir()
    moved = write_megatron(tmp_path / "moved/web", [tokens])
    run.train({"data.train": moved, "run.stop-at": 3})

    write_megatron(prefix, [tokens[::-1]])
    assert "data.train web" in run.train(expect=2).stderr
    run.train({"run.allow-change": "data.train"})
    assert run.column("step") == [1, 2, 3, 4]


@pytest.mark.skipif(not os.environ.get("WEFT_LARGE"), reason="set WEFT_LARGE=1; needs 16 GiB")
def test_one_rank_saves_and_loads_a_tensor_of_over_2_gib(new_run, tiny_config):
    model = tiny_config("gpt2", n_positions=21_000_000)
    settings = {"train.steps": 2, "optimizer.name": "sgd", "optimizer.weight-decay": 0}
    run = new_run(model, {**settings, "checkpoint.async": False})
    run.train({"run.stop-at": 1}, timeout=900)
    run.train(timeout=900)
    tails = []
    for step in (1, 2):
        with h5py.File(run.checkpoint(step) / "index.h5") as index:
            positions = index["model/transformer.wpe.weight"]
            assert positions.nbytes > 2.5 * 2**30
            tails.append(positions[-1000:])
    assert tails[0].std() == pytest.approx(0.1, rel=0.05)
    assert np.array_equal(*tails)
    shutil.rmtree(run.dir)
