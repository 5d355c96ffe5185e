"""A run knows what it came from by content: weights, config, tokenizer, data and checkpoints."""

import os
import shutil

import h5py
import pytest

from harness import Run, assert_identical, random_tokens, weft, write_megatron
from harness.models import VOCABULARY

STEPS = {"train.steps": 6, "checkpoint.every": 1, "checkpoint.keep": 6}


@pytest.fixture(scope="module")
def bases(one_rank, tiny_config, words, tmp_path_factory):
    """Two Hugging Face folders that differ in their weights alone. Shared: do not edit."""
    run = one_rank(tiny_config("llama"), {**STEPS, "data.tokenizer": words})
    folders = [tmp_path_factory.mktemp("exports") / "base" for _ in range(2)]
    for step, folder in enumerate(folders, 1):
        weft("export", run.checkpoint(step), folder)
    return folders


@pytest.fixture
def parent(one_rank, tiny_config):
    """A run with a checkpoint of each of its six steps. Shared: do not edit."""
    return one_rank(tiny_config("llama"), STEPS)


def copy_steps(parent, folder, *steps):
    """Makes `folder` look as the parent's did when it held just those steps."""
    shutil.rmtree(folder, ignore_errors=True)
    for step in steps:
        source = parent.checkpoint(step)
        shutil.copytree(source, folder / "checkpoints" / source.name)
    return folder


