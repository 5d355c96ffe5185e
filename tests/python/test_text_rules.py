"""The rules by which files and rows become tokens, seen through weft's commands."""

import json
import shutil

import pytest

from generating import write_reciter
from harness import tasks, weft, write_megatron

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 2000000\n"


@pytest.fixture(scope="module")
def reciter(words, tmp_path_factory):
    """A model with the word tokenizer. Shared: do not edit."""
    folder = write_reciter(tmp_path_factory.mktemp("reciter"), list(range(100, 120)))
    return shutil.copytree(words, folder, dirs_exist_ok=True)


@pytest.mark.parametrize(
    "name",
    [
        *["m/config.json", "m/tokenizer.json", "m/tokenizer_config.json", "m/model.safetensors"],
        *["d/a.txt", "d/a.jsonl.zst", "d/a.bin", "d/a.idx", "d/bare.bin", "deck.ini"],
    ],
)
def test_a_git_lfs_pointer_is_named(name, reciter, tmp_path):
    shutil.copytree(reciter, tmp_path / "m")
    (tmp_path / "d").mkdir()
    write_megatron(tmp_path / "d/a", [list(range(99))])
    deck = "[model]\npath = m\n[data]\ntrain = d\ntoken-type = uint16\n[train]\nsteps = 1\n"
    (tmp_path / "deck.ini").write_text(deck + "global-batch = 1\n")
    (tmp_path / name).write_text(LFS_POINTER)
    result = weft("train", "deck.ini", cwd=tmp_path, expect=2)
    assert f"{name} is a Git LFS pointer" in result.stderr
