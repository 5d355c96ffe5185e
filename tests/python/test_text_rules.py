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


@pytest.mark.parametrize(
    ("tokenizer_end", "stops", "exported"),
    [("[MASK]", 1, [1, 4]), ("[MASK]", None, [3, 4]), (None, 1, [1, 3]), ("[SEP]", None, None)],
)
def test_an_export_stops_at_the_token_that_was_taught(
    tokenizer_end, stops, exported, reciter, new_run, tmp_path
):
    model = shutil.copytree(reciter, tmp_path / "m")
    config = json.loads((model / "config.json").read_text()) | {"eos_token_id": 3}
    (model / "config.json").write_text(json.dumps(config))
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": tokenizer_end}))
    if stops is not None:
        (model / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    rows = tasks.write_rows(tmp_path / "a.jsonl", [{"prompt": "w5", "completion": "w6"}] * 4)
    run = new_run(model, {"data.train": rows})
    run.train()
    weft("export", run.dir, tmp_path / "out")
    file = tmp_path / "out/generation_config.json"
    assert (json.loads(file.read_text())["eos_token_id"] if file.exists() else None) == exported


def test_an_unfollowed_setting_is_named_when_the_text_is_cached(reciter, new_run, tmp_path):
    model = shutil.copytree(reciter, tmp_path / "m")
    (model / "tokenizer_config.json").write_text(
        '{"eos_token": "[SEP]", "fix_mistral_regex": true}'
    )
    rows = tasks.write_rows(tmp_path / "a.jsonl", [{"prompt": "w5", "completion": "w6"}] * 4)
    settings = {"data.train": rows, "data.valid": rows, "data.cache": tmp_path / "cache"}
    first, second = (new_run(model, settings).train().stdout for _ in range(2))
    assert "tokenising" not in second
    assert first.count("fix_mistral_regex") == second.count("fix_mistral_regex") == 1


def test_a_file_of_empty_rows_is_refused(reciter, new_run, tmp_path):
    tasks.write_rows(tmp_path / "a.jsonl", [{"text": ""}, {"text": "w5 " * 99}])
    tasks.write_rows(tmp_path / "b.jsonl", [{"text": "", "content": "w5"}] * 99)
    run = new_run(reciter, {"data.train": tmp_path / "*.jsonl", "data.eos": "[SEP]"})
    assert "b.jsonl has no rows with text" in run.train(expect=2).stderr
