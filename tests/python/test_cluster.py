"""Signals, time limits, lost ranks, and the job scripts under a real Slurm."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import (
    REPOSITORY,
    as_options,
    assert_identical,
    finish,
    is_cuda_build,
    random_tokens,
    start,
    weft,
    write_megatron,
)
from harness.launch import EXECUTABLE, RANK_WRAPPER, environment
from harness.models import VOCABULARY
from slurm_cluster import SlurmCluster, wait_until, why_unavailable

ENDLESS = {"train.steps": 1_000_000}
HOST = socket.gethostname()


def has_stepped(run_dir):
    metrics = run_dir / "metrics.jsonl"
    return metrics.exists() and metrics.stat().st_size > 0


def step_of(checkpoint):
    return int(checkpoint.name.removeprefix("step-"))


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
def test_a_file_that_one_rank_cannot_read_is_named(new_run, tiny_config, tmp_path):
    run = new_run(tiny_config("llama"))
    rank = [*RANK_WRAPPER, EXECUTABLE, "train", run.deck]
    absent = tmp_path / "not-mounted-here"
    result = subprocess.run(
        ["mpirun", "-n", "3", *rank, ":", "-n", "1", *rank, f"--data.train={absent}"],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=50,
        check=False,
    )
    assert result.returncode == 2, result.stderr
    [message] = re.findall("weft: .*", result.stderr)
    assert f"rank 3 on host {HOST}" in message
    assert absent.name in message


def test_copies_of_a_one_rank_job_are_refused(new_run, tiny_config):
    run = new_run(tiny_config("llama"))
    result = run.train(ranks=None, env={"SLURM_STEP_NUM_TASKS": "4"}, expect=2)
    assert "--mpi=pmix" in result.stderr
    assert not run.dir.exists()


def test_a_rank_bound_to_one_core_is_told_the_cure(new_run, tiny_config):
    if len(os.sched_getaffinity(0)) < 2 or is_cuda_build():
        pytest.skip("needs a CPU build and a second core")
    run = new_run(tiny_config("llama"))
    command = ["mpirun", "-n", "1", "--bind-to", "hwthread", EXECUTABLE, "train", run.deck]
    output = subprocess.check_output(
        command, env=environment(), stderr=subprocess.STDOUT, text=True, timeout=50
    )
    assert "--bind-to none" in output


@pytest.fixture(scope="module")
def slurm():
    if reason := why_unavailable() or (is_cuda_build() and "needs a CPU build"):
        pytest.skip(reason)
    with tempfile.TemporaryDirectory(prefix="weft-slurm-") as folder:
        cluster = SlurmCluster(Path(folder), {**environment(), "WEFT": str(EXECUTABLE)})
        with contextlib.closing(cluster):
            yield cluster


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """The shipped scripts, with the lines at their top edited for the test cluster."""
    folder = shutil.copytree(REPOSITORY / "jobs", tmp_path_factory.mktemp("site") / "my jobs")
    for script in folder.glob("*.sbatch"):
        text = re.sub("#SBATCH --(gpus-per-node|exclusive).*\n", "", script.read_text())
        script.write_text(text.replace("--ntasks-per-node=8", "--ntasks-per-node=2"))
    return folder


class Job:
    def __init__(self, slurm, folder, *arguments, **env):
        self.slurm = slurm
        self.id = slurm.run("sbatch", "--parsable", *arguments, cwd=folder, env=env)
        self._log = folder / f"weft-{self.id}.log"

    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def wait_until(self, done, what):
        wait_until(lambda: done() or self.slurm.has_ended(self.id), what)
        assert done(), self.log()

    def assert_ends(self, state, restarts):
        end = self.slurm.wait_for_end(self.id), int(self.slurm.field(self.id, "RestartCnt"))
        assert end == (state, restarts), self.log()


def stand_in(folder, body):
    """A program for WEFT that runs `body` before it becomes `weft train`."""
    script = folder / "stand-in"
    script.write_text(f'#!/bin/bash\nif [[ $1 == train ]]; then\n{body}\nfi\nexec "$REAL" "$@"\n')
    script.chmod(0o755)
    return {"WEFT": str(script), "REAL": str(EXECUTABLE)}


# The first start can only end by being stopped, however fast or slow the machine is.
THREE_MORE_STEPS_AFTER_A_RESTART = """
if ((SLURM_RESTART_COUNT > 0)); then
  saved=("my run"/checkpoints/step-????????)
  set -- "$@" --run.stop-at=$((10#${saved[-1]##*-} + 3))
fi"""


def test_a_signalled_job_requeues_and_ends_as_an_unbroken_run(slurm, jobs, new_run, tiny_config):
    started = []
    for launcher, script in [("mpirun", "one-node.sbatch"), ("srun", "many-nodes.sbatch")]:
        run = new_run(tiny_config("gpt2"), ENDLESS)
        run.dir = run.folder / "my run"
        env = stand_in(run.folder, THREE_MORE_STEPS_AFTER_A_RESTART)
        arguments = ["--nodes=2", jobs / script, run.deck, "--run.dir=my run"]
        job = Job(slurm, run.folder, *arguments, WEFT_LAUNCHER=launcher, **env)
        job.wait_until(lambda run=run: has_stepped(run.dir), f"the first step under {launcher}")
        slurm.run("scancel", "--batch", "--signal=USR1", job.id)
        started.append((run, job))

    for run, job in started:
        job.assert_ends("COMPLETED", restarts=1)
        assert "exited with 75" in job.log()
        assert not list(run.folder.glob(".weft-job-*"))
        unbroken = new_run(tiny_config("gpt2"), ENDLESS)
        unbroken.train({"run.stop-at": step_of(run.checkpoint())}, ranks=4)
        assert_identical(run.tensors(), unbroken.tensors())


def test_slurms_end_time_stops_a_run(slurm, jobs, new_run, tiny_config):
    """A limit is a minute at least, so squeue is made to say that the job ends sooner."""
    run = new_run(tiny_config("llama"), ENDLESS)
    (run.folder / "squeue").write_text(
        f'#!/bin/bash\nend=$({shutil.which("squeue")} "$@")\n'
        "[[ $end =~ ^[0-9]+$ ]] && echo $((EPOCHSECONDS + 4))\n"
    )
    (run.folder / "squeue").chmod(0o755)
    env = stand_in(run.folder, "PATH=$PWD:$PATH")
    job = Job(slurm, run.folder, jobs / "command.sbatch", "train", run.deck, **env)
    job.assert_ends("FAILED", restarts=0)
    assert "Slurm job's end is near" in job.log()
    assert len(run.checkpoints()) == 1


def test_what_is_requeued_and_what_is_not(slurm, jobs, new_run, tiny_config):
    def submit(*overrides, body=":", **env):
        run = new_run(tiny_config("llama"), ENDLESS)
        arguments = [jobs / "one-node.sbatch", run.deck, *overrides]
        return run, Job(slurm, run.folder, *arguments, **stand_in(run.folder, body), **env)

    _, always_lost = submit(body="exit 69", WEFT_IDLE_STARTS="1")
    _, misspelt = submit("--train.stepz=1")
    _, refused = submit("--train.global-batch=3")
    misspelt.assert_ends("FAILED", restarts=0)
    refused.assert_ends("FAILED", restarts=0)
    assert "train.steps" in misspelt.log()
    assert "train.global-batch" in refused.log()

    run, cancelled = submit(WEFT_LAUNCHER="srun")
    cancelled.wait_until(lambda: has_stepped(run.dir), "the first step")
    slurm.run("scancel", cancelled.id)
    cancelled.assert_ends("CANCELLED", restarts=0)
    assert len(run.checkpoints()) == 1

    always_lost.assert_ends("FAILED", restarts=1)
    assert "giving up" in always_lost.log()


def test_a_job_resumes_after_a_node_failure(slurm, jobs, new_run, tiny_config):
    run = new_run(tiny_config("llama"), {**ENDLESS, "checkpoint.every": 5})
    run.dir = run.folder / "my run"
    env = stand_in(run.folder, THREE_MORE_STEPS_AFTER_A_RESTART)
    arguments = ["--nodes=2", jobs / "many-nodes.sbatch", run.deck, "--run.dir=my run"]
    job = Job(slurm, run.folder, *arguments, **env)
    job.wait_until(run.checkpoints, "the first checkpoint")
    slurm.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    slurm.run("scontrol", "update", "NodeName=n2", "State=RESUME")
    job.assert_ends("COMPLETED", restarts=1)
    assert run.column("step") == list(range(1, step_of(run.checkpoint()) + 1))


RANK_2_IS_KILLED_AFTER_THE_FIRST_SAVE = """
if ((SLURM_RESTART_COUNT == 0 && SLURM_PROCID == 2)); then
  (until [[ -d "my run"/checkpoints/step-00000005 ]]; do sleep 0.1; done; kill -KILL $$) &
fi"""


def test_a_job_resumes_after_srun_loses_a_rank(slurm, jobs, new_run, tiny_config):
    saves = {"checkpoint.every": 5, "checkpoint.keep-every": 5, "run.timeout": "8s"}
    run = new_run(tiny_config("llama"), {**ENDLESS, **saves})
    body = THREE_MORE_STEPS_AFTER_A_RESTART + RANK_2_IS_KILLED_AFTER_THE_FIRST_SAVE
    arguments = ["--nodes=2", jobs / "many-nodes.sbatch", run.deck, "--run.dir=my run"]
    job = Job(slurm, run.folder, *arguments, **stand_in(run.folder, body))
    job.assert_ends("COMPLETED", restarts=1)
    assert "n2: task 2: Killed" in job.log()


def test_plain_srun_runs_one_rank_and_refuses_more(slurm, new_run, tiny_config):
    run = new_run(tiny_config("llama"))
    with pytest.raises(AssertionError, match="--mpi=pmix"):
        slurm.run("srun", "--mpi=none", "-n2", EXECUTABLE, "train", run.deck)
    slurm.run("srun", "--mpi=none", "-n1", EXECUTABLE, "train", run.deck)
    assert run.column("step") == [1]


def test_the_chain_tokenises_trains_through_a_requeue_and_exports(
    slurm, jobs, new_run, tiny_config
):
    run = new_run(tiny_config("llama"))
    text = shutil.copy(REPOSITORY / "README.md", run.folder / "my text.txt")
    arguments = [run.deck, "bytes", "my model", text, "--train.steps=2"]
    lost_once = stand_in(run.folder, "((SLURM_RESTART_COUNT > 0)) || exit 69")
    submitted = slurm.run(jobs / "chain.sh", *arguments, cwd=run.folder, env=lost_once)
    for job in re.findall(r"job (\d+)", submitted):
        state = slurm.wait_for_end(job)
        assert state == "COMPLETED", [log.read_text() for log in run.folder.glob("*.log")]
    assert run.column("step") == [1, 2]
    assert (run.folder / "my model/model.safetensors").exists()
