"""Runs in progress from earlier formats resume with their own decks.

The fixtures must never be written again: they stand for the checkpoints that users hold. A test
that needs another run edits a copy.
"""

import contextlib
import json
import math
import shutil
import zlib

import h5py
import numpy as np
import pytest

from harness import REPOSITORY, read_tensors, weft, write_megatron

FIXTURES = REPOSITORY / "tests/fixtures"
SAVED = "run/checkpoints/step-00000003"
# The windows of text.txt that steps 4 to 6 of each fixture take.
LATER_SAMPLES = [[19, 11, 33, 27], [7, 20, 25, 6], [30, 2, 31, 22]]


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(FIXTURES / "format-1", tmp_path / "copy")


def train(project, *options, **launch):
    return weft("train", "deck.ini", *options, cwd=project, **launch)


def column(project, key):
    lines = (project / "run/metrics.jsonl").read_text().splitlines()
    return [json.loads(line)[key] for line in lines]


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@contextlib.contextmanager
def edited_index(project):
    """Opens the checkpoint's index for writing, and then renews its checksum."""
    path = project / SAVED / "index.h5"
    with h5py.File(path, "r+") as index:
        yield index
    sealed = path.read_bytes()
    path.write_bytes(sealed[:22] + b"%08x" % zlib.crc32(sealed[30:]) + sealed[30:])


def replace_saved(index, name, old, new):
    text = index.pop(name)[()].tobytes() if old else b""
    assert old.encode() in text
    index[name] = np.frombuffer(text.replace(old.encode(), new.encode()), np.uint8)


