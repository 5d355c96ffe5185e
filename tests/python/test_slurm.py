"""The job scripts under a real Slurm."""

import contextlib
import json
import re
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest

from endless_runs import ENDLESS, has_stepped, step_of, wait_until
from faults import faulty_rank
from harness import REPOSITORY, SMOOTH_EPS, assert_identical, assert_same_training, is_cuda_build
from harness.launch import EXECUTABLE, environment
from slurm_cluster import SlurmCluster, why_unavailable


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


def submit_endless(slurm, run, *arguments, also="", **env):
    """Submits a run that ends three steps after a restart. `arguments` end with the script."""
    run.dir = run.folder / "my run"
    env |= stand_in(run.folder, THREE_MORE_STEPS_AFTER_A_RESTART + also)
    return Job(slurm, run.folder, *arguments, run.deck, "--run.dir=my run", **env)


def test_a_signalled_job_requeues_and_ends_as_an_unbroken_run(slurm, jobs, new_run, tiny_config):
    started = []
    for launcher, script in [("mpirun", "one-node.sbatch"), ("srun", "many-nodes.sbatch")]:
        run = new_run(tiny_config("gpt2"), ENDLESS)
        job = submit_endless(slurm, run, "--nodes=2", jobs / script, WEFT_LAUNCHER=launcher)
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


def test_a_job_requeued_onto_other_nodes_ends_as_an_unbroken_run(slurm, jobs, new_run, tiny_config):
    """The first start gets one node, with 3 ranks, and the second gets two. Neither divides 8."""
    settings = {"train.steps": 6, "train.global-batch": 8, "optimizer.eps": SMOOTH_EPS}
    run = new_run(tiny_config("llama"), {**settings, "train.micro-batch": "auto"})
    stop_half_way = """
if ((SLURM_RESTART_COUNT == 0)); then
  "$REAL" "$@" --run.stop-at=3 || exit
  until [[ -e go ]]; do sleep 0.1; done
  exit 75
fi"""
    slurm.run("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=test")
    try:
        script = "--nodes=1-2", "--ntasks-per-node=3", jobs / "any-nodes.sbatch"
        job = Job(slurm, run.folder, *script, run.deck, **stand_in(run.folder, stop_half_way))
        job.wait_until(run.checkpoints, "the first checkpoint")
    finally:
        slurm.run("scontrol", "update", "NodeName=n2", "State=RESUME")
    wait_until(lambda: slurm.run("sinfo", "-h", "-n", "n2", "-o", "%t") == "idle", "n2's return")
    (run.folder / "go").touch()
    job.assert_ends("COMPLETED", restarts=1)
    assert re.findall(r"layout +(\d+) ranks", job.log()) == ["3", "6"], job.log()
    unbroken = new_run(tiny_config("llama"), settings)
    unbroken.train()
    assert_same_training(run, unbroken)


def test_calibration_finds_both_kinds_of_link(slurm, tmp_path):
    slurm.run(
        "srun", "--mpi=pmix", "-N2", "--ntasks-per-node=2", EXECUTABLE, "calibrate", cwd=tmp_path
    )
    machine = json.loads((tmp_path / "machine.json").read_text())
    assert machine["ranks_per_node"] == 2
    assert machine["node"].keys() == machine["network"].keys()
    assert all(rank["network"]["send_receive"] > 0 for rank in machine["ranks"])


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
    _, refused = submit("--parallel.tensor=3")
    _, misplaced = submit(WEFT_JOBS="elsewhere")
    misplaced.assert_ends("FAILED", restarts=0)
    assert "no elsewhere/supervise.sh" in misplaced.log()
    misspelt.assert_ends("FAILED", restarts=0)
    refused.assert_ends("FAILED", restarts=0)
    assert "train.steps" in misspelt.log()
    assert "parallel.tensor" in refused.log()

    run, cancelled = submit(WEFT_LAUNCHER="srun")
    cancelled.wait_until(lambda: has_stepped(run.dir), "the first step")
    slurm.run("scancel", cancelled.id)
    cancelled.assert_ends("CANCELLED", restarts=0)
    assert len(run.checkpoints()) == 1

    always_lost.assert_ends("FAILED", restarts=1)
    assert "giving up" in always_lost.log()


def test_a_job_resumes_after_a_node_failure(slurm, jobs, new_run, tiny_config):
    run = new_run(tiny_config("llama"), {**ENDLESS, "checkpoint.every": 5})
    job = submit_endless(slurm, run, "--nodes=2", jobs / "many-nodes.sbatch")
    job.wait_until(run.checkpoints, "the first checkpoint")
    slurm.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    slurm.run("scontrol", "update", "NodeName=n2", "State=RESUME")
    job.assert_ends("COMPLETED", restarts=1)
    assert run.column("step") == list(range(1, step_of(run.checkpoint()) + 1))


def after_the_first_save(command):
    """Rank 2 runs `command` in the job's first start."""
    return f"""
if ((SLURM_RESTART_COUNT == 0 && ${{OMPI_COMM_WORLD_RANK:-$SLURM_PROCID}} == 2)); then
  (until [[ -d "my run"/checkpoints/step-00000005 ]]; do sleep 0.1; done; {command}) &
fi"""


