"""The command line as a user meets it: refusals, deck.ini, progress, help, completion."""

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

import pytest

from harness import REPOSITORY, assert_identical, read_tensors, weft, write_deck, write_megatron
from harness.launch import EXECUTABLE, environment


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
        ("--parallel.tensor=3", ["parallel.tensor", "3"]),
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
    assert (second / "deck.ini").read_text() == deck


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--data.train=0.5 $SCRATCH/web"], "variables are not replaced"),
        (["--train.global-batch="], "train.global-batch is not set"),
        (["--data.train=1 a", "--data.train=b"], "all sources, or to none"),
    ],
)
def test_show_deck_refuses_what_train_will(new_run, tiny_config, options, phrase):
    run = new_run(tiny_config("llama"))
    for command in ("show-deck", "train"):
        assert phrase in weft(command, run.deck, *options, expect=2).stderr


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


def test_users_text_reaches_the_log_escaped(new_run, tiny_config, words, tmp_path):
    rows = tmp_path / "\x1b[2J.jsonl"
    rows.write_text(json.dumps({"text": "w5", "label": "\x1b]0;x\x07\0\nweft: forged"}) + "\n")
    settings = {"data.train": tmp_path / "*.jsonl", "data.tokenizer": words}
    result = new_run(tiny_config("bert"), {**settings, "model.task": "classify"}).train(expect=2)
    assert r"\x1b[2J.jsonl" in result.stdout
    assert r"\x1b]0;x\x07\x00" in result.stderr
    assert "id2label" in result.stderr
    assert not re.search("[\x00-\x09\x0b-\x1f]|^weft: forged", result.output, re.MULTILINE)


def test_no_command_sends_escape_codes_to_a_terminal(new_run, tiny_config, tmp_path):
    name = "\x1b[2J\x9b"
    folder = tmp_path / name
    folder.mkdir()
    (folder / "a.txt").write_text("some text " * 20)
    # A deck refuses control characters in its values, but its own folder may have them.
    relative = {"data.train": "a.txt", "data.valid": "a.txt", "run.dir": "run"}
    settings = {**new_run(tiny_config("llama")).settings, **relative, "data.tokenizer": "bytes"}
    deck = write_deck(folder / "deck.ini", settings)
    for command in [
        ["train", deck],
        ["eval", deck],
        ["show-deck", deck],
        ["show-deck", deck, "--key=run.dir"],
        ["tokenize", folder / "a.txt", "--tokenizer=bytes", f"--output={folder}/a"],
        ["export", folder / "run", folder / "model"],
        ["upcycle", folder / "model", folder / "moe", "--experts=2", "--top-k=2"],
        ["inspect", folder / "run"],
        ["inspect", folder / "run", "--json"],
        ["report", folder / "run", f"--output={folder}/report.html"],
        ["generate", folder / "run", f"--prompt={name}", "--max-tokens=1"],
    ]:
        shown = on_a_terminal([EXECUTABLE, *command]).replace("\r\x1b[K", "")
        assert "[2J" in shown, command
        assert not re.search("[\x1b\x9b]", shown), command
    assert weft("show-deck", deck, "--key=run.dir").stdout == f"{folder}/run\n"


def test_eval_says_that_the_weights_are_random(new_run, tiny_config, tokens):
    run = new_run(tiny_config("llama"), {"data.valid": tokens, "data.sequence-length": 128})
    result = run.command("eval")
    assert result.last_json()["weights"] == "random"
    assert "random weights" in result.stderr
    run.train()
    assert "weights" not in run.evaluate()
