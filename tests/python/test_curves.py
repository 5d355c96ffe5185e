"""A run's curves, as TensorBoard's reader and a browser see them."""

import html
import json
import re
import shutil
import subprocess

import numpy as np
import pytest

from harness import REPOSITORY, tasks, weft

needs_browser = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")


@pytest.fixture(scope="module")
def resumed_run(new_run, tiny_config, tokens):
    """Six steps, of which 3 and 4 were lost and made again with another learning rate."""
    settings = {"train.steps": 6, "checkpoint.every": 2, "train.eval-every": 3}
    run = new_run(tiny_config("llama"), {**settings, "data.valid": tokens, "train.eval-samples": 4})
    run.train({"run.stop-at": 4})
    shutil.rmtree(run.checkpoint(4))
    run.train({"optimizer.lr": 0.01, "run.allow-change": "optimizer.lr"})
    return run


def test_tensorboard_reads_each_step_once(resumed_run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(resumed_run.dir)).Reload()
    for tag in ("loss", "lr", "grad_norm", "valid_loss"):
        lines = [line for line in resumed_run.metrics() if tag in line]
        assert [(event.step, event.value) for event in events.Scalars(tag)] == [
            (line["step"], np.float32(line[tag])) for line in lines
        ]


def test_a_step_with_nothing_to_score_is_left_out_of_the_curves(
    new_run, tiny_config, words, tmp_path
):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = {
        "data.train": tasks.write_rows(tmp_path / "rows.jsonl", [{"text": "w5 w6 " * 100}]),
        "data.tokenizer": words,
        "data.eos": 3,
        "data.sequence-length": 4,
        "model.task": "masked",
        "train.global-batch": 1,
        "train.steps": 20,
    }
    run = new_run(tiny_config("bert"), settings)
    run.train()
    scored = [line["step"] for line in run.metrics() if not line.get("skipped")]
    assert 0 < len(scored) == np.count_nonzero(run.column("loss")) < 20

    events = EventAccumulator(str(run.dir)).Reload()
    weft("report", run.dir, cwd=tmp_path)
    page = (tmp_path / "report.html").read_text()
    curves, _ = json.JSONDecoder().raw_decode(page.split('"curves":')[1])
    for name, steps in {"loss": scored, "grad_norm": scored, "lr": run.column("step")}.items():
        assert [event.step for event in events.Scalars(name)] == steps
        assert [point[0] for point in curves[name]["points"]] == steps


@pytest.mark.parametrize("name", ["metrics.jsonl", "metrics-dropped.jsonl", "deck.ini"])
def test_the_report_does_not_overwrite_what_it_reads(resumed_run, tmp_path, name):
    before = (resumed_run.dir / name).read_bytes()
    result = weft("report", resumed_run.dir, "--output", name, cwd=resumed_run.dir, expect=2)
    assert "would overwrite" in result.stderr
    assert (resumed_run.dir / name).read_bytes() == before

    # The name is also taken in a run that is not drawn, and that has no such file yet.
    (tmp_path / "metrics.jsonl").touch()
    weft("report", resumed_run.dir, "--output", name, cwd=tmp_path, expect=2)


def drawn_report(folder, *runs):
    """The page's elements once its script has run, without the scripts."""
    page = weft("report", *runs, cwd=folder).stdout.strip()
    options = "--headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom"
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    dom = subprocess.run(
        ["chromium", *options.split(), offline, f"--user-data-dir={folder}/profile", page],
        capture_output=True,
        text=True,
        check=True,
        timeout=120,
    ).stdout
    assert dom.count("<script") == 2
    return re.sub(r"<script.*?</script>", "", dom, flags=re.DOTALL)


@needs_browser
def test_the_report_overlays_runs_and_keeps_their_names_text(resumed_run, tmp_path):
    other = tmp_path / "<script>"
    shutil.copytree(resumed_run.dir, other)
    variant = "</script><img src=x><!--"
    (other / "deck.ini").write_text(f"model.variant = {variant}\n")
    page = drawn_report(tmp_path, resumed_run.dir, other)

    assert "&lt;script&gt;</label>" in page
    assert html.escape(variant) in page
    assert "<img" not in page
    assert "NaN" not in page
    loss = re.search(r'aria-label="Loss">(.*?)</svg>', page).group(1)
    assert loss.count('class="restart"') == loss.count('class="curve second"') == 2
    first, _ = re.findall(r'class="curve"[^>]* points="([^"]*)"', loss)
    heights = [float(point.split(",")[1]) for point in first.split()]
    assert np.corrcoef(heights, resumed_run.column("loss"))[0, 1] < -0.999


