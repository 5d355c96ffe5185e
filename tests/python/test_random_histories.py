"""Plays seeded random sequences of ordinary commands in one project folder.

After each command, no finished work and no file of the user's is gone, and a run that reports
success equals the unbroken run of the inputs that it names. WEFT_HISTORIES=N plays N seeds.
"""

import configparser
import functools
import json
import os
import random
import shutil
import signal
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import h5py
import pytest
from safetensors.numpy import load_file

from endless_runs import step_of
from harness import assert_identical, random_tokens, read_tensors, weft, write_deck, write_megatron
from harness.models import VOCABULARY
from preloads import preloading

SEEDS = range(int(os.environ.get("WEFT_HISTORIES", "3")))
COMMANDS = 20
STEPS = 16
DEFAULT_KEEP = 3
RESULTS = ("loss", "grad_norm", "lr", "tokens", "valid_loss")
DECK = {
    "model.path": "base",
    "data.train": ["ids", "text.txt"],
    "data.valid": "valid",
    "data.eos": 3,
    "data.sequence-length": 8,
    "train.steps": STEPS,
    "train.global-batch": 2,
    "train.precision": "fp32",
    "train.deterministic": True,
    "train.eval-every": 3,
    "checkpoint.every": 2,
}
# These edits change no result.
HARMLESS_EDITS = {
    "checkpoint.every": [1, 2, 3, "30m"],
    "checkpoint.async": [True, False],
    "memory.recompute": ["none", "full"],
}


class Inputs(NamedTuple):
    """Which of two versions each input has, and the deck's learning rate."""

    weights: int = 0
    tokenizer: int = 0
    ids: int = 0
    text: int = 0
    lr: float = 0.01


INPUT_FILES = {
    "weights": "base/model.safetensors",
    "tokenizer": "base/tokenizer.json",
    "ids": "ids.bin",
    "text": "text.txt",
}


def lines_in(*files):
    texts = [file.read_text() for file in files if file.exists()]
    return [json.loads(line) for text in texts for line in text.splitlines()]


def results_of(line):
    return {name: line.get(name) for name in RESULTS}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def lay_out(tmp_path_factory, one_rank, tiny_config, words):
    """lay_out(folder, inputs): puts those inputs there. A swap keeps a file's size and mtime."""
    versions = [tmp_path_factory.mktemp("version") for _ in range(2)]
    for version, folder in enumerate(versions):
        weft("export", one_rank(tiny_config("llama"), {"train.seed": version}).dir, folder / "base")
        tokenizer = json.loads((words / "tokenizer.json").read_text())
        tokenizer["model"]["vocab"] |= {"w5": 5 + version, "w6": 6 - version}
        (folder / "base/tokenizer.json").write_text(json.dumps(tokenizer))
        write_megatron(folder / "ids", [random_tokens(200, VOCABULARY, version)])
        write_megatron(folder / "valid", [random_tokens(30, VOCABULARY, 9)])
        (folder / "text.txt").write_text(f"w5 w6 w{7 + version} " * 50)

    def put(folder, inputs):
        if not (folder / "base").exists():
            shutil.copytree(versions[0], folder, dirs_exist_ok=True)
        for name, file in INPUT_FILES.items():
            before = (folder / file).stat()
            (folder / file).write_bytes((versions[getattr(inputs, name)] / file).read_bytes())
            os.utime(folder / file, ns=(before.st_atime_ns, before.st_mtime_ns))

    return put


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, lay_out):
    """unbroken(inputs): the folder of a run that nothing disturbed, and that kept every step."""

    @functools.cache
    def train(inputs):
        folder = tmp_path_factory.mktemp("unbroken")
        lay_out(folder, inputs)
        settings = {**DECK, "optimizer.lr": inputs.lr, "run.dir": "run"}
        settings |= {"checkpoint.every": 1, "checkpoint.keep": STEPS}
        weft("train", write_deck(folder / "deck.ini", settings))
        return folder / "run"

    return train


@dataclass
class KnownRun:
    """What the user knows about one run."""

    dir: Path
    origin: Path | None = None  # Its run.from.
    inputs: Inputs | None = None  # Those that its checkpoints came from.
    first_step: int | None = 1  # That of a branch is known once it has taken a step.
    keeps_all: bool = False  # A job with a high checkpoint.keep has saved.
    uses_saved_deck: bool = False

    def checkpoints(self):
        return {step_of(folder): folder for folder in self.dir.glob("checkpoints/step-*")}

    def newest(self):
        return max(self.checkpoints(), default=0)

    def lines(self):
        return lines_in(self.dir / "metrics.jsonl")

    def every_loss(self):
        """The losses in all its files of metrics, including those that a start has set aside."""
        return {
            (line["step"], line["loss"]) for line in lines_in(*self.dir.rglob("metrics*.jsonl"))
        }


