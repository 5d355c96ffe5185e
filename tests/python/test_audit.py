"""Faulty hardware is caught before it reaches a checkpoint, and sound hardware is left alone."""

import errno
import re

import h5py
import pytest

from endless_runs import step_of
from faults import faulty_rank
from harness import assert_identical, is_cuda_build, launch, random_tokens, weft, write_megatron
from harness.models import edited_weights
from preloads import preloading

SETTINGS = {
    "train.steps": 8,
    "checkpoint.every": 2,
    "checkpoint.keep": 9,
    "checkpoint.async": False,
    "memory.zero": 0,
}
LAST_MATRIX = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def unbroken(new_run, tiny_config):
    if is_cuda_build():
        pytest.skip("the faults are a CPU's")
    run = new_run(tiny_config("llama"), SETTINGS)
    run.train(ranks=2)
    return run


@pytest.mark.parametrize(
    ("group", "later"),
    [
        ("model", {}),
        # No save is due for long, so it is the updates' own checksums that end this run.
        ("optimizer/exp_avg_sq", {"checkpoint.every": 100, "memory.placement": "host"}),
    ],
)
def test_a_flipped_bit_is_never_saved(new_run, tiny_config, unbroken, group, later):
    run = new_run(tiny_config("llama"), SETTINGS)
    run.train({"run.stop-at": 2}, ranks=2)
    values = unbroken.tensors(group, step=2)[LAST_MATRIX][-1, :4]
    result = run.train(later, ranks=2, env=faulty_rank(run, "flip", 1, [1], values), expect=69)
    assert "flipped a bit" in result.stderr
    assert "changed in the memory of rank 1 (host " in result.stderr
    assert "rank 0" not in result.stderr
    assert run.column("step")[-1] == 4
    assert run.checkpoints() == [run.checkpoint(2)]
    assert len((run.dir / "faulty-nodes").read_text().split()) == 1


@pytest.mark.parametrize(
    ("ranks", "later", "finding"),
    [
        (4, {}, "differs from the majority's on rank 1 (host "),
        (2, {"checkpoint.every": 100, "run.audit-every": 4}, "no majority, between rank 0 (host "),
    ],
)
def test_wrong_arithmetic_is_never_saved(new_run, tiny_config, unbroken, ranks, later, finding):
    run = new_run(tiny_config("llama"), {**SETTINGS, **later})
    result = run.train(ranks=ranks, env=faulty_rank(run, "rounding", 1, [3]), expect=69)
    assert "audit after step 4" in result.stderr
    assert finding in result.stderr
    assert "rank 1 (host " in result.stderr
    assert run.checkpoints() == ([] if later else [run.checkpoint(2)])


@pytest.mark.nccl
def test_a_healthy_run_is_not_accused(new_run, tiny_config):
    """fp16 skips its first steps here, and the resume changes where and how the state is kept."""
    settings = {
        "train.steps": 12,
        "train.precision": "fp16",
        "train.deterministic": False,
        "optimizer.name": "muon",
        "optimizer.moments": "bf16",
        "optimizer.loss-scale": 2**21,
        "run.audit-every": 1,
        "checkpoint.every": 3,
    }
    run = new_run(tiny_config("mixtral"), settings)
    run.train({"run.stop-at": 8, "memory.zero": 3, "memory.placement": "host"}, ranks=2)
    run.train({"parallel.tensor": 2, "parallel.expert": 2}, ranks=2)
    assert set(run.column("skipped")[:8]) == {True, False}


@pytest.mark.gpu
@pytest.mark.nccl
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
def test_a_sound_gpu_passes_the_largest_probe(new_run, tiny_config, precision):
    """That probe runs only if a step leaves 384 MiB unused, and libraries pick kernels by size."""
    settings = {"data.sequence-length": 128, "train.global-batch": 64, "train.micro-batch": 64}
    settings |= {"train.precision": precision, "memory.recompute": "none"}
    run = new_run(tiny_config("llama", intermediate_size=8192), settings)
    run.train()
    assert run.column("device_bytes")[0] > 2**29
    assert run.checkpoints()


def test_ranks_may_sum_in_different_orders(new_run, tiny_config, tmp_path, monkeypatch):
    """One rank's BLAS library has a kernel without FMA, and another rank has more threads."""
    wrapper = tmp_path / "unlike.sh"
    wrapper.write_text(
        '[ "$OMPI_COMM_WORLD_RANK" != 1 ] || export OPENBLAS_CORETYPE=Nehalem\n'
        '[ "$OMPI_COMM_WORLD_RANK" != 2 ] || export OMP_NUM_THREADS=3\n'
        'exec "$@"\n'
    )
    monkeypatch.setattr(launch, "RANK_WRAPPER", ["sh", str(wrapper), *launch.RANK_WRAPPER])
    # The probe is as large as the step's activations allow.
    settings = {"train.steps": 2, "run.audit-every": 1, "data.sequence-length": 64}
    settings |= {"train.global-batch": 12, "train.micro-batch": 4}
    new_run(tiny_config("llama"), settings).train(ranks=3)


