"""No command destroys what it did not write for the same purpose."""

import shutil

import pytest

from harness import weft, write_deck, write_megatron

FORMAT_1_HEADER = "# Every value in effect. `weft train` on this file repeats the run.\n"


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(folder, phrase, *command):
    before = files_in(folder)
    assert phrase in weft(*command, cwd=folder, expect=2).stderr
    assert files_in(folder) == before


@pytest.fixture(scope="module")
def trained(new_run, tiny_config, tmp_path_factory):
    """A run on text that stopped after step 1 of 3, with its cache inside. Shared: do not edit."""
    text = tmp_path_factory.mktemp("text") / "text.txt"
    text.write_text("To be, or not to be, that is the question. " * 9)
    settings = {"data.train": text, "data.valid": text, "data.tokenizer": "bytes"}
    run = new_run(tiny_config("llama"), {**settings, "train.steps": 3, "checkpoint.keep": 1})
    run.train({"run.stop-at": 1, "data.cache": run.dir / "tokens"})
    return run


@pytest.fixture
def project(trained, tmp_path):
    """A folder with a copy of that run, its export m, and links to both."""
    shutil.copytree(trained.dir, tmp_path / "run")
    weft("export", "run", "m", cwd=tmp_path)
    (tmp_path / "to-m").symlink_to("m")
    (tmp_path / "to-step").symlink_to("run/checkpoints/step-00000001")
    return tmp_path


def test_metrics_without_a_checkpoint_are_kept(new_run, tiny_config):
    run = new_run(tiny_config("llama"), {"train.steps": 2, "checkpoint.every": "off"})
    run.train()
    first = {path.name: path.read_bytes() for path in run.dir.glob("[!.]*")}
    assert "earlier-runs/1" in run.train({"optimizer.lr": 0.5}).stdout
    assert {path.name: path.read_bytes() for path in run.dir.glob("earlier-runs/1/*")} == first
    assert run.column("lr") == [0.5, 0.5]
    # This is also what a run that was killed before its first save leaves.
    weft("train", run.dir / "deck.ini", "--checkpoint.every=9")
    assert (run.dir / "earlier-runs/2/metrics.jsonl").is_file()
    assert run.column("step") == [1, 2]