def later_losses_in_pytorch(project, rates):
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(project)
    model = transformers.AutoModelForCausalLM.from_config(config)
    groups = [
        {"params": [p], "weight_decay": 0.1 if p.dim() > 1 else 0} for p in model.parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for name, parameter in model.named_parameters():
        parameter.data = torch.tensor(read_tensors(project / SAVED)[name])
        optimizer.state[parameter]["step"] = torch.tensor(3.0)
        for moment in ("exp_avg", "exp_avg_sq"):
            saved = read_tensors(project / SAVED, f"optimizer/{moment}")
            optimizer.state[parameter][moment] = torch.tensor(saved[name])
    windows = torch.tensor(list((project / "text.txt").read_bytes())).unfold(0, 17, 16)
    losses = []
    for rate, samples in zip(rates, LATER_SAMPLES, strict=True):
        logits = model(windows[samples, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), windows[samples, 1:])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_format_1_goes_on_at_the_corrected_rates(project):
    former, corrected = (
        [0.01 * (1 + math.cos(math.pi * done / 4)) / 2 for done in range(first, first + 3)]
        for first in (2, 1)
    )
    recorded = json.loads((project / "unbroken-losses.json").read_text())
    np.testing.assert_allclose(later_losses_in_pytorch(project, former), recorded[3:], 0, 1e-5)
    expected = later_losses_in_pytorch(project, corrected)

    weft("inspect", "run", "--check", cwd=project)
    log = train(project, "--run.stop-at=4", ranks=2).stdout
    assert "format 1" in log
    assert "changed" not in log
    assert "format 1" not in train(project).stdout
    assert column(project, "step") == [4, 5, 6]
    assert column(project, "tokens") == [256, 320, 384]
    np.testing.assert_allclose(column(project, "lr"), corrected, 1e-12)
    np.testing.assert_allclose(column(project, "loss"), expected, 0, 1e-5)


def test_format_2_resumes(tmp_path):
    project = shutil.copytree(FIXTURES / "format-2", tmp_path / "copy")
    rates = [0.01 * (1 + math.cos(math.pi * done / 4)) / 2 for done in (1, 2, 3)]
    expected = later_losses_in_pytorch(project, rates)
    weft("inspect", "run", "--check", cwd=project)
    assert "changed" not in train(project).stdout
    np.testing.assert_allclose(column(project, "loss"), expected, 0, 1e-5)


def test_format_1_keeps_its_keys(project):
    assert "optimizer.lr: 0.01 -> 0.02" in train(project, "--optimizer.lr=0.02", expect=2).stderr
    assert "model.init=family" in train(project, "--model.init=scaled", expect=2).stderr
    assert "new run.dir" in train(project, f"--run.from={SAVED}", expect=2).stderr
    replace_text(project / "deck.ini", "lr = 0.01\n", "")
    train(project)
    assert "\nlr = 0.01\n" in (project / "run/deck.ini").read_text()


def test_format_1_keeps_its_best_checkpoint(project):
    shutil.copytree(project / SAVED, project / "run/checkpoints/step-00000002")
    (project / "run/metrics.jsonl").write_text(
        '{"step": 2, "valid_loss": 1.0}\n{"step": 3, "valid_loss": 2.0}\n'
    )
    train(project, "--checkpoint.keep=1")
    assert (project / "run/checkpoints/step-00000002").exists()
    assert not (project / SAVED).exists()


def test_format_1_text_is_recognised_by_its_path(project):
    # Other text stands in for the same text under other rules of tokenisation.
    text = project / "text.txt"
    text.write_bytes(text.read_bytes() + b"x" * 16)
    (project / "other").mkdir()
    shutil.copy(text, project / "other")
    assert "data.train" in train(project, "--data.train=other/text.txt", expect=2).stderr
    assert "36 samples, and 35 before" in train(project, "--run.stop-at=4").stdout
    with h5py.File(project / "run/checkpoints/step-00000004/index.h5") as index:
        assert json.loads(index["data_position.json"][()].tobytes())["sources"][0]["taken"] == 16
    text.write_bytes(text.read_bytes() + b"y")
    assert "data.train" in train(project, expect=2).stderr


def test_format_1_token_files_are_recognised_by_their_former_fingerprint(project):
    ids = list((project / "text.txt").read_bytes())
    content = write_megatron(project / "web", [ids]).with_suffix(".bin").read_bytes()
    fnv = 0xCBF29CE484222325
    for byte in len(content).to_bytes(8, "little") + content:
        fnv = (fnv ^ byte) * 0x100000001B3 % 2**64
    with edited_index(project) as index:
        replace_saved(index, "data_position.json", "b3f6a5eed9af7b6f", f"{fnv:016x}")
        replace_saved(index, "data_position.json", "text.txt", "web")

    write_megatron(project / "web", [ids[::-1]])
    assert "data.train web" in train(project, "--data.train=web", expect=2).stderr
    write_megatron(project / "moved", [ids])
    new_run = ["--run.dir=next", f"--data.continue-from={SAVED}", "--run.stop-at=1"]
    assert "is new" not in train(project, "--data.train=moved", *new_run).stdout
    train(project, "--data.train=moved")
    recorded = json.loads((project / "unbroken-losses.json").read_text())
    assert column(project, "loss")[0] == pytest.approx(recorded[3], abs=1e-5)


def test_format_1_epochs_gain_their_short_batch(project):
    with edited_index(project) as index:
        index["settings"].attrs.update({"train.steps": "", "train.epochs": "1"})
    assert "ends at step 9, and no longer at 8" in train(project, "--train.epochs=1").stdout
    assert column(project, "tokens")[-1] == 35 * 16


def test_format_1_opens_with_json_that_is_now_refused(project):
    loose = {'"vocab_size": 259,': '"vocab_size": 2_59,  # "bytes"', "true": "True"}
    with edited_index(project) as index:
        for strict, typed in loose.items():
            replace_text(project / "config.json", strict, typed)
            replace_saved(index, "config.json", strict, typed)
        replace_saved(index, "files/generation_config.json", "", '{"do_sample": True}')
    weft("export", "run", "model", cwd=project)
    assert json.loads((project / "model/config.json").read_text())["vocab_size"] == 259
    assert json.loads((project / "model/generation_config.json").read_text())["do_sample"] is True
    train(project, "--run.stop-at=4")
    train(project)
    assert "config.json:" in train(project, "--run.dir=new", expect=2).stderr
