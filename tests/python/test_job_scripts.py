"""The job scripts, with stand-ins for Slurm's programs. test_slurm.py has the real ones."""

import subprocess

import pytest

from harness import REPOSITORY
from harness.launch import EXECUTABLE, environment


def without_slurm(folder, command, programs, **env):
    """Runs `command` with shell scripts, given by name, in place of Slurm's programs."""
    (folder / "bin").mkdir(exist_ok=True)
    for name, body in programs.items():
        (folder / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        (folder / "bin" / name).chmod(0o755)
    env = {**environment(), "WEFT": str(EXECUTABLE), **env}
    env["PATH"] = f"{folder}/bin:{env['PATH']}"
    return subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, timeout=60, check=False
    )


def test_the_chain_refuses_before_it_queues(tmp_path):
    def chain(export_dir, *overrides):
        deck, text = REPOSITORY / "input/quickstart.ini", REPOSITORY / "README.md"
        command = [REPOSITORY / "jobs/chain.sh", deck, "bytes", export_dir, text, "--run.dir=run"]
        return without_slurm(tmp_path, [*command, *overrides], {"sbatch": "touch queued; echo 1"})

    (tmp_path / "my model").mkdir()
    (tmp_path / "my model/model.safetensors").touch()
    for arguments, words in [
        (["my model"], "already holds a model"),
        (["my model/model.safetensors"], "is a file"),
        (["run"], "is run.dir"),
        (["new", "--model.path=nowhere"], "cannot read model.path"),
        (["new", "--model.path="], "model.path is not set"),
        (["new", "--run.from=nowhere"], "cannot read run.from"),
        (["new", "--data.train=mine"], "FILEs become data.train"),
        (["new", "--data.train", "mine"], "FILEs become data.train"),
    ]:
        result = chain(*arguments)
        assert result.returncode == 2, arguments
        assert words in result.stderr
        assert not (tmp_path / "queued").exists()

    assert chain("new").returncode == 0
    # A resume needs no model.
    (tmp_path / "run/checkpoints/step-00000005").mkdir(parents=True)
    assert chain("new", "--model.path=nowhere").returncode == 0


FAILS_ONCE = '[[ -e $0.failed ]] || { touch "$0.failed"; exit 1; }\n'


@pytest.mark.parametrize("name", ["one-node.sbatch", "many-nodes.sbatch"])
def test_a_job_outlasts_an_early_warning_and_a_busy_controller(tmp_path, name):
    script, deck = REPOSITORY / "jobs" / name, REPOSITORY / "input/quickstart.ini"
    programs = {
        "squeue": FAILS_ONCE
        + f'[[ $* == *%o ]] && kill -USR1 "$BATCH" && echo "{script} {deck}" || echo RUNNING',
        "scontrol": FAILS_ONCE + 'echo "$@"',
        # Bash cannot trap a signal that it inherits as ignored.
        "mpirun": "trap 'exit 75' USR1\n"
        + 'for _ in {1..100}; do kill -USR1 "$BATCH"; sleep 0.1; done',
    }
    command = ["bash", "-c", 'export BATCH=$$; exec bash "$@"', "-", script, deck]
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n1", "WEFT_LAUNCHER": "mpirun"}
    result = without_slurm(tmp_path, command, programs, **job)
    assert (result.returncode, result.stdout) == (75, "requeue 7\n"), result.stderr
