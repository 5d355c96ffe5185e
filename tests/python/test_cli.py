"""The command line as a user meets it: refusals, deck.ini, progress, completion, installation."""

import fcntl
import json
import os
import pty
import re
import shlex
import shutil
import struct
import subprocess
import termios
from pathlib import Path

import pytest

from harness import REPOSITORY, assert_identical, read_tensors, weft, write_megatron
from harness.launch import EXECUTABLE, environment

BUILD = EXECUTABLE.parents[1]


def assert_one_refusal(run, overrides, *phrases):
    """Both ranks exit with 2 by themselves, one says why, and nothing was written."""
    words = [str(EXECUTABLE), "train", str(run.deck), *overrides]
    result = subprocess.run(
        ["mpirun", "-n", "2", "sh", "-c", '"$@"; echo "status $?"', "sh", *words],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert re.findall(r"^status (\d+)", result.stdout, re.MULTILINE) == ["2", "2"], result
    (message,) = re.findall(r"^weft: .*", result.stderr, re.MULTILINE)
    for phrase in phrases:
        assert phrase in message
    assert not run.dir.exists()


@pytest.mark.parametrize(
    ("override", "phrases"),
    [
        ("--optimizer.warmup-step=1", ["Did you mean optimizer.warmup-steps?"]),
        ("--data.train=/no/such/tokens", ["/no/such/tokens"]),
        ("--model.path=/no/such/model", ["/no/such/model"]),
        ("--train.global-batch=3", ["train.global-batch", "3"]),
        ("--data.mask-rate=0.1", ["only model.task=masked"]),
    ],
)
def test_a_bad_override_is_refused_once(new_run, tiny_config, override, phrases):
    assert_one_refusal(new_run(tiny_config("llama")), [override], *phrases)


def test_a_misspelt_key_is_refused_with_its_line(new_run, tiny_config):
    run = new_run(tiny_config("llama"), {"train.micro-bach": 2})
    line = run.deck.read_text().splitlines().index("micro-bach = 2") + 1
    assert_one_refusal(run, [], f"{run.deck}, line {line}", "Did you mean train.micro-batch?")


def test_a_token_file_that_is_cut_off_is_refused(new_run, tiny_config, tmp_path):
    prefix = write_megatron(tmp_path / "cut", [[1] * 1000])
    os.truncate(f"{prefix}.bin", 1000)
    assert_one_refusal(new_run(tiny_config("llama"), {"data.train": prefix}), [], "cut.bin")


def test_a_token_outside_the_vocabulary_ends_all_ranks(new_run, tiny_config, tmp_path):
    ids = [1] * 1000
    ids[60] = 259  # In the first batch of the second rank alone.
    run = new_run(tiny_config("llama"), {"data.train": write_megatron(tmp_path / "big", [ids])})
    result = run.train(ranks=2, expect=2, timeout=60)
    (message,) = re.findall(r"^weft: .*", result.stderr, re.MULTILINE)
    assert "259" in message
    assert "big" in message
    assert not run.checkpoints()


def test_a_loss_that_is_not_finite_leaves_the_last_checkpoint(new_run, tiny_config):
    settings = {"train.steps": 9, "optimizer.name": "sgd", "checkpoint.every": 2}
    run = new_run(tiny_config("gpt2"), {**settings, "checkpoint.keep": 1})
    run.train({"run.stop-at": 2})
    before = {file: file.read_bytes() for file in run.checkpoint().iterdir()}
    explode = {"optimizer.lr": 1e30, "run.allow-change": "optimizer.lr"}
    result = run.train(explode, ranks=2, expect=1, timeout=60)
    (message,) = re.findall(r"^weft: .*", result.stderr, re.MULTILINE)
    assert "step 4" in message
    assert {file: file.read_bytes() for file in run.checkpoint().iterdir()} == before


def test_deck_ini_repeats_the_run_from_anywhere(tiny_config, tmp_path):
    folder = tmp_path / "my decks #1"
    shutil.copytree(tiny_config("gpt2", resid_pdrop=0.1).parent, folder)
    shutil.copy(REPOSITORY / "README.md", folder / "text.txt")
    (folder / "small.ini").write_text(
        "model.path = config.json\n[data]\ntrain = text.txt\ntokenizer = bytes\n"
        "[train]\nsteps = 3\nglobal-batch = 2\nseed = 7\ndeterministic = true\n"
    )
    weft("train", folder / "small.ini", "--optimizer.lr=1e-2", "--model.set=n_layer=1", cwd=folder)
    first, second = folder / "runs/small", tmp_path / "again"
    weft("train", first / "deck.ini", "--run.dir=again", cwd=tmp_path)

    last = "checkpoints/step-00000003"
    assert_identical(read_tensors(second / last), read_tensors(first / last))
    deck = (first / "deck.ini").read_text()
    assert "sequence-length = 128\n" in deck
    assert (second / "deck.ini").read_text() == deck.replace(f'"{first}"', str(second))


def test_the_commands_of_the_readme_run(new_run, tiny_config, tmp_path):
    source = new_run(tiny_config("gpt2"), {"data.tokenizer": "bytes"})
    source.train()
    weft("export", source.dir, tmp_path / "gpt2")
    readme = (REPOSITORY / "README.md").read_text()
    deck, commands = re.search(r"```ini\n(.*?)```\s+```sh\n(.*?)```", readme, re.DOTALL).groups()
    (tmp_path / "my.ini").write_text(re.sub(r"steps = \d+", "steps = 2", deck))
    for text in ("notes/a.txt", "held-out.txt"):
        (tmp_path / text).parent.mkdir(exist_ok=True)
        (tmp_path / text).write_text(readme * 3)
    (tmp_path / "build/cpu").mkdir(parents=True)
    (tmp_path / "build/cpu/bin").symlink_to(EXECUTABLE.parent)
    subprocess.run(
        ["bash", "-ec", commands], cwd=tmp_path, env=environment(), check=True, timeout=120
    )
    assert (tmp_path / "report.html").exists()
    assert (tmp_path / "my-model/model.safetensors").exists()


def test_the_manual_lists_the_keys_of_help():
    in_help = set(re.findall(r"--([a-z]+\.[a-z0-9-]+)=", weft("train", "--help").stdout))
    manual = (REPOSITORY / "docs/deck.md").read_text()
    in_manual = set(re.findall(r"^\| `([a-z]+\.[a-z0-9-]+)`", manual, re.MULTILINE))
    assert in_manual == in_help - {"section.key"}


def test_commands_explain_themselves():
    commands = re.findall(r"^  ([a-z]+)  ", weft("--help").stdout, re.MULTILINE)
    assert {"train", "eval", "verify", "report"} <= set(commands)
    for command in commands:
        assert weft(command, "--help").stdout.startswith(f"Usage: weft {command}")
    assert "Did you mean train?" in weft("trian", expect=2).stderr
    assert re.fullmatch(r"weft \d+\.\d+\.\d+ \((CPU|CUDA)\)\n", weft("--version").stdout)


def on_a_terminal(command, keys=b""):
    """What `command` shows on a terminal of 100 columns, once `keys` are typed."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    env = {**environment(), "TERM": "xterm", "INPUTRC": os.devnull, "HISTFILE": os.devnull}
    command = ["timeout", "--foreground", "60", *map(str, command)]
    with subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, env=env, start_new_session=True
    ) as process:
        os.close(theirs)
        os.write(ours, keys)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012
            while True:
                shown += os.read(ours, 4096)
    os.close(ours)
    assert process.returncode == 0, shown
    return shown.decode()


def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_log(new_run, tiny_config):
    run = new_run(tiny_config("llama"), {"train.steps": 3, "checkpoint.every": "off"})
    shown = on_a_terminal(["mpirun", "-n", "2", EXECUTABLE, "train", run.deck])
    assert re.search(r"\[#+\] step 3/3  loss \d", shown)
    log = run.train({"run.dir": run.folder / "log"}, ranks=2, env={"TERM": "xterm"}).stdout
    assert re.search(r"^step 3/3  loss \d.* tokens/s", log, re.MULTILINE)
    assert "\x1b" not in log


def test_bash_completes_commands_keys_values_and_files(tmp_path):
    (tmp_path / "small.ini").touch()
    start = tmp_path / "bashrc"
    start.write_text(
        weft("completion").stdout
        + f'cd {shlex.quote(str(tmp_path))}\nweft() {{ echo "got: $*"; }}\n'
    )
    keys = b"weft tr\tsm\t--optimizer.sch\tw\t--memory.recompute f\t--run.from=sm\t\nexit\n"
    assert (
        "got: train small.ini --optimizer.schedule=wsd --memory.recompute full --run.from=small.ini"
        in on_a_terminal(["bash", "--rcfile", start, "-i"], keys)
    )


@pytest.mark.parametrize("deck", sorted((REPOSITORY / "input").glob("*.ini")), ids=lambda p: p.stem)
def test_each_example_deck_trains_when_shrunk(deck, tokens, tiny_config, tmp_path):
    llama = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    llama |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 264}
    shape = {"n_embd": 24, "n_layer": 1} if "gpt2" in deck.stem else llama
    small = (
        "--data.valid= --data.sequence-length=16 --train.global-batch=2 --train.micro-batch=1 "
        "--parallel.tensor=1 --parallel.pipeline=1 --parallel.virtual-stages=1 --run.stop-at=1"
    )
    overrides = [f"--model.set={key}={value}" for key, value in shape.items()]
    overrides.append("--parallel.expert=1")
    if "moe" in deck.stem:
        overrides.append("--model.set=moe_intermediate_size=8")
    if deck.stem == "upcycled":
        dense = REPOSITORY / "input/quickstart.ini"
        weft("train", dense, f"--data.train={tokens}", *small.split(), *overrides, cwd=tmp_path)
        weft("upcycle", "runs/quickstart", "moe", "--experts=4", "--top-k=2", cwd=tmp_path)
        overrides = ["--parallel.expert=1", "--model.path=moe", "--data.continue-from=moe"]
    if "bert" in deck.stem:
        overrides = [f"--model.path={tiny_config('bert')}", "--data.tokenizer=bytes"]
        tokens = tmp_path / "rows.jsonl"
        tokens.write_text('{"text": "good", "label": "positive"}\n{"text": "bad", "label": 0}\n')
    weft("train", deck, f"--data.train={tokens}", *small.split(), *overrides, cwd=tmp_path)
    assert (tmp_path / "runs" / deck.stem / "checkpoints/step-00000001").is_dir()


@pytest.mark.skipif(
    not Path("/usr/share/games/fortunes").is_dir(), reason="needs Debian's fortunes"
)
def test_the_quick_start_learns(tmp_path):
    shutil.copytree(REPOSITORY / "input", tmp_path / "input")
    subprocess.run([REPOSITORY / "scripts/quickstart-text", tmp_path / "build/text"], check=True)
    weft("train", "input/quickstart.ini", "--run.stop-at=100", ranks=2, cwd=tmp_path)
    lines = (tmp_path / "runs/quickstart/metrics.jsonl").read_text().splitlines()
    assert json.loads(lines[0])["loss"] > 5
    # Knowing only how common each byte is would give 3.2.
    assert json.loads(lines[-1])["valid_loss"] < 2.9


@pytest.mark.skipif(not (BUILD / "cmake_install.cmake").exists(), reason="needs the build folder")
@pytest.mark.parametrize("way", ["install", "archive"])
def test_the_installed_program_trains_outside_the_checkout(way, tokens, tmp_path):
    if way == "install":
        subprocess.run(["cmake", "--install", BUILD, "--prefix", tmp_path / "prefix"], check=True)
    else:
        subprocess.run(["cpack", "-B", tmp_path], cwd=BUILD, check=True)
        shutil.unpack_archive(next(tmp_path.glob("weft-*.tar.gz")), tmp_path)
    (program,) = tmp_path.glob("*/bin/weft")
    deck = program.parents[1] / "share/weft/input/quickstart.ini"
    command = [program, "train", deck, f"--data.train={tokens}", "--data.valid=", "--run.stop-at=1"]
    subprocess.run(command, cwd=tmp_path, env=environment(), check=True, timeout=60)
    assert (tmp_path / "runs/quickstart/checkpoints/step-00000001/index.h5").exists()