def test_a_hand_written_deck_in_run_dir_stays(trained, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    (home / "rows.jsonl").write_text('{"text": "one row of text"}\n' * 40)
    deck = write_deck(
        home / "deck.ini", {**trained.settings, "run.dir": ".", "data.train": "*.jsonl"}
    )
    text = "# Why these values.\n" + deck.read_text()
    deck.write_text(text)
    weft("train", deck, "--run.stop-at=1")
    assert "resume  after step 1" in weft("train", deck).stdout
    assert deck.read_text() == text
    assert "steps = 3" in (home / "deck-in-effect.ini").read_text()

    deck.write_text(text.replace("dir = .", f"dir = {home}"))
    shutil.copytree(home, tmp_path / "copy")
    assert_refused(tmp_path, "--run.dir", "train", "copy/deck.ini")


@pytest.mark.parametrize("format_1", [False, True])
def test_the_deck_of_a_copied_run_means_the_copy(trained, tmp_path, format_1):
    original = files_in(trained.dir)
    copy = shutil.copytree(trained.dir, tmp_path / "copy")
    shutil.rmtree(copy / "tokens")
    deck = copy / "deck.ini"
    text = deck.read_text().replace("stop-at = 1\n", "") + "# A note of mine.\n"
    if format_1:
        text = FORMAT_1_HEADER + text.split("\n", 1)[1].replace(" = .", f" = {trained.dir}")
    deck.write_text(text)

    assert weft("show-deck", deck, "--key=run.dir").stdout == f"{copy}\n"
    weft("train", "copy/deck.ini", cwd=tmp_path)
    assert weft("eval", deck).last_json()["model"] == f"{copy}/checkpoints/step-00000003"
    assert files_in(trained.dir) == original
    assert (copy / "earlier-runs/1/deck.ini").read_text() == text
    assert any((copy / "tokens").iterdir())


def test_a_link_to_a_saved_deck_means_its_run(trained, tmp_path):
    (tmp_path / "latest.ini").symlink_to(trained.dir / "deck.ini")
    assert weft("show-deck", tmp_path / "latest.ini", "--key=run.dir").stdout == f"{trained.dir}\n"


def test_a_copy_does_not_prune_through_a_link(new_run, tiny_config, tmp_path):
    run = new_run(tiny_config("llama"), {"train.steps": 3, "checkpoint.keep": 1})
    run.train({"run.stop-at": 1})
    (run.dir / "checkpoints").rename(tmp_path / "scratch")
    (run.dir / "checkpoints").symlink_to(tmp_path / "scratch")
    copy = shutil.copytree(run.dir, tmp_path / "copy", symlinks=True)
    assert_refused(tmp_path, "cp -rL", "train", copy / "deck.ini", "--run.stop-at=2")
    run.train({"run.stop-at": 2})
    moved = run.dir.rename(tmp_path / "moved")
    weft("train", moved / "deck.ini", "--run.stop-at=3")
    assert_refused(tmp_path, "cp -rL", "train", copy / "deck.ini")


def test_train_and_show_deck_refuse_the_same_folders(trained, project):
    for phrase, *options in [
        ("a model's folder", "--model.path=m", "--run.dir=to-m"),
        ("a run's checkpoint", "--run.dir=to-step/new"),
        ("a run's checkpoint", "--run.dir=new", "--data.cache=to-step"),
        ("would replace or prune", "--run.dir=run", "--model.path=to-step"),
        ("not a folder", "--run.dir=m/config.json"),
    ]:
        for command in ("train", "show-deck"):
            assert_refused(project, phrase, command, trained.deck, *options)


def test_a_model_is_not_written_over_its_source_or_into_a_run(project):
    (project / "links").mkdir()
    for file in (project / "m").iterdir():
        (project / "links" / file.name).symlink_to(file)
    (project / "run/metrics.jsonl").unlink()
    for phrase, source, folder in [
        ("is being read", "m", "m"),
        ("is being read", "m", "to-m"),
        ("is being read", "links", "m"),
        ("a run's folder", "m", "run"),
        ("variables are not replaced", "m", "$SCRATCH/m"),
        ("name is empty", "m", ""),
        ("a run's checkpoint", "m", "to-step/hf"),
        ("a run's checkpoint", "m", "run/checkpoints/step-00000009"),
    ]:
        assert_refused(project, phrase, "export", source, folder, "--force")
        upcycle = ("upcycle", source, folder, "--experts=2", "--top-k=2", "--force")
        assert_refused(project, phrase, *upcycle)


def test_an_export_leaves_the_config_that_its_run_began_from(trained, tmp_path):
    shutil.copy(trained.settings["model.path"], tmp_path)
    assert_refused(tmp_path, "different config.json", "export", trained.dir, ".")


def test_tokenize_replaces_only_token_files(tmp_path):
    (tmp_path / "a.txt").write_text("some text")
    command = ["tokenize", "--tokenizer=bytes", "a.txt", "--output"]
    write_megatron(tmp_path / "stale", [[1, 2]])
    for name in ("pytorch_model.bin", "book.idx", "stale.bin"):
        (tmp_path / name).write_text("hours of work")
    (tmp_path / "link.bin").symlink_to("pytorch_model.bin")
    for prefix in ("pytorch_model", "book", "stale", "link"):
        assert_refused(tmp_path, "would overwrite", *command, prefix)
    assert_refused(tmp_path, "variables are not replaced", *command, "$SCRATCH/a")
    weft(*command, write_megatron(tmp_path / "old", [[1, 2]]), cwd=tmp_path)
    assert (tmp_path / "old.bin").stat().st_size == 2 * len("some text")


def test_a_report_replaces_only_a_report(project):
    (project / "report.html").symlink_to("m/config.json")
    assert_refused(project, "would overwrite", "report", "run")
    assert_refused(project, "would overwrite", "report", "run", "--output=m/model.safetensors")
    assert_refused(project, "belongs to the run", "report", "run", "--output=to-step/page.html")
    for _ in range(2):
        weft("report", "run", "--output=page.html", cwd=project)