def overwrite_unseen(path, offset, content):
    """Changes a file and keeps its size and mtime, as `rsync --inplace -t` can."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def swap_two_words(folder):
    file = folder / "tokenizer.json"
    text = file.read_text()
    file.write_text(text.replace('"w5"', '"x"').replace('"w6"', '"w5"').replace('"x"', '"w6"'))


def saved_tokenizer(run):
    with h5py.File(run.checkpoint() / "index.h5") as index:
        return index["files/tokenizer.json"][()].tobytes()


def test_other_base_weights_are_refused_whatever_is_allowed(new_run, bases, tmp_path):
    base = shutil.copytree(bases[0], tmp_path / "base")
    run = new_run(base, STEPS)
    run.train({"run.stop-at": 1})
    other = {"model.path": bases[1], "run.allow-change": "model.path"}
    assert run.train(other, ranks=2, expect=2).stderr.count("choose a new run.dir") == 1
    overwrite_unseen(base / "model.safetensors", 0, (bases[1] / "model.safetensors").read_bytes())
    assert "new run.dir" in run.train(expect=2).stderr
    assert "new run.dir" in run.train({"model.path": base / "config.json"}, expect=2).stderr
    assert run.column("step") == [1]

    renamed = shutil.copytree(bases[0], tmp_path / "renamed")
    assert "changed" not in run.train({"model.path": renamed, "run.stop-at": 2}).stdout
    (renamed / "model.safetensors").unlink()
    run.train({"model.path": renamed, "run.stop-at": 3})
    # The run still knows its weights after a start that could not see them.
    run.train({"model.path": shutil.copytree(bases[1], tmp_path / "p2/renamed")}, expect=2)


def test_keys_that_a_resume_would_ignore_cannot_change(new_run, tiny_config, parent):
    run = new_run(tiny_config("llama"), {**STEPS, "data.continue-from": parent.checkpoint(1)})
    run.train({"run.stop-at": 2})
    for key, value in {
        "data.continue-from": parent.checkpoint(2),
        "run.from": run.checkpoint(1),
        "model.init": "scaled",
    }.items():
        refusal = run.train({key: value, "run.allow-change": key}, expect=2).stderr
        assert key in refusal
        assert "new run.dir" in refusal
    run.train({"data.continue-from": ""})


def test_run_from_must_be_the_origin(new_run, bases, parent, tmp_path):
    folder = copy_steps(parent, tmp_path / "parent", 2, 3)
    origin = folder / "checkpoints/step-00000002"
    branch = new_run(None, {**STEPS, "run.from": origin})
    assert "leave out run.from" in branch.train({"model.path": bases[0]}, expect=2).stderr
    branch.train({"run.stop-at": 3})
    assert "new run.dir" in branch.train({"run.from": parent.checkpoint(3)}, expect=2).stderr
    shutil.rmtree(origin)
    branch.train()
    assert_identical(branch.tensors(), parent.tensors())


@pytest.mark.parametrize("key", ["run.from", "model.path", "data.continue-from"])
def test_a_run_folder_stands_for_one_checkpoint(new_run, tiny_config, parent, tmp_path, key):
    folder = copy_steps(parent, tmp_path / "parent", 2)
    run = new_run(tiny_config("llama"), {**STEPS, key: folder, "run.stop-at": 4})
    run.train()
    losses = run.column("loss")
    shutil.rmtree(run.dir / "checkpoints")  # As if the job had died before its first save.

    copy_steps(parent, folder, 3)
    assert "step-00000002, which has since been pruned" in run.train(expect=2).stderr
    copy_steps(parent, folder, 2, 3)
    run.train()
    assert run.column("loss") == losses

    copy_steps(parent, folder, 6)
    run.train({"run.stop-at": 5})
    other = new_run(tiny_config("llama"), {**STEPS, "train.seed": 1})
    other.train()
    copy_steps(other, folder, 6)
    assert "new run.dir" in run.train(expect=2).stderr


@pytest.mark.parametrize("key", ["data.tokenizer", "model.path"])
def test_the_tokenizer_is_the_one_that_the_run_began_with(new_run, bases, tmp_path, key):
    folder = shutil.copytree(bases[0], tmp_path / "base")
    original = (folder / "tokenizer.json").read_bytes()
    run = new_run(bases[0], {**STEPS, key: folder})
    run.train({"run.stop-at": 1})
    swap_two_words(folder)
    assert "data.tokenizer tokenizer.json" in run.train(expect=2).stderr

    (folder / "tokenizer.json").rename(tmp_path / "swapped.json")
    run.train({"run.stop-at": 2})
    assert saved_tokenizer(run) == original

    (tmp_path / "swapped.json").rename(folder / "tokenizer.json")
    run.train({"run.allow-change": "data.tokenizer", "run.stop-at": 3})
    assert saved_tokenizer(run) == (folder / "tokenizer.json").read_bytes()
    with (folder / "tokenizer.json").open("a") as file:
        file.write("\n")
    run.train()


def test_text_is_tokenised_with_the_checkpoints_tokenizer(new_run, tiny_config, words, tmp_path):
    folder = shutil.copytree(words, tmp_path / "words")
    text = tmp_path / "text.txt"
    text.write_text(" ".join(f"w{5 + token}" for token in random_tokens(500, 20)))
    data = {"data.train": text, "data.valid": text, "data.tokenizer": folder, "train.steps": 2}
    run = new_run(tiny_config("llama"), data)
    run.train({"run.stop-at": 1})
    score = run.evaluate()
    swap_two_words(folder)
    assert "is not the tokenizer" in run.command("eval", expect=2).stderr
    shutil.rmtree(folder)
    shutil.rmtree(run.dir / "cache")
    assert run.evaluate() == score
    assert "does not exist" in run.train({"data.tokenizer": "another"}, expect=2).stderr
    run.train()


def test_one_changed_token_of_a_large_file_is_noticed(new_run, tiny_config, tmp_path):
    prefix = write_megatron(tmp_path / "web", [random_tokens(20_000_000, VOCABULARY)])
    run = new_run(tiny_config("llama"), {**STEPS, "data.train": prefix})
    run.train({"run.stop-at": 1}, ranks=2)
    file = tmp_path / "web.bin"
    offset = 20_000_000
    original = file.read_bytes()[offset]
    overwrite_unseen(file, offset, bytes([original ^ 1]))
    assert "data.train web" in run.train(ranks=2, expect=2).stderr
    overwrite_unseen(file, offset, bytes([original]))
    run.train({"run.stop-at": 2})


def test_text_that_changes_at_equal_size_and_mtime_is_noticed(new_run, tiny_config, tmp_path):
    text = tmp_path / "rows.jsonl"
    padding = '{"text": "the first row of text", "unused": "' + "x" * 2_100_000 + '"}\n'
    text.write_text(padding * 2)
    run = new_run(tiny_config("llama"), {**STEPS, "data.train": text, "data.tokenizer": "bytes"})
    run.train({"run.stop-at": 1})
    overwrite_unseen(text, len(padding) + len('{"text": "'), b"THE")
    assert "data.train rows.jsonl" in run.train(expect=2).stderr


def test_an_untouched_file_is_not_read_again(new_run, tiny_config, tmp_path):
    file = tmp_path / "zeros.bin"
    with file.open("wb") as sparse:
        sparse.truncate(2**30)
    run = new_run(tiny_config("llama"), {**STEPS, "data.train": file, "data.token-type": "uint16"})
    assert "hashing 1 file" in run.train({"run.stop-at": 1}).stdout
    assert "hashing" not in run.train({"run.stop-at": 2}).stdout


def test_a_resume_keeps_its_balance_loss_until_that_may_change(new_run, tiny_config):
    run = new_run(tiny_config("mixtral"), STEPS)
    run.train({"moe.balance-loss": 0.5, "run.stop-at": 1})
    run.train({"run.stop-at": 2})
    log = run.train({"run.allow-change": "moe.balance-loss", "run.stop-at": 3}).stdout
    assert "moe.balance-loss: 0.5 -> 0.001" in log


def test_a_moved_project_resumes(new_run, bases, tokens, tmp_path):
    first = tmp_path / "first"
    shutil.copytree(tokens.parent, first)
    shutil.copytree(bases[0], first / "base")
    unbroken = new_run(bases[0], STEPS)
    unbroken.train()
    settings = {**unbroken.settings, "model.path": "base", "data.train": "train"}
    Run(first, settings).train({"run.stop-at": 2})

    second = shutil.copytree(first, tmp_path / "second")
    shutil.rmtree(first)
    for suffix in (".bin", ".idx"):
        (second / f"train{suffix}").rename(second / f"renamed{suffix}")
    moved = Run(second, {**settings, "data.train": "renamed"})
    assert "changed" not in moved.train().stdout
    assert moved.column("loss") == unbroken.column("loss")