def test_a_job_resumes_after_its_launcher_loses_a_rank(slurm, jobs, new_run, tiny_config):
    losses = [
        ("srun", "kill -KILL $$", "n2: task 2: Killed"),
        ("mpirun", "kill -SEGV $$", "rank 2 .*on (node n2|host)"),
        # With its daemon, as when a node dies and Slurm has yet to notice.
        ("mpirun", "kill -KILL $PPID $$", "daemon.*n2|rank 2 on host"),
    ]
    saves = {"checkpoint.every": 5, "checkpoint.keep-every": 5, "run.timeout": "20s"}
    started = []
    for launcher, mishap, name in losses:
        run = new_run(tiny_config("llama"), {**ENDLESS, **saves})
        script, also = jobs / "many-nodes.sbatch", after_the_first_save(mishap)
        job = submit_endless(slurm, run, "--nodes=2", script, also=also, WEFT_LAUNCHER=launcher)
        job.wait_until(lambda job=job: "requeueing" in job.log(), f"the end of {mishap}")
        started.append((run, job, name))

    for run, job, name in started:
        job.assert_ends("COMPLETED", restarts=1)
        assert re.search(name, job.log()), job.log()
        assert run.column("step") == list(range(1, step_of(run.checkpoint()) + 1))


SLOW_TO_SAVE = """
trap 'sleep 4; touch "saved-$OMPI_COMM_WORLD_RANK"; exit 75' TERM
touch "started-$OMPI_COMM_WORLD_RANK"
while :; do sleep 0.1; done"""


def test_mpirun_leaves_the_ranks_time_to_save_after_sigterm(slurm, jobs, new_run, tiny_config):
    run = new_run(tiny_config("llama"))
    env = stand_in(run.folder, SLOW_TO_SAVE)
    job = Job(slurm, run.folder, "--nodes=2", jobs / "one-node.sbatch", run.deck, **env)
    job.wait_until(lambda: len(list(run.folder.glob("started-*"))) == 4, "the launch")
    slurm.run("scancel", job.id)
    job.assert_ends("CANCELLED", restarts=0)
    assert len(list(run.folder.glob("saved-*"))) == 4, job.log()


DEAF_IN_THE_FIRST_START = """
((SLURM_RESTART_COUNT > 0)) && exit 0
trap '' USR1
touch started
exec sleep 600"""


def test_a_job_that_overruns_its_limit_or_is_preempted_starts_again(
    slurm, jobs, new_run, tiny_config
):
    late = new_run(tiny_config("llama"))
    env = stand_in(late.folder, DEAF_IN_THE_FIRST_START)
    overrun = Job(slurm, late.folder, jobs / "one-node.sbatch", late.deck, **env)
    overrun.wait_until((late.folder / "started").exists, "the launch")
    slurm.run("scontrol", "update", f"JobId={overrun.id}", "EndTime=now+1")

    run = new_run(tiny_config("llama"), ENDLESS)
    where = ["--partition=scavenger", "--nodes=1", "--nodelist=n2"]
    preempted = submit_endless(slurm, run, *where, jobs / "many-nodes.sbatch")
    preempted.wait_until(lambda: has_stepped(run.dir), "the first step")
    urgent = ["--partition=urgent", "--nodelist=n2", "--cpus-per-task=64", "--wrap=true"]
    slurm.run("sbatch", *urgent, cwd=run.folder)
    preempted.assert_ends("COMPLETED", restarts=1)
    assert "PREEMPTION" in preempted.log()
    assert run.column("step") == list(range(1, step_of(run.checkpoint()) + 1))

    overrun.assert_ends("COMPLETED", restarts=1)
    assert "TIME LIMIT" in overrun.log()


# The last element has the array's own number, and is lost while the first still runs.
LAST_ELEMENT_IS_LOST = """
if ((SLURM_ARRAY_TASK_ID == 1)); then
  until [[ -e again ]]; do sleep 0.2; done
elif ((SLURM_RESTART_COUNT > 0)); then
  touch again
else
  exit 69
fi
exit 0"""


def test_an_element_of_an_array_requeues_only_itself(slurm, jobs, new_run, tiny_config):
    run = new_run(tiny_config("llama"))
    env = stand_in(run.folder, LAST_ELEMENT_IS_LOST)
    array = Job(slurm, run.folder, "--array=1-2", jobs / "one-node.sbatch", run.deck, **env)
    for element, restarts in [(f"{array.id}_2", "1"), (f"{array.id}_1", "0")]:
        assert slurm.wait_for_end(element) == "COMPLETED", array.log()
        assert slurm.field(element, "RestartCnt") == restarts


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
    for name in ("model.safetensors", "tokenizer.json"):
        assert (run.folder / "my model" / name).exists()


@pytest.mark.parametrize("fault", ["flip", "rounding"])
def test_a_faulty_node_is_left_out_of_the_next_start(slurm, jobs, new_run, tiny_config, fault):
    settings = {"train.steps": 6, "checkpoint.every": 2, "checkpoint.keep": 3, "memory.zero": 0}
    unbroken, run = (new_run(tiny_config("llama"), settings) for _ in range(2))
    unbroken.train(ranks=2)
    values = unbroken.tensors(step=2)["model.layers.1.mlp.down_proj.weight"][-1, :4]
    variables = " ".join(
        shlex.quote(f"{name}={value}")
        for name, value in faulty_rank(run, fault, 1, [3], values).items()
    )
    env = stand_in(run.folder, f"[[ $SLURMD_NODENAME != n1 ]] || export {variables}")
    job = Job(slurm, run.folder, jobs / "one-node.sbatch", run.deck, **env)
    job.assert_ends("COMPLETED", restarts=1)
    assert re.findall(r"start \d on (\w+)", job.log()) == ["n1", "n2"]
    assert "audit after step 4" in job.log()
    assert "resume  after step 2" in job.log()
    assert_identical(run.tensors(), unbroken.tensors())