@needs_browser
def test_the_report_of_a_long_run_is_small_and_shows_a_spike(tmp_path):
    with (tmp_path / "metrics.jsonl").open("w") as file:
        for step in range(1, 200_001):
            line = {"step": step, "loss": 50 if step == 123_457 else 2, "expert_load_max": 1.5}
            if step % 4000 == 0:
                line |= {"resumed": True, "valid_accuracy": 0.75, "a_new_metric": 1}
            print(json.dumps(line), file=file)
    page = drawn_report(tmp_path, tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 200_000
    loss = re.search(r'aria-label="Loss">(.*?)</svg>', page).group(1)
    assert ">50</text>" in loss
    assert loss.count('class="restart crowded"') == 50
    assert "%</text>" in re.search(r'aria-label="Validation accuracy">(.*?)</svg>', page).group(1)
    assert "Load of the busiest expert" in page
    assert 'aria-label="a_new_metric"' in page


@needs_browser
def test_the_report_smooths_the_loss_and_draws_each_source(tmp_path):
    with (tmp_path / "metrics.jsonl").open("w") as file:
        for step in range(1, 241):
            line = {"step": step, "loss": 2 + step % 2}
            if step % 40 == 0:
                quiz = {"loss": 3, "accuracy": 0.5, "accuracy_norm": 0.6}
                line |= {"valid_loss": 2.5, "valid": {"/a/<i>": {"loss": 2.5}, "/a/quiz": quiz}}
            print(json.dumps(line), file=file)
    page = drawn_report(tmp_path, tmp_path)
    titles = re.findall(r"<h2>([^<]+)", page)
    assert titles[1:5] == [
        "Validation loss",
        "Validation loss of &lt;i&gt;",
        "Validation loss of quiz",
        "Accuracy on quiz",
    ]
    loss = re.search(r'aria-label="Loss">(.*?)</svg>', page).group(1)
    raw, smoothed = (
        np.ptp([float(point.split(",")[1]) for point in points.split()[3:-3]])
        for points in re.findall(r'class="curve"[^>]* points="([^"]*)"', loss)
    )
    assert smoothed == pytest.approx(raw / 5, rel=0.02)  # A window of five steps.


def test_the_follower_sends_each_step_once_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "scripts")
    import follow_run

    path = tmp_path / "metrics.jsonl"
    path.write_text('{"step":1,"loss":3}\ndamaged\n{"step":2,"loss":2.5}\n{"step":3,"lo')
    resumed = '{"step":1,"loss":3}\n{"step":2,"loss":2}\n{"step":3,"valid":{"/a/*.x":{"loss":1}}}\n'
    monkeypatch.setattr(follow_run.time, "sleep", lambda _: path.write_text(resumed))
    steps = follow_run.follow(path, once=False)
    assert [next(steps) for _ in range(3)] == [
        (1, {"loss": 3}),
        (2, {"loss": 2.5}),
        (3, {"valid/a_x/loss": 1}),
    ]


def test_a_folder_without_metrics_is_refused(tmp_path):
    assert "metrics.jsonl" in weft("report", tmp_path, cwd=tmp_path, expect=2).stderr
    assert not (tmp_path / "report.html").exists()


@needs_browser
def test_the_report_maps_metrics_by_layer(tmp_path):
    with (tmp_path / "metrics.jsonl").open("w") as file:
        for step in range(1, 2001):
            # The embedding is frozen, one line is damaged, and block 1 has a spike.
            norms = [0, 1, 70 if step == 777 else 2, 3] if step != 5 else [1, None]
            print(json.dumps({"step": step, "loss": 2, "layer_grad_norm": norms}), file=file)
    page = drawn_report(tmp_path, tmp_path)
    cells = re.search(r'aria-label="Gradient norm by layer">(.*?)</svg>', page).group(1)
    assert cells.count("70 in layer 1,") == 1
    assert 64 <= cells.count("in layer head") <= 128
    assert "in layer embed" not in cells
    assert "NaN" not in page
