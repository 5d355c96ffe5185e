"""Whatever ends a run while its weights are sound, the finished steps are saved first."""

import errno
import os
import signal

import numpy as np
import pytest

from endless_runs import ENDLESS, has_stepped, step_of, wait_until
from harness import finish, random_tokens, start, weft, write_megatron
from harness.models import VOCABULARY, edited_weights
from preloads import preloading

FIVES = {"train.steps": 9, "checkpoint.every": 5, "checkpoint.async": False}


@pytest.fixture
def failing(tmp_path):
    """failing(path, number, after): the environment in which that file fails."""

    def environment(path, number, after, once=False):
        return preloading(
            "failing_file",
            FAILING_PATH=path,
            FAILING_ERRNO=number,
            FAILING_AFTER=after,
            FAILING_MARK=tmp_path / "failed",
            FAILING_ONCE=1 if once else None,
        )

    return environment


def started(run, hang_up=signal.SIG_DFL, **launch):
    """A run that has made its first step. It inherits `hang_up` as its action for SIGHUP."""
    before = signal.signal(signal.SIGHUP, hang_up)
    job = start("train", run.deck, **launch)
    signal.signal(signal.SIGHUP, before)
    wait_until(lambda: has_stepped(run.dir) or job.poll() is not None, "the first step")
    return job


def assert_all_is_saved(run):
    assert run.checkpoints()
    assert run.column("step") == list(range(1, step_of(run.checkpoint()) + 1))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP], ids=lambda number: number.name)
def test_a_terminals_signal_saves_first(new_run, tiny_config, number):
    run = new_run(tiny_config("llama"), ENDLESS)
    job = started(run)
    job.send_signal(number)
    assert number.name in finish(job, expect=75).stdout
    assert_all_is_saved(run)


def test_nohup_is_respected(new_run, tiny_config):
    run = new_run(tiny_config("llama"), ENDLESS)
    job = started(run, hang_up=signal.SIG_IGN)
    job.send_signal(signal.SIGHUP)
    metrics = run.dir / "metrics.jsonl"
    later = metrics.stat().st_size + 2000
    wait_until(lambda: metrics.stat().st_size > later or job.poll() is not None, "more steps")
    job.terminate()
    assert "SIGTERM" in finish(job, expect=75).stdout


@pytest.mark.nccl
def test_ctrl_c_on_mpirun_saves_in_the_time_that_it_leaves(new_run, tiny_config):
    run = new_run(tiny_config("llama"), ENDLESS)
    job = started(run, ranks=2, env={"OMPI_MCA_odls_base_sigkill_timeout": "4"})
    job.send_signal(signal.SIGINT)
    finish(job, expect=None)
    assert_all_is_saved(run)


def test_a_closed_output_saves_first(new_run, tiny_config):
    run = new_run(tiny_config("llama"), ENDLESS)
    job = started(run)
    job.stdout.close()
    job.stdout = None
    finish(job, expect=75)
    assert_all_is_saved(run)


@pytest.mark.nccl
def test_a_cut_file_saves_first(new_run, tiny_config, tmp_path):
    prefix = write_megatron(tmp_path / "web", [random_tokens(4097, VOCABULARY)])
    run = new_run(tiny_config("llama"), {**ENDLESS, "data.train": prefix})
    job = started(run, ranks=2)
    os.truncate(tmp_path / "web.bin", 0)
    assert "web.bin" in finish(job, expect=1).stderr
    assert_all_is_saved(run)


@pytest.mark.parametrize("once", [True, False], ids=["passing", "lasting"])
@pytest.mark.parametrize("file", ["train.bin", "metrics.jsonl"])
def test_a_stale_file_is_retried_and_then_requeued(
    new_run, one_rank, tiny_config, failing, tmp_path, file, once
):
    run = new_run(tiny_config("llama"), FIVES)
    env = failing(file, errno.ESTALE, run.checkpoint(5), once)
    result = run.train(env=env, expect=0 if once else 69)
    assert (tmp_path / "failed").exists()
    if not once:
        assert file in result.stderr
        assert 5 < step_of(run.checkpoint()) < 9
        run.train()
    assert run.column("loss") == one_rank(tiny_config("llama"), FIVES).column("loss")


