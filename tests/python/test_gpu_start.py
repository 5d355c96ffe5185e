"""What a CUDA build needs in order to start: room for NCCL, and a driver only to use a GPU."""

import json
import math
import re
import subprocess

import pytest

from harness import REPOSITORY, is_cuda_build, random_tokens, weft, write_megatron
from harness.launch import EXECUTABLE, RANK_WRAPPER, environment
from preloads import preloading

MOE_DECK = REPOSITORY / "input/deepseek-moe-16b.ini"
RANKS = 4
CUT_DOWN = [
    f"--parallel.expert={RANKS}",
    "--model.set=num_hidden_layers=2",
    "--data.valid=",
    "--checkpoint.every=off",
    "--run.stop-at=2",
]


def batch_of(samples):
    return [f"--train.micro-batch={samples}", f"--train.global-batch={RANKS * samples}"]


def plan_memory(samples, *options):
    arguments = [MOE_DECK, f"--ranks={RANKS}", "--json", *CUT_DOWN, *batch_of(samples), *options]
    return weft("plan", *arguments).last_json()["stages"][0]


@pytest.fixture
def train_moe(tmp_path):
    """train_moe(name, *options): the cut-down deck, under tests/support/greedy_nccl.c."""
    if not RANK_WRAPPER:
        pytest.skip("needs a WEFT_RANK_WRAPPER that lets the ranks share one GPU")
    tokens = write_megatron(tmp_path / "tokens", [random_tokens(1 << 20, 50_000)])

    def train(name, *options, expect=0):
        options = [*CUT_DOWN, f"--data.train={tokens}", f"--run.dir={tmp_path / name}", *options]
        env = preloading("greedy_nccl")
        result = weft("train", MOE_DECK, *options, ranks=RANKS, env=env, expect=expect)
        assert result.stderr.count("took 3.3 GB") == RANKS, result.output
        return result

    return train


def metrics_of(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.gpu
@pytest.mark.nccl
def test_the_moe_deck_takes_only_the_memory_that_nccl_leaves(train_moe, tmp_path):
    refusal = train_moe("too-large", *batch_of(512), expect=2).stderr
    free = float(re.search(r"the free memory is (\S+) GiB", refusal)[1]) * 2**30
    # As on a cluster, the experts must want more than is free, so that the run takes all it may.
    plans = ((n, plan_memory(n, "--gpu-memory=1TiB")) for n in range(1, 64))
    samples = next(n for n, planned in plans if planned["device_bytes"] > 1.02 * free)
    assert "experts recompute" in train_moe("run", *batch_of(samples)).stdout
    lines = metrics_of(tmp_path / "run")
    assert [line["step"] for line in lines] == [1, 2]
    assert lines[0]["loss"] == pytest.approx(math.log(102_400), abs=0.2)
    assert lines[1]["device_bytes"] == pytest.approx(free, rel=0.02)


@pytest.mark.gpu
@pytest.mark.nccl
def test_a_gpu_computes_the_same_when_the_experts_recompute(train_moe, tmp_path):
    limit = plan_memory(1)["even_routing_bytes"]
    train_moe("roomy", *batch_of(1))
    tight = train_moe("tight", *batch_of(1), f"--memory.limit={limit}")
    assert "beyond 1.0 times their even load" in tight.stdout
    for key in ("loss", "grad_norm"):
        recomputed, whole = (
            [line[key] for line in metrics_of(tmp_path / name)] for name in ("tight", "roomy")
        )
        assert recomputed == pytest.approx(whole, rel=2e-3)


def test_commands_that_need_no_gpu_run_without_the_driver(tmp_path):
    """Needs no GPU, and hides the driver of a machine that has one behind a file that is empty."""
    (tmp_path / "libcuda.so.1").touch()
    env = {"LD_LIBRARY_PATH": f"{tmp_path}:{environment().get('LD_LIBRARY_PATH', '')}"}

    def run(*arguments, expect=0):
        return weft(*arguments, cwd=tmp_path, env=env, expect=expect)

    deck, text = REPOSITORY / "input/quickstart.ini", REPOSITORY / "README.md"
    saved = REPOSITORY / "tests/fixtures/format-1/run"
    (tmp_path / "measured").mkdir()
    (tmp_path / "measured/metrics.jsonl").write_text('{"step": 1, "loss": 5.5, "tokens": 8}\n')
    assert "tokenize" in run("--help").stdout
    assert "[optimizer]" in run("show-deck", deck).stdout
    assert run("plan", deck, "--ranks=2", "--json").last_json()["fits"]
    run("tokenize", "--tokenizer", "bytes", "--output", "tokens", text)
    run("inspect", saved, "--check")
    run("export", saved, "model")
    run("upcycle", "model", "moe", "--experts=2", "--top-k=2")
    run("report", "measured", "--output", "report.html")
    for name in ("tokens.bin", "model/model.safetensors", "moe", "report.html"):
        assert (tmp_path / name).exists()

    (tmp_path / "sbatch").write_text("#!/bin/sh\necho 1\n")
    (tmp_path / "sbatch").chmod(0o755)
    login = {**environment(), **env, "WEFT": str(EXECUTABLE)}
    login["PATH"] = f"{tmp_path}:{login['PATH']}"
    chain = [REPOSITORY / "jobs/chain.sh", deck, "bytes", "trained", text, "--run.dir=chained"]
    assert "export: job 1" in subprocess.check_output(chain, cwd=tmp_path, env=login, text=True)

    if is_cuda_build():
        train = run(
            "train", deck, "--data.train=tokens", "--data.valid=", "--run.dir=run", expect=2
        )
        assert "no NVIDIA driver" in train.stderr


@pytest.mark.gpu
def test_the_summary_names_each_slow_path(new_run, tiny_config):
    model = tiny_config("mixtral", hidden_size=64, head_dim=16)
    slow = re.findall(r"^slow +(.*)", new_run(model).train().stdout, re.MULTILINE)
    assert len(slow) == 2
    assert slow[0] == "attention is not fused, because it runs in fp32"
    assert slow[1].startswith("the experts are multiplied one by one")
    assert "\nslow " not in new_run(model, {"train.precision": "bf16"}).train().stdout


@pytest.mark.gpu
def test_a_gpu_without_code_in_the_build_is_refused(new_run, tiny_config):
    # The driver then ignores machine code, and may not compile PTX in its place.
    no_code = {"CUDA_FORCE_PTX_JIT": "1", "CUDA_DISABLE_PTX_JIT": "1"}
    result = new_run(tiny_config("llama")).train(env=no_code, expect=2)
    assert "in CMAKE_CUDA_ARCHITECTURES" in result.stderr
