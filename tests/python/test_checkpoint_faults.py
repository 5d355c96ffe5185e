"""Each fault is followed by the same command again, and the run must end as an unbroken one.

WEFT_KILLS sets the number of SIGKILLs.
"""

import contextlib
import errno
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from checkpoint_format import read_checked
from endless_runs import step_of
from harness import Run, as_options, assert_identical, finish, start, weft
from preloads import preloading

KILLS = int(os.environ.get("WEFT_KILLS", 8))
SETTINGS = {
    "train.steps": 1_000_000,
    "run.stop-at": 4,
    "data.shuffle": True,
    "memory.zero": 2,
    "checkpoint.every": 1,
    "checkpoint.shard-size": "200KiB",
}
ENDLESS = {"run.stop-at": 1_000_000}


@pytest.fixture(scope="module")
def model(tiny_config):
    return tiny_config("gpt2", resid_pdrop=0.1)


@pytest.fixture(scope="module")
def assert_unbroken(new_run, model):
    references = {}

    def check(run, ranks=2):
        steps = run.column("step")[-1]
        if (steps, ranks) not in references:
            settings = {**SETTINGS, "run.stop-at": steps, "checkpoint.every": steps}
            references[steps, ranks] = new_run(model, settings)
            references[steps, ranks].train(ranks=ranks)
        reference = references[steps, ranks]
        assert run.column("step") == list(range(1, steps + 1))
        assert run.column("loss") == reference.column("loss")
        assert_identical(read_checked(run.checkpoint()), read_checked(reference.checkpoint()))
        assert not list(run.dir.glob("checkpoints/.*"))

    return check


@pytest.fixture(scope="module")
def faulty_disk():
    return preloading("faulty_disk")


def newest_step(run):
    return max(map(step_of, run.checkpoints()), default=0)


def ranks_of(launcher):
    lists = Path(f"/proc/{launcher.pid}/task").glob("*/children")
    return [int(pid) for children in lists for pid in children.read_text().split()]


@contextlib.contextmanager
def doomed_job(run, overrides=None, env=None):
    """Two ranks that train until the block ends, and are then killed with their launcher."""
    # A launcher that is killed cannot remove its shared memory.
    env = {"OMPI_MCA_btl_vader_backing_directory": str(run.folder), **(env or {})}
    options = as_options({**ENDLESS, **(overrides or {})})
    job = start("train", run.deck, *options, ranks=2, env=env)
    try:
        yield job
    finally:
        if job.poll() is None:
            job.send_signal(signal.SIGSTOP)  # So that it starts and reaps no more ranks.
            for pid in [*ranks_of(job), job.pid]:
                os.kill(pid, signal.SIGKILL)
        finish(job, expect=None)


def wait_for_a_save(run, job):
    before = newest_step(run)
    deadline = time.monotonic() + 60
    while newest_step(run) <= before:
        assert job.poll() is None, finish(job, expect=None).output
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_sigkill_at_any_moment(new_run, model, assert_unbroken):
    run = new_run(model, {**SETTINGS, "checkpoint.keep": 1})
    moments = random.Random(6)
    start_up = 0.0
    for kill in range(KILLS):
        with doomed_job(run, {"checkpoint.async": kill % 2 == 0}) as job:
            started = time.monotonic()
            if kill % 4 == 3:
                time.sleep(moments.uniform(0.5, 1) * start_up)
            else:
                wait_for_a_save(run, job)
                start_up = time.monotonic() - started
                time.sleep(moments.uniform(0, 0.1))
            if kill % 8 == 2:
                os.kill(moments.choice(ranks_of(job)), signal.SIGKILL)
                assert finish(job, expect=None, timeout=60).status != 0
        assert run.checkpoints()
        for checkpoint in run.checkpoints():
            read_checked(checkpoint)
    run.train({"run.stop-at": newest_step(run) + 2}, ranks=2)
    assert not list(run.dir.glob("checkpoints/damaged-*"))
    assert_unbroken(run)


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def cut_short(file):
    os.truncate(file, file.stat().st_size - 1)


