"""Checkpoints on a file system that nodes share, as tests/support/network_disk.c models it."""

import contextlib
import errno
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pytest

from checkpoint_format import read_checked
from harness import assert_identical, finish, is_cuda_build, start
from harness.launch import EXECUTABLE, environment
from preloads import preloading
from slurm_cluster import SlurmCluster, why_unavailable

PAGE = 64 * 1024
MIB = 2**20
SETTINGS = {"train.steps": 9, "checkpoint.every": 1, "checkpoint.shard-size": "300KiB"}


class Call(NamedTuple):
    rank: int
    name: str
    inode: int
    offset: int
    size: int
    path: str


@pytest.fixture(scope="module")
def network_disk():
    return preloading("network_disk")


@pytest.fixture(scope="module")
def two_steps(new_run, tiny_config):
    run = new_run(tiny_config("llama"), SETTINGS)
    run.train({"run.stop-at": 2})
    return run


@pytest.fixture
def run(new_run, tiny_config, two_steps):
    """A run of its own with the checkpoints of steps 1 and 2."""
    copy = new_run(tiny_config("llama"), SETTINGS)
    shutil.copytree(two_steps.dir, copy.dir)
    return copy


def logged_calls(folder):
    calls = []
    for log in folder.iterdir():
        for line in log.read_text().splitlines():
            name, inode, offset, size, path = line.split(" ", 4)
            calls.append(Call(int(log.name), name, int(inode), int(offset), int(size), path))
    return calls


