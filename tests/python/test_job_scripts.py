"""The job scripts, with stand-ins for Slurm's programs. test_slurm.py has the real ones."""

import subprocess

import pytest

from harness import REPOSITORY, write_deck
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
        (["new", "--train.steps="], "train.steps"),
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


QUICKSTART = REPOSITORY / "input/quickstart.ini"


def start_job(folder, programs, name="one-node.sbatch", deck=QUICKSTART, **env):
    """One start of job 7. Its programs find the batch shell's process id in BATCH."""
    script = REPOSITORY / "jobs" / name
    command = ["bash", "-c", 'export BATCH=$$; exec bash "$@"', "-", script, deck]
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n1", "WEFT_JOBS": str(script.parent)}
    quiet = {"squeue": "echo RUNNING", "scontrol": '[[ $1 == show ]] || echo "$@"'}
    return without_slurm(folder, command, quiet | programs, **job | env)


@pytest.mark.parametrize("name", ["one-node.sbatch", "many-nodes.sbatch"])
def test_an_early_warning_requeues_the_job_despite_a_busy_controller(tmp_path, name):
    script, deck = REPOSITORY / "jobs" / name, QUICKSTART
    programs = {
        "squeue": FAILS_ONCE
        + f'[[ $* == *%o ]] && kill -USR1 "$BATCH" && echo "{script} {deck}" || echo RUNNING',
        "scontrol": "[[ $1 != show ]] || exit 1\n" + FAILS_ONCE + 'echo "$@"',
        "mpirun": "echo launched",
    }
    result = start_job(tmp_path, programs, name=name, WEFT_JOBS="", WEFT_LAUNCHER="mpirun")
    assert (result.returncode, result.stdout) == (75, "requeue 7\n"), result.stderr


def test_a_warning_that_the_launcher_drops_is_repeated(tmp_path):
    programs = {
        "sleep": "exec /bin/sleep 0.1",
        "mpirun": """trap 'trap "exit 75" USR1' USR1; kill -USR1 "$BATCH"
                     for _ in {1..100}; do sleep 0.1; done""",
    }
    result = start_job(tmp_path, programs)
    assert (result.returncode, result.stdout) == (75, "requeue 7\n"), result.stderr


def test_the_site_chooses_the_mpi_type_and_the_launchers_flags(tmp_path):
    def launch(launcher, **env):
        result = start_job(tmp_path, {launcher: 'echo "$@"'}, WEFT_LAUNCHER=launcher, **env)
        return result.stdout.split(str(EXECUTABLE))[0].split()

    assert launch("srun") == ["--mpi=pmix", "--cpus-per-task=1"]
    site = {"WEFT_MPI": "cray_shasta", "WEFT_LAUNCHER_FLAGS": "-l --cpu-bind=ldoms"}
    words = "--mpi=cray_shasta --cpus-per-task=1 --gpu-bind=none -l --cpu-bind=ldoms"
    assert launch("srun", SLURM_GPUS_PER_TASK="1", **site) == words.split()
    assert launch("mpirun", WEFT_LAUNCHER_FLAGS="-q") == ["--bind-to", "none", "-q"]
    assert launch("mpirun", WEFT_LAUNCHER_FLAGS="--bind-to numa") == ["--bind-to", "numa"]
    for script in (REPOSITORY / "jobs").glob("*.sbatch"):
        assert "\n#SBATCH --mem=0\n" in script.read_text()


def test_a_job_that_is_preempted_before_it_saves_goes_on_and_saves_sooner(tmp_path):
    deck = tmp_path / "deck.ini"
    deck.write_text("[checkpoint]\nevery = 30m\n")
    programs = {"mpirun": 'echo "${@: -1}"; kill -TERM "$BATCH"; exit 143'}
    last_words = [start_job(tmp_path, programs, deck=deck).stdout.strip() for _ in range(5)]
    assert last_words[1:] == [f"--checkpoint.every={time}s" for time in (600, 200, 66, 60)]


def test_a_job_that_requeues_itself_without_progress_gives_up(tmp_path):
    # Slurm answers a requeue with SIGTERM, which is no pre-emption.
    programs = {"mpirun": "exit 69", "scontrol": '[[ $1 == show ]] || kill -TERM "$BATCH"'}
    assert [start_job(tmp_path, programs).returncode for _ in range(4)] == [69, 69, 69, 1]


def test_one_script_goes_from_tuning_to_dpo_to_export(tmp_path, tiny_model):
    (tmp_path / "text.txt").write_text("some text to tune on. " * 9)
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "2+2=", "chosen": "4", "rejected": "five"}\n')
    common = {"lora.rank": 2, "data.tokenizer": "bytes", "data.sequence-length": 16}
    common |= {"train.steps": 1, "train.global-batch": 1}
    write_deck(tmp_path / "tune.ini", {**common, "data.train": "text.txt"})
    write_deck(
        tmp_path / "dpo.ini", {**common, "data.train": "pairs.jsonl", "model.task": "preference"}
    )
    # This stand-in runs each job at once, without its script.
    sbatch = """while [[ $1 == --* ]]; do shift; done; shift
        [[ $1 == export ]] || set -- train "$@"
        "$WEFT" "$@" >&2 && echo 1"""

    def tune(*decks):
        command = [REPOSITORY / "jobs/tune.sh", *decks, "my adapter", "--adapter"]
        command.append(f"--model.path={tiny_model('llama')}")
        return without_slurm(tmp_path, command, {"sbatch": sbatch})

    assert "no deck for DPO" in tune("dpo.ini", "tune.ini").stderr
    result = tune("tune.ini", "dpo.ini")
    assert result.returncode == 0, result.stderr
    assert "stored adapters" in result.stderr
    assert (tmp_path / "my adapter/adapter_model.safetensors").exists()
    assert "already holds" in tune("tune.ini", "dpo.ini").stderr