def test_damaged_checkpoints_are_passed_over(new_run, model, assert_unbroken, tmp_path):
    run = new_run(model, {**SETTINGS, "run.stop-at": 5, "checkpoint.keep": 5})
    run.train(ranks=2)
    harms = {
        5: (flip_a_byte, "shard-00001.h5"),
        4: (Path.unlink, "shard-00002.h5"),
        3: (cut_short, "shard-00003.h5"),
        2: (flip_a_byte, "index.h5"),
    }
    for step, (harm, name) in harms.items():
        harm(run.checkpoint(step) / name)
        assert name in weft("inspect", run.checkpoint(step), "--check", expect=2).stderr
    assert "checksum" in weft("export", run.dir, tmp_path / "hub", expect=2).stderr
    assert not list(tmp_path.glob("hub/*"))

    log = run.train(ranks=2).output
    assert [log.count(f"checkpoint step-{step:08} is damaged") for step in harms] == [1] * 4
    assert len(list(run.dir.glob("checkpoints/damaged-step-*"))) == 4
    assert_unbroken(run)

    for checkpoint in run.checkpoints():
        flip_a_byte(checkpoint / "shard-00001.h5")
    assert run.train(ranks=2, expect=2).stderr.count("every checkpoint") == 1
    assert run.column("step") == [1, 2, 3, 4, 5]
    assert len(run.checkpoints()) == 5


@pytest.mark.parametrize(
    ("call", "ranks", "is_async"),
    [("pwrite", "13", True), ("fsync", "2", False), ("fallocate", "0", True)],
)
def test_some_ranks_find_the_disk_full(
    new_run, model, assert_unbroken, faulty_disk, call, ranks, is_async
):
    run = new_run(model, {**SETTINGS, "checkpoint.keep": 1, "checkpoint.async": is_async})
    fault = {"FAULTY_CALL": call, "FAULTY_RANKS": ranks, "FAULTY_AFTER": str(run.checkpoint(2))}
    result = run.train(ranks=4, env={**faulty_disk, **fault}, expect=1, timeout=50)
    assert result.stderr.count(os.strerror(errno.ENOSPC)) == 1
    assert list((run.dir / "checkpoints").iterdir()) == [run.checkpoint(2)]
    run.train(ranks=4)
    assert_unbroken(run, ranks=4)


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 4 MiB, mounted in the private namespace of a process that only waits."""
    script = 'mount -t tmpfs -o size=4m small "$0" && echo mounted && read -r _'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if not shutil.which("unshare"):
        pytest.skip("needs unshare")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this machine allows no private mounts")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}")


def test_a_real_disk_fills(new_run, model, assert_unbroken, small_disk):
    run = Run(small_disk, new_run(model, SETTINGS).settings)
    filler = small_disk / "filler"

    def train_with_room(free_bytes):
        filler.write_bytes(bytes(shutil.disk_usage(small_disk).free - free_bytes))
        assert os.strerror(errno.ENOSPC) in run.train(ranks=2, expect=1, timeout=50).stderr
        filler.unlink()

    train_with_room(0)
    train_with_room(100_000)
    assert not run.checkpoints()
    run.train({"run.stop-at": 1}, ranks=2)
    shards = sum(file.stat().st_size for file in run.checkpoint().glob("shard-*"))
    train_with_room(
        2 * shards + 40_000
    )  # Room for one checkpoint, and for all of the next except its index.
    assert newest_step(run) == 2
    run.train(ranks=2)
    assert_unbroken(run)


@pytest.mark.parametrize("has_flock", [True, False])
def test_one_job_writes_and_a_killed_one_blocks_nobody(
    new_run, model, assert_unbroken, faulty_disk, tmp_path, has_flock
):
    env = {} if has_flock else {**faulty_disk, "FAULTY_NO_LOCKS": "1"}
    run = new_run(model, SETTINGS)
    with doomed_job(run, env=env) as job:
        wait_for_a_save(run, job)
        assert "another job" in run.train(ENDLESS, env=env, expect=2, timeout=50).stderr
        wait_for_a_save(run, job)
    run.train({"run.stop-at": newest_step(run) + 1}, ranks=2, env=env)
    assert_unbroken(run)
    run.train({"run.stop-at": newest_step(run) + 1}, env=env)
    weft("inspect", run.dir, "--check", env=env)
    weft("export", run.dir, tmp_path / "hub", env=env)


def test_reads_and_writes_that_stop_short_go_on(new_run, model, assert_unbroken, faulty_disk):
    env = {**faulty_disk, "FAULTY_SHORT": "1"}
    run = new_run(model, SETTINGS)
    run.train({"run.stop-at": 2}, ranks=2, env=env)
    assert "damaged" not in run.train(ranks=2, env=env).output
    assert_unbroken(run)