def test_a_save_that_is_made_again_is_audited(new_run, tiny_config, unbroken):
    """The background save of step 5 fails, and the next try holds whatever step the run is at."""

    def train(fault_step, expect):
        settings = {"checkpoint.every": 5, "checkpoint.async": True, "optimizer.spike-sigma": 6}
        run = new_run(tiny_config("llama"), SETTINGS | settings)
        fault = faulty_rank(run, "rounding", 1, [fault_step])
        failure = preloading(
            "failing_file",
            FAILING_PATH="/index.h5",
            FAILING_ERRNO=errno.EIO,
            FAILING_AFTER=run.deck,
            FAILING_MARK=run.folder / "failed",
            FAILING_ONCE=1,
        )
        both = {"LD_PRELOAD": f"{fault['LD_PRELOAD']} {failure['LD_PRELOAD']}"}
        assert "once more" in run.train(ranks=2, env=fault | failure | both, expect=expect).stdout
        return run.checkpoints()

    assert all(step_of(checkpoint) == 5 for checkpoint in train(6, expect=69))
    for checkpoint in train(99, expect=0):
        with h5py.File(checkpoint / "index.h5") as index:
            window = index["records"].attrs["spike window"]
        assert len(window.splitlines()) == step_of(checkpoint)


def test_audits_change_no_bit(new_run, tiny_config, unbroken):
    run = new_run(tiny_config("llama"), SETTINGS)
    run.train({"run.audit-every": 0}, ranks=2)
    assert_identical(run.tensors(), unbroken.tensors())


def test_a_step_that_fails_once_is_replayed(new_run, tiny_config, unbroken):
    run = new_run(tiny_config("llama"), {**SETTINGS, "checkpoint.every": 100})
    # The replay of step 2 makes a sum of its own, so the sixth sum is that of step 5.
    result = run.train(ranks=2, env=faulty_rank(run, "nan", 1, [2, 6]), expect=69)
    assert "step 2 was not finite, but its replay was" in result.stdout
    assert "step 5 was not finite, but its replay was" in result.stderr
    assert run.checkpoints() == [run.checkpoint(5)]
    run.train(ranks=2)
    assert run.column("loss") == unbroken.column("loss")
    assert_identical(run.tensors(), unbroken.tensors())


@pytest.mark.usefixtures("unbroken")
def test_a_replay_leaves_no_trace_in_a_pipeline_of_offloaded_experts(new_run, tiny_config):
    settings = {"train.steps": 3, "train.precision": "bf16", "optimizer.name": "muon"}
    settings |= {"parallel.pipeline": 2, "parallel.expert": 2}
    settings |= {"memory.zero": 3, "memory.placement": "host"}
    expected, run = (new_run(tiny_config("deepseek_v3"), settings) for _ in range(2))
    expected.train(ranks=4)
    assert "replay was" in run.train(ranks=4, env=faulty_rank(run, "nan", 1, [2])).stdout
    assert_identical(run.tensors(), expected.tensors())


@pytest.mark.nccl
def test_a_step_that_fails_again_names_its_layer_and_samples(
    new_run, one_rank, tiny_config, tmp_path
):
    """Only token 200 has the feature for which layer 1 overflows."""
    weft("export", one_rank(tiny_config("llama")).dir, tmp_path / "model")
    with edited_weights(tmp_path / "model") as weights:
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            weights[f"model.layers.0.{name}.weight"][:] = 0
        weights["model.layers.1.self_attn.o_proj.weight"][:] = 0
        weights["model.embed_tokens.weight"][:, 0] = 0
        weights["model.embed_tokens.weight"][200, 0] = 1
        for name in ("gate_proj", "up_proj"):
            weights[f"model.layers.1.mlp.{name}.weight"][:, 0] = 1e30
    tokens = random_tokens(1000, 100)
    tokens[[16 * 2 + 3, 16 * 7 + 14]] = 200
    settings = {"data.train": write_megatron(tmp_path / "web", [tokens]), "train.global-batch": 8}
    settings |= {"parallel.tensor": 2, "train.micro-batch": 2, "train.deterministic": False}
    message = new_run(tmp_path / "model", settings).train(ranks=4, expect=1).stderr
    assert "the cause is the data or the rate" in message
    assert "forward pass of layer 1, for " in message
    assert re.findall(r"sample (\d+) of \S*web", message) == ["2", "7"]