def writers_of_pages(calls):
    writers = defaultdict(set)
    for call in calls:
        if call.name == "write":
            for page in range(call.offset // PAGE, (call.offset + call.size - 1) // PAGE + 1):
                writers[call.inode, page].add(call.rank)
    return writers


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names_in(run):
    return sorted(path.name for path in (run.dir / "checkpoints").iterdir())


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"memory.zero": 3}),
        ("gpt2", {"parallel.tensor": 2, "checkpoint.async": False}),
        ("llama", {"parallel.pipeline": 2}),
        ("mixtral", {"parallel.expert": 2}),
    ],
)
def test_each_page_has_one_writer(new_run, tiny_config, network_disk, tmp_path, family, layout):
    run = new_run(tiny_config(family), {**SETTINGS, "run.stop-at": 1, **layout})
    run.train(ranks=2, env={**network_disk, "DISK_LOG": str(tmp_path)})
    calls = logged_calls(tmp_path)
    writers = writers_of_pages(calls)
    # Rank 0 writes an empty file under a draft name, and parallel HDF5 then writes its header.
    headers = [call for call in calls if call.name == "write" and "-shard-" in call.path]
    assert len(headers) > len({call.inode for call in headers})
    assert {tuple(ranks) for ranks in writers.values()} == {(0,), (1,)}
    files = list(run.checkpoint().iterdir())
    assert len(writers) == sum(-(-file.stat().st_size // PAGE) for file in files)

    tensors = read_checked(run.checkpoint())
    with h5py.File(run.checkpoint() / "index.h5") as index:
        assert_identical({name: index[name][()] for name in tensors}, tensors)


def test_every_other_file_has_one_writer(new_run, tiny_config, network_disk, tmp_path):
    run = new_run(tiny_config("llama"), {"data.tokenizer": "bytes", "run.profile": True})
    for name in "ab":
        (run.folder / f"{name}.txt").write_text(f"Some text about {name}. " * 100)
    data = {"data.train": run.folder / "*.txt", "data.cache": run.folder / "cache"}
    env = {**network_disk, "DISK_LOG": str(tmp_path), "DISK_ROOT": str(run.folder)}
    run.train(data, ranks=2, env=env)
    writes = [call for call in logged_calls(tmp_path) if call.name == "write"]
    others = [call for call in writes if "/shard-" not in call.path]
    # The ranks share the files to tokenise among them.
    assert {call.rank for call in others if "/cache/" not in call.path} == {0}
    writers = {(call.inode, call.rank) for call in others}
    assert len(writers) == len({call.inode for call in others})
    files = [path for path in [*run.dir.rglob("*"), *run.folder.glob("cache/*")] if path.is_file()]
    assert any(path.suffix == ".tokens" for path in files)
    assert {path.stat().st_ino for path in files} <= {call.inode for call in writes}


def test_a_save_makes_few_files_and_large_writes(new_run, tiny_config, network_disk, tmp_path):
    model = tiny_config("llama", hidden_size=256, intermediate_size=2048)
    settings = {"parallel.tensor": 2, "checkpoint.shard-size": "16MiB"}
    run = new_run(model, settings)
    # Open MPI cannot use its `sm` component across nodes, and then falls back to lock files.
    env = {**network_disk, "DISK_LOG": str(tmp_path), "OMPI_MCA_sharedfp": "^sm"}
    run.train(ranks=2, env=env)
    calls = logged_calls(tmp_path)
    shards = list(run.checkpoint().glob("shard-*"))
    assert len(shards) == 3
    assert len([call for call in calls if call.name == "create"]) == len(shards) + 1
    assert [(call.offset, call.size) for call in calls if call.name == "stripe"] == [(4, 4 * MIB)]

    writes = [call for call in calls if call.name == "write" and "/shard-" in call.path]
    assert np.mean([call.size for call in writes]) > 2 * MIB
    shares = [sum(call.size for call in writes if call.rank == rank) for rank in (0, 1)]
    assert min(shares) > 0.4 * sum(shares)

    # The save is read back past the page cache, and mostly by the rank that did not write it.
    writers = writers_of_pages(calls)
    uncached, by_the_other = set(), []
    for call in calls:
        if call.name == "uncache":
            uncached.add((call.rank, call.inode))
        if call.name == "read" and "/step-" in call.path and call.offset > 0:
            assert (call.rank, call.inode) in uncached
            middle = (call.offset + call.size // 2) // PAGE
            by_the_other.append(call.size * (writers[call.inode, middle] != {call.rank}))
    assert sum(by_the_other) > 0.8 * sum(shares)


def test_two_nodes_save_without_lock_files(new_run, tiny_config, network_disk, tmp_path):
    """Open MPI chooses other components for a file when its ranks span several nodes."""
    if reason := why_unavailable() or (is_cuda_build() and "needs a CPU build"):
        pytest.skip(reason)
    run = new_run(tiny_config("llama"), {**SETTINGS, "run.stop-at": 1, "parallel.tensor": 2})
    disk = [f"{name}={value}" for name, value in {**network_disk, "DISK_LOG": tmp_path}.items()]
    srun = ["srun", "--mpi=pmix", "--nodes=2", "--ntasks-per-node=2"]
    with (
        tempfile.TemporaryDirectory(prefix="weft-slurm-") as folder,
        contextlib.closing(SlurmCluster(Path(folder), environment())) as slurm,
    ):
        slurm.run(*srun, "env", *disk, EXECUTABLE, "train", run.deck)
    calls = logged_calls(tmp_path)
    assert {tuple(ranks) for ranks in writers_of_pages(calls).values()} == {(0,), (1,), (2,), (3,)}
    assert sum(call.name == "create" for call in calls) == len(list(run.checkpoint().iterdir()))
    read_checked(run.checkpoint())


def test_a_corrupted_first_save_is_noticed_before_anything_is_pruned(run, network_disk):
    before = contents(run.dir / "checkpoints")
    env = {**network_disk, "DISK_CORRUPTS": "1"}
    result = run.train({"checkpoint.keep": 1}, ranks=2, env=env, expect=1)
    assert result.stderr.count("does not return what was written") == 1
    assert "saved" not in result.stdout
    assert contents(run.dir / "checkpoints") == before


def read_fault(number, path, times):
    return {"READ_FAULT": str(number), "READ_FAULT_PATH": path, "READ_FAULT_TIMES": str(times)}


def test_a_first_save_that_cannot_be_read_back_is_no_success(run, network_disk):
    env = {**network_disk, **read_fault(errno.EBADMSG, "step-00000003/shard", 200)}
    result = run.train({"checkpoint.keep": 1, "run.stop-at": 3}, env=env, expect=69)
    assert "saved" not in result.stdout
    assert names_in(run) == ["step-00000001", "step-00000002", "step-00000003"]


@pytest.mark.parametrize(
    ("number", "file"), [(errno.EIO, "shard-00002"), (errno.EBADMSG, "index"), (0, "shard-00001")]
)
def test_a_read_that_fails_once_is_no_damage(run, network_disk, number, file):
    env = {**network_disk, **read_fault(number, f"step-00000002/{file}", 1)}
    assert "after step 2" in run.train({"run.stop-at": 3}, env=env).stdout
    assert names_in(run) == ["step-00000001", "step-00000002", "step-00000003"]


def readers_of(run, branch, output):
    """The command lines of everything that reads the run's newest checkpoint."""
    return {
        "export": ["export", run.dir, output],
        "inspect": ["inspect", run.dir, "--check"],
        "eval": ["eval", run.deck, f"--data.valid={run.settings['data.train']}"],
        "generate": ["generate", run.dir, "--tokenizer=bytes", "--prompt=a", "--max-tokens=1"],
        "run.from": ["train", branch.deck, f"--run.from={run.checkpoint()}", "--run.stop-at=3"],
        "resume": ["train", run.deck],
    }


@pytest.mark.parametrize(
    ("number", "file"), [(errno.EIO, "shard-00001"), (errno.EBADMSG, "index"), (0, "index")]
)
def test_a_read_that_keeps_failing_changes_nothing(
    run, new_run, tiny_config, network_disk, tmp_path, number, file
):
    env = {**network_disk, **read_fault(number, f"step-00000002/{file}", 200)}
    branch = new_run(tiny_config("llama"), SETTINGS)
    before = contents(run.dir)
    readers = readers_of(run, branch, tmp_path / "hub").values()
    for process in [start(*arguments, env=env) for arguments in readers]:
        result = finish(process, expect=69)
        assert file in result.stderr
        assert "damaged" not in result.output
    assert contents(run.dir) == before
    assert not (tmp_path / "hub").exists()
    assert not branch.checkpoints()


@contextlib.contextmanager
def paused_reader(arguments, folder, env, ranks=None):
    """Runs a command that waits during the block. The yielded list then gets its result."""
    paused, results = folder / "paused", []
    process = start(*arguments, ranks=ranks, env={**env, "DISK_PAUSE": str(paused)})
    try:
        while not paused.exists():
            assert process.poll() is None
            time.sleep(0.01)
        yield results
    finally:
        paused.unlink(missing_ok=True)
        results.append(finish(process))


@pytest.mark.parametrize(
    ("reader", "rank", "step"),
    [("export", 0, 3), ("eval", 0, 3), ("eval", 1, 2), ("branch", 0, 3), ("branch", 1, 2)],
)
def test_a_run_saves_and_prunes_while_its_newest_checkpoint_is_being_opened(
    run, new_run, tiny_config, network_disk, tmp_path, reader, rank, step
):
    """All ranks read the step that rank 0 could open."""
    branch = new_run(tiny_config("llama"), {**SETTINGS, "run.from": run.dir, "run.stop-at": 4})
    commands = {**readers_of(run, branch, tmp_path / "hub"), "branch": ["train", branch.deck]}
    env = {**network_disk, "DISK_PAUSE_OPEN": str(rank)}
    with paused_reader(commands[reader], tmp_path, env, ranks=rank + 1) as results:
        run.train({"checkpoint.keep": 1, "run.stop-at": 3})
    assert str(run.checkpoint(step)) in results[0].stdout


@pytest.mark.parametrize("reader", ["export", "eval", "run.from"])
def test_a_checkpoint_is_not_pruned_under_its_reader(
    run, new_run, tiny_config, network_disk, tmp_path, reader
):
    env = network_disk if reader == "run.from" else {**network_disk, "DISK_READ_ONLY": "1"}
    branch = new_run(tiny_config("llama"), SETTINGS)
    with paused_reader(readers_of(run, branch, tmp_path / "hub")[reader], tmp_path, env):
        run.train({"checkpoint.keep": 1, "run.stop-at": 4})
        assert names_in(run) == ["step-00000002", "step-00000004"]
    run.train({"checkpoint.keep": 1, "run.stop-at": 5})
    assert names_in(run) == ["step-00000005"]


@pytest.fixture(scope="module")
def many_tensors(new_run, tiny_config):
    """A checkpoint with far more tensors than a leaf of a group's B-tree holds, and its values."""
    run = new_run(tiny_config("qwen3_moe", num_experts=64), {"checkpoint.shard-size": "1MiB"})
    run.train()
    tensors = read_checked(run.checkpoint())
    assert len(tensors) > 1024
    return run.checkpoint(), tensors


def assert_holds(file, tensors):
    with h5py.File(file) as index:
        assert_identical({name: index[name][()] for name in tensors}, tensors)


def test_h5py_reads_and_edits_an_index_of_many_tensors(many_tensors, tmp_path):
    checkpoint, tensors = many_tensors
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    removed, *others = tensors
    with h5py.File(copy / "index.h5", "r+") as index:
        del index[removed]
        for number in range(3000):  # This splits the leaves, and then the root.
            index[f"model/model.layers.1.added.{number}"] = index["config.json"]
        assert len(index["model"]) == len(tensors) // 3 + 2999
    assert_holds(copy / "index.h5", {name: tensors[name] for name in others})


def test_the_hdf5_tools_read_and_repack_an_index(many_tensors, tmp_path):
    checkpoint, tensors = many_tensors
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    index = copy / "index.h5"
    name = "model/model.embed_tokens.weight"

    def tool(*command):
        return subprocess.run(command, check=True, capture_output=True, cwd=tmp_path).stdout

    assert tool("h5dump", "--header", index).count(b'ATTRIBUTE "first_value"') == len(tensors)
    tool("h5dump", "-d", name, "-b", "LE", "-o", "values", index)
    assert (tmp_path / "values").read_bytes() == tensors[name].tobytes()
    tool("h5repack", index, copy / "repacked.h5")
    tool("h5repack", "--layout=CONTI", index, "whole.h5")
    index.unlink()
    assert_holds(copy / "repacked.h5", tensors)
    shutil.rmtree(copy)
    assert_holds(tmp_path / "whole.h5", tensors)


def test_h5py_reports_a_missing_shard(many_tensors, tmp_path):
    checkpoint, tensors = many_tensors
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    (copy / "shard-00001.h5").unlink()
    with h5py.File(copy / "index.h5") as index:
        with pytest.raises(OSError, match="read data"):
            index["model/model.embed_tokens.weight"][()]
        name = "optimizer/exp_avg_sq/model.norm.weight"
        assert np.array_equal(index[name], tensors[name])
