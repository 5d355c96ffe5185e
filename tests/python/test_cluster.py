"""Signals, time limits, lost ranks and bad launches."""

import contextlib
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from endless_runs import ENDLESS, has_stepped, step_of, wait_until
from harness import (
    as_options,
    finish,
    is_cuda_build,
    random_tokens,
    start,
    weft,
    write_megatron,
)
from harness.launch import EXECUTABLE, RANK_WRAPPER, environment
from harness.models import VOCABULARY

HOST = socket.gethostname()


def pid_of_rank(launcher, rank):
    for listing in Path(f"/proc/{launcher.pid}/task").glob("*/children"):
        for pid in listing.read_text().split():
            variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
            if f"OMPI_COMM_WORLD_RANK={rank}".encode() in variables:
                return int(pid)
    raise AssertionError(f"mpirun has no rank {rank}")


@contextlib.contextmanager
def training(run, ranks, overrides=None):
    """The launcher of a run that has made its first step."""
    launcher = start("train", run.deck, *as_options(overrides or {}), ranks=ranks)
    try:
        wait_until(lambda: has_stepped(run.dir) or launcher.poll() is not None, "the first step")
        assert launcher.poll() is None, launcher.communicate()
        yield launcher
    finally:
        launcher.terminate()


@pytest.mark.nccl
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_twice_to_one_rank_saves_one_step(new_run, tiny_config, number):
    run = new_run(tiny_config("llama"), ENDLESS)
    with training(run, ranks=4) as launcher:
        pid = pid_of_rank(launcher, 2)
        os.kill(pid, number)
        os.kill(pid, number)
        assert number.name in finish(launcher, expect=75).output
    [checkpoint] = run.checkpoints()
    assert run.column("step") == list(range(1, step_of(checkpoint) + 1))
    weft("inspect", checkpoint, "--check")


def test_a_time_limit_inside_a_long_validation_saves_in_time(new_run, tiny_config, tmp_path):
    valid = write_megatron(tmp_path / "valid", [random_tokens(10_000_000, VOCABULARY)])
    run = new_run(tiny_config("llama"), {**ENDLESS, "data.valid": valid, "train.eval-every": 1})
    result = run.train({"run.time-limit": "3s"}, ranks=2, expect=75, timeout=30)
    assert "run.time-limit" in result.output
    assert [step_of(checkpoint) for checkpoint in run.checkpoints()] == [1]
    assert run.column("step") == [1]


@pytest.mark.nccl
def test_a_stopped_rank_is_named(new_run, tiny_config):
    run = new_run(tiny_config("llama"), ENDLESS)
    with training(run, ranks=4, overrides={"run.timeout": "5s"}) as launcher:
        os.kill(pid_of_rank(launcher, 2), signal.SIGSTOP)
        result = finish(launcher, expect=69, timeout=30)
    [message] = re.findall("weft: .*", result.stderr)
    assert f"no sign of life from rank 2 on host {HOST}" in message
    assert re.search("Waiting: rank .* in ", message)


@pytest.mark.nccl
def test_a_killed_rank_is_named(new_run, tiny_config):
    run = new_run(tiny_config("llama"), ENDLESS)
    with training(run, ranks=4) as launcher:
        os.kill(pid_of_rank(launcher, 2), signal.SIGKILL)
        result = finish(launcher, expect=None, timeout=30)
    # mpirun sees the death itself, and usually ends the job before the watchdog does.
    assert result.status in (69, 128 + signal.SIGKILL)
    assert re.search(f"rank 2 .*on (node|host) {HOST}", result.output)


@pytest.mark.nccl
def test_a_file_that_one_rank_cannot_read_is_named(new_run, tiny_config, tokens, tmp_path):
    # This path leads to an empty folder on the last rank, as on a node that lacks a mount.
    path = f"/proc/self/cwd/{tokens.name}"
    run = new_run(tiny_config("llama"), {"data.train": path})
    rank = [*RANK_WRAPPER, EXECUTABLE, "train", run.deck]
    mounted = ["-n", "3", "-wdir", tokens.parent, *rank]
    result = subprocess.run(
        ["mpirun", *mounted, ":", "-n", "1", "-wdir", tmp_path, *rank],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=50,
        check=False,
    )
    assert result.returncode == 2, result.stderr
    [message] = re.findall("weft: .*", result.stderr)
    assert f"rank 3 on host {HOST}" in message
    assert path in message, message


def test_a_launch_that_hangs_ends_as_a_lost_rank(new_run, tiny_config):
    run = new_run(tiny_config("llama"))
    result = subprocess.run(
        ["mpirun", "-n", "1", EXECUTABLE, "train", run.deck, ":", "-n", "1", "sleep", "100"],
        env={**environment(), "WEFT_LAUNCH_TIMEOUT": "1"},
        capture_output=True,
        text=True,
        timeout=50,
        check=False,
    )
    assert result.returncode == 69, result.stderr
    assert "MPI did not start within 1 s" in result.stderr
    refusal = run.train(ranks=None, env={"WEFT_LAUNCH_TIMEOUT": "10m"}, expect=2)
    assert "number of seconds" in refusal.stderr


def test_copies_of_a_one_rank_job_are_refused(new_run, tiny_config):
    run = new_run(tiny_config("llama"))
    result = run.train(ranks=None, env={"SLURM_STEP_NUM_TASKS": "4"}, expect=2)
    assert "--mpi=pmix" in result.stderr
    assert not run.dir.exists()


@pytest.mark.gpu
@pytest.mark.nccl
def test_more_ranks_than_gpus_are_refused(new_run, tiny_config):
    run = new_run(tiny_config("llama"))
    result = subprocess.run(
        ["mpirun", "-n", "2", EXECUTABLE, "train", run.deck],
        env={**environment(), "CUDA_VISIBLE_DEVICES": "0"},
        capture_output=True,
        text=True,
        timeout=50,
        check=False,
    )
    assert result.returncode == 2, result.stderr
    [message] = re.findall("weft: .*", result.stderr)
    assert "--ntasks-per-node" in message


def test_a_rank_bound_to_one_core_is_told_the_cure(new_run, tiny_config):
    if len(os.sched_getaffinity(0)) < 2 or is_cuda_build():
        pytest.skip("needs a CPU build and a second core")
    run = new_run(tiny_config("llama"))
    command = ["mpirun", "-n", "1", "--bind-to", "hwthread", EXECUTABLE, "train", run.deck]
    output = subprocess.check_output(
        command, env=environment(), stderr=subprocess.STDOUT, text=True, timeout=50
    )
    assert "--bind-to none" in output
