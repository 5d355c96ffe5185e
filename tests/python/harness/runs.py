"""Decks, and the metrics and checkpoints of a run."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
from numpy.typing import NDArray

from harness.launch import Result, weft

# Maps "section.key" to a value. A list repeats the key; None leaves it out.
Settings = Mapping[str, Any]
Tensors = dict[str, NDArray[Any]]


def _entries(settings: Settings) -> Iterator[tuple[str, str]]:
    for key, values in settings.items():
        for value in values if isinstance(values, list) else [values]:
            if value is not None:
                yield key, str(value).lower() if isinstance(value, bool) else str(value)


def as_options(settings: Settings) -> list[str]:
    return [f"--{key}={value}" for key, value in _entries(settings)]


def write_deck(path: Path, settings: Settings) -> Path:
    sections: dict[str, str] = defaultdict(str)
    for name, value in _entries(settings):
        section, key = name.split(".", 1)
        sections[section] += f"{key} = {value}\n"
    path.write_text("\n".join(f"[{section}]\n{lines}" for section, lines in sections.items()))
    return path


def read_tensors(checkpoint: Path, group: str = "model") -> Tensors:
    with h5py.File(checkpoint / "index.h5") as index:
        return {name: dataset[()] for name, dataset in index[group].items()}


class Run:
    """A deck in `folder`, whose run.dir is `folder`/run."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder = folder
        self.dir = folder / "run"
        self.settings = {**settings, "run.dir": self.dir}
        self.deck = write_deck(folder / "deck.ini", self.settings)

    def command(
        self,
        name: str,
        overrides: Settings | None = None,
        *arguments: object,
        ranks: int | None = 1,
        **launch: Any,
    ) -> Result:
        """Runs `weft NAME DECK`. `launch` takes expect, env and timeout, as weft() does."""
        options = as_options(overrides or {})
        return weft(name, self.deck, *arguments, *options, ranks=ranks, cwd=self.folder, **launch)

    def train(self, overrides: Settings | None = None, **launch: Any) -> Result:
        return self.command("train", overrides, **launch)

    def least_device_bytes(self, overrides: Settings, **launch: Any) -> float:
        """What a refused run says that it needs, to three digits."""
        message = self.train({**overrides, "memory.limit": 1}, expect=2, **launch).stderr
        need = re.search(r"needs (\S+) ([KM])iB", message)
        assert need, message
        return float(need[1]) * {"K": 2**10, "M": 2**20}[need[2]]

    def evaluate(self, overrides: Settings | None = None, *arguments: object, **launch: Any) -> Any:
        """The JSON line of `weft eval`."""
        return self.command("eval", overrides, *arguments, **launch).last_json()

    def metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.dir / "metrics.jsonl").read_text().splitlines()]

    def column(self, key: str) -> list[Any]:
        return [line[key] for line in self.metrics()]

    def checkpoints(self) -> list[Path]:
        return sorted(self.dir.glob("checkpoints/step-" + "[0-9]" * 8))

    def checkpoint(self, step: int | None = None) -> Path:
        """That step's checkpoint folder, or the newest."""
        if step is None:
            return self.checkpoints()[-1]
        return self.dir / f"checkpoints/step-{step:08}"

    def tensors(self, group: str = "model", step: int | None = None) -> Tensors:
        return read_tensors(self.checkpoint(step), group)

    def gradients(self) -> Tensors:
        """The first step's gradients, after any clipping: AdamW's first moment is a multiple."""
        share = 1 - self.settings.get("optimizer.beta1", 0.9)
        moments = self.tensors("optimizer/exp_avg", step=1)
        return {name: moment / share for name, moment in moments.items()}