def test_a_last_save_that_fails_is_made_again(new_run, tiny_config, failing, tmp_path):
    run = new_run(tiny_config("llama"), FIVES)
    run.train(env=failing("/.unpublished-", errno.EIO, run.checkpoint(5), once=True))
    assert (tmp_path / "failed").exists()
    assert_all_is_saved(run)
    weft("inspect", run.checkpoint(9), "--check")


def test_a_batch_that_is_not_finite_saves_the_steps_before(
    new_run, one_rank, tiny_config, tmp_path
):
    weft("export", one_rank(tiny_config("llama")).dir, tmp_path / "model")
    with edited_weights(tmp_path / "model") as weights:
        weights["model.embed_tokens.weight"][200] = np.inf
    tokens = random_tokens(1000, 100)
    tokens[3 * 64 + 5] = 200
    settings = {"data.train": write_megatron(tmp_path / "web", [tokens]), "train.steps": 6}
    run = new_run(tmp_path / "model", {**settings, "checkpoint.every": 2, "checkpoint.keep": 1})
    message = run.train(expect=1).stderr
    assert "step 4 is not finite" in message
    assert "forward pass of the embedding, for sample 12 of " in message
    assert [step_of(checkpoint) for checkpoint in run.checkpoints()] == [2, 3]
    run.train({"data.skip-steps": "4-4", "run.allow-change": "data.skip-steps"})
    assert_all_is_saved(run)


def test_a_validation_that_is_not_finite_stops_the_run(new_run, tiny_config, tokens):
    settings = {"data.valid": tokens, "train.eval-every": 1, "train.eval-samples": 4}
    run = new_run(tiny_config("gpt2"), {**settings, "optimizer.name": "sgd", "optimizer.lr": 1e30})
    assert "validation of step 1 is not finite" in run.train(expect=1).stderr
    assert run.column("valid_loss") == [None]
    assert not run.checkpoints()


@pytest.mark.parametrize("steps", [2, 3], ids=["last step", "earlier step"])
def test_a_resume_makes_up_a_stopped_validation(new_run, tiny_config, tmp_path, steps):
    valid = write_megatron(tmp_path / "valid", [random_tokens(5_000_000, VOCABULARY)])
    settings = {"data.valid": valid, "train.eval-every": 2, "train.steps": steps}
    settings |= {"checkpoint.every": 1, "checkpoint.async": False}
    run, unbroken = new_run(tiny_config("llama"), settings), new_run(tiny_config("llama"), settings)
    job = start("train", run.deck)
    wait_until(run.checkpoints, "the first save")
    job.terminate()
    finish(job, expect=75)
    assert run.column("step") == [1, 2]

    short = {"train.eval-samples": 8}
    run.train(short)
    unbroken.train(short)
    losses = [[line.get("valid_loss") for line in one.metrics()] for one in (run, unbroken)]
    assert losses[0] == losses[1]
    assert losses[0][1] > 0
    assert "nothing to do" in run.train(short).stdout


def test_jobs_that_are_too_short_for_a_validation_make_progress(new_run, tiny_config, tokens):
    settings = {"data.valid": tokens, "train.eval-every": 1, "train.eval-samples": 8}
    run = new_run(tiny_config("llama"), {**settings, "train.steps": 2, "run.time-limit": "0.001s"})
    for status in (75, 75, 0):
        run.train(expect=status)
    assert all(loss > 0 for loss in run.column("valid_loss"))
    assert_all_is_saved(run)


@pytest.mark.parametrize("file", ["config.json", "web.txt"])
def test_a_stop_is_heeded_wherever_start_up_is(new_run, tiny_config, failing, tmp_path, file):
    (tmp_path / "web.txt").write_text("some words. " * 100)
    settings = {"data.train": tmp_path / "web.txt", "data.tokenizer": "bytes"}
    run = new_run(tiny_config("llama"), settings)
    job = start("train", run.deck, env=failing(file, 0, tmp_path))
    wait_until((tmp_path / "failed").exists, "the read that hangs")
    job.send_signal(signal.SIGUSR1)
    assert "SIGUSR1" in finish(job, expect=75, timeout=30).stderr
    run.train()
    assert_all_is_saved(run)