class User:
    """Each public method is a command, and asserts what that command promises."""

    def __init__(self, folder, seed, lay_out, unbroken):
        self.folder = folder
        self.random = random.Random(seed)
        self.lay_out = lay_out
        self.unbroken = unbroken
        self.edits = {}
        self.runs = []
        self._set_inputs(Inputs())
        self.start_another()

    def train(self):
        self._train(stop_at=self.random.randint(1, 4) + self.run.newest())

    def resume_to_the_end(self):
        self._train()

    def stop(self):
        self._train(self.random.choice([signal.SIGUSR1, signal.SIGINT, signal.SIGTERM]))

    def kill(self):
        self._train(signal.SIGKILL)

    def start_another(self):
        self.run = KnownRun(self._new_name())
        self.runs.append(self.run)
        self.run.dir.mkdir()
        (self.run.dir / "notes.txt").write_text("What this run is for.")

    def return_to_a_run(self):
        """Also puts back the inputs that the run had."""
        self.run = self.random.choice(self.runs)
        self._set_inputs(self.run.inputs or self.inputs)

    def branch(self):
        parent = self.run
        if not parent.checkpoints():
            return self.train()
        step = self.random.choice(sorted(parent.checkpoints()))
        self.start_another()
        self.run.origin = self.random.choice([parent.dir, parent.checkpoints()[step]])
        self.run.first_step = None
        self.run.inputs = parent.inputs
        number = self.random.choice([None, signal.SIGKILL])
        return self._train(number, parent.newest() + 2, origin_is_there=True)

    def copy_the_run(self):
        original = self.run
        self.run = replace(original, dir=self._new_name())
        self.runs.append(self.run)
        shutil.copytree(original.dir, self.run.dir)
        self.run.uses_saved_deck = (self.run.dir / "deck.ini").exists()
        self.train()

    def export(self):
        before = contents(self.folder)
        target = self.folder / self.random.choice(["base", "exported", f"exported-{len(before)}"])
        works = self.run.checkpoints() and not target.exists()
        weft("export", self.run.dir, target, expect=0 if works else 2)
        assert before.items() <= contents(self.folder).items()
        if works:
            reference = self._reference(self.run.inputs, self.run.newest())
            assert_identical(load_file(target / "model.safetensors"), read_tensors(reference))
            tokenizer = self.unbroken(self.run.inputs).parent / INPUT_FILES["tokenizer"]
            assert (target / "tokenizer.json").read_bytes() == tokenizer.read_bytes()

    def edit_the_deck(self):
        key = self.random.choice(sorted(HARMLESS_EDITS))
        self.edits[key] = self.random.choice(HARMLESS_EDITS[key])
        self._set_inputs(self.inputs._replace(lr=self.random.choice([self.inputs.lr, 0.01, 0.02])))
        self.train()

    def swap_an_input(self):
        name = self.random.choice(sorted(INPUT_FILES))
        self._set_inputs(self.inputs._replace(**{name: 1 - getattr(self.inputs, name)}))
        self.train()

    def _new_name(self):
        return self.folder / f"run-{len(self.runs)}"

    def _set_inputs(self, inputs):
        self.inputs = inputs
        self.lay_out(self.folder, inputs)
        write_deck(self.folder / "deck.ini", {**DECK, **self.edits, "optimizer.lr": inputs.lr})

    def _reference(self, inputs, step):
        return self.unbroken(inputs) / f"checkpoints/step-{step:08}"

    def _command(self):
        """The arguments that train the current run, and the inputs that they name."""
        run = self.run
        if run.uses_saved_deck:
            saved = configparser.ConfigParser(strict=False, interpolation=None)
            saved.read(run.dir / "deck.ini")
            named = self.inputs._replace(lr=saved.getfloat("optimizer", "lr"))
            return [run.dir / "deck.ini"], named
        origin = [f"--run.from={run.origin}"] if run.origin else []
        return [self.folder / "deck.ini", f"--run.dir={run.dir}", *origin], self.inputs

    def _signal_somewhere(self, number):
        """The environment that sends the signal in start-up, a step, a validation or a save."""
        places = {str(self.folder): 40, "/metrics.jsonl": 6, "/valid.bin": 12, "/.unpublished-": 9}
        path, calls = self.random.choice(list(places.items()))
        call = self.random.randint(1, calls)
        print(f"  {number.name} at call {call} on {path}")
        return preloading(
            "failing_file", FAILING_PATH=path, FAILING_CALL=call, FAILING_SIGNAL=int(number)
        )

    def _train(self, number=None, stop_at=STEPS, origin_is_there=False):
        run = self.run
        arguments, named = self._command()
        keeps_all = self.random.random() < 0.15
        arguments += [f"--run.stop-at={stop_at}"] + ["--checkpoint.keep=100"] * keeps_all
        env = self._signal_somewhere(number) if number else None
        files, steps, losses = contents(self.folder), sorted(run.checkpoints()), run.every_loss()
        result = weft("train", *arguments, env=env, expect=None)
        print(f"  {result.command}\n  {named}: status {result.status}\n{result.output}")

        allowed = {0, -number if number == signal.SIGKILL else 75} if number else {0}
        if run.inputs not in (None, named):
            allowed = allowed - {0} | {2}
        elif run.origin and not steps and not origin_is_there:
            allowed.add(2)  # The parent may have pruned the branch's origin since.
        assert result.status in allowed

        after = contents(self.folder)
        changed = {path for path, content in files.items() if after.get(path) != content}
        may_change = [".lock", "checkpoints/.unpublished-"]
        if result.status != 2:
            may_change += ["deck.ini", "metrics", "events.", "checkpoints/", "cache/", ".origins"]
        prefixes = tuple(f"{run.dir}/{name}" for name in may_change)
        assert not [path for path in changed if not str(path).startswith(prefixes)]
        assert losses <= run.every_loss()
        if result.status == 2:
            return

        self._assert_checkpoints_stay(steps)
        if run.newest() > max(steps, default=0):
            run.inputs = run.inputs or named
            run.keeps_all |= keeps_all
            self._assert_unbroken(named)
        last = max((line["step"] for line in run.lines()), default=0)
        if result.status == 0 and run.checkpoints():
            assert last == run.newest() >= min(stop_at, STEPS)
            self._assert_unbroken(named, validated=True)
        if result.status == 75 and (run.dir / "metrics.jsonl") in changed | after.keys() - files:
            assert last == run.newest()

    def _assert_checkpoints_stay(self, before):
        run = self.run
        now = sorted(run.checkpoints())
        known = sorted({*before, *now})
        assert set(known if run.keeps_all else known[-DEFAULT_KEEP:]) <= set(now)
        scores = [
            (line["valid_loss"], line["step"]) for line in run.lines() if "valid_loss" in line
        ]
        saved_scores = [score for score in scores if score[1] in known]
        assert not saved_scores or min(saved_scores)[1] in now

    def _assert_unbroken(self, inputs, validated=False):
        run = self.run
        step = run.newest()
        checkpoint, reference = run.checkpoints()[step], self._reference(inputs, step)
        for group in ("model", "optimizer/exp_avg", "optimizer/exp_avg_sq"):
            assert_identical(read_tensors(checkpoint, group), read_tensors(reference, group))
        with h5py.File(checkpoint / "index.h5") as ours, h5py.File(reference / "index.h5") as other:
            assert bytes(ours["files/tokenizer.json"][()]) == bytes(
                other["files/tokenizer.json"][()]
            )

        run.first_step = run.first_step or run.lines()[0]["step"]
        expected = lines_in(self.unbroken(inputs) / "metrics.jsonl")[run.first_step - 1 : step]
        actual = run.lines()[: len(expected)]
        assert [line["step"] for line in actual] == [line["step"] for line in expected]
        if not validated:  # The next start makes up the last step's validation.
            actual[-1]["valid_loss"] = expected[-1].get("valid_loss")
        assert [results_of(line) for line in actual] == [results_of(line) for line in expected]


WEIGHTS = {
    User.train: 4,
    User.stop: 3,
    User.kill: 4,
    User.resume_to_the_end: 1,
    User.branch: 2,
    User.export: 2,
    User.copy_the_run: 2,
    User.edit_the_deck: 2,
    User.swap_an_input: 2,
    User.start_another: 1,
    User.return_to_a_run: 3,
}


@pytest.mark.parametrize("seed", SEEDS)
def test_no_history_loses_work_or_changes_a_result(tmp_path, lay_out, unbroken, seed):
    user = User(tmp_path, seed, lay_out, unbroken)
    for command in user.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=COMMANDS):
        print(command.__name__, user.run.dir.name)
        command(user)
