"""bf16 and fp16 against PyTorch's mixed precision, and what happens when numbers overflow."""

import numpy as np
import pytest

from harness import (
    assert_tensors_close,
    is_cuda_build,
    random_tokens,
    relative_errors,
    weft,
    write_megatron,
)
from harness.models import edited_weights, write_model

# Heads of 64, so that a GPU takes its tuned attention, and the usual narrow start.
SHAPES = {
    "gpt2": {"n_embd": 128, "n_head": 2, "initializer_range": 0.02},
    "llama": {
        "hidden_size": 128,
        "head_dim": 64,
        "intermediate_size": 256,
        "initializer_range": 0.02,
    },
}
TWELVE_LAYERS = {"gpt2": {"n_layer": 12}, "llama": {"num_hidden_layers": 12}}
BF16 = {
    "train.precision": "bf16",
    "train.micro-batch": 2,
    "data.sequence-length": 64,
    "optimizer.clip-norm": 0,
}
FP16 = {
    "train.precision": "fp16",
    "train.steps": 3,
    "data.sequence-length": 32,
    "optimizer.loss-scale": 32,
    "optimizer.beta2": 0.999,
    "optimizer.weight-decay": 0,
    "optimizer.clip-norm": 0,
    "checkpoint.every": 1,
}


def assert_bf16_as_accurate_as_autocast(run, bf16_residual=True):
    from harness import reference

    exact = reference.train(run, {"train.precision": "fp32"}).gradients
    theirs = relative_errors(reference.train(run, bf16_residual=bf16_residual).gradients, exact)
    run.train()
    ours = relative_errors(run.gradients(), exact)
    ratios = {name: ours[name] / theirs[name] for name in exact}
    print("error ratios, least, median, most:", np.quantile([*ratios.values()], [0, 0.5, 1]))
    assert {name: ratio for name, ratio in ratios.items() if not ratio <= 1.5} == {}
    assert max(ours.values()) > 1e-4, "this was not bf16"


@pytest.mark.nccl
@pytest.mark.parametrize("family", SHAPES)
def test_bf16_gradients(new_run, tiny_model, family):
    assert_bf16_as_accurate_as_autocast(
        new_run(tiny_model(family, **SHAPES[family], **TWELVE_LAYERS[family]), BF16)
    )


@pytest.mark.parametrize("family", SHAPES)
def test_bf16_gradients_against_an_fp32_residual_stream(new_run, tiny_model, family):
    model = tiny_model(family, **SHAPES[family], **TWELVE_LAYERS[family])
    run = new_run(model, {**BF16, "train.residual": "fp32"})
    assert_bf16_as_accurate_as_autocast(run, bf16_residual=False)


@pytest.mark.gpu
def test_bf16_gradients_at_the_width_of_gpt2(new_run, tiny_model):
    shape = {"n_embd": 768, "n_head": 12, "n_layer": 4, "n_positions": 512}
    settings = {**BF16, "data.sequence-length": 512}
    model = tiny_model("gpt2", **shape, initializer_range=0.02)
    assert_bf16_as_accurate_as_autocast(new_run(model, settings))


@pytest.fixture(scope="module")
def torch_fp16(new_run, tiny_model):
    from harness import reference

    return reference.train(new_run(tiny_model("gpt2", **SHAPES["gpt2"]), FP16))


@pytest.mark.nccl
@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("zero", [0, 3])
@pytest.mark.parametrize("chunks", ["auto", "off"])
def test_fp16_follows_pytorch(new_run, tiny_model, torch_fp16, ranks, zero, chunks):
    run = new_run(tiny_model("gpt2", **SHAPES["gpt2"]), FP16)
    run.train({"memory.zero": zero, "memory.chunk-size": chunks}, ranks=ranks)
    assert run.column("loss_scale") == [32] * 3
    assert not any(line.get("skipped") for line in run.metrics())
    np.testing.assert_allclose(run.column("loss"), torch_fp16.losses, rtol=0, atol=1e-3)
    assert_tensors_close(run.gradients(), torch_fp16.gradients, 1e-2)


@pytest.mark.nccl
@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("zero", [0, 3])
@pytest.mark.parametrize("chunks", ["auto", "off"])
def test_fp16_logits_follow_pytorch(new_run, tiny_model, tokens, ranks, zero, chunks):
    import torch

    from harness import reference

    model = tiny_model("gpt2", **SHAPES["gpt2"])
    run = new_run(model, {**FP16, "memory.zero": zero, "memory.chunk-size": chunks})
    weft(run.deck, run.folder / "logits", ranks=ranks, program="first_logits")
    ours = np.fromfile(run.folder / "logits", "f4")

    device = "cuda" if is_cuda_build() else "cpu"
    inputs, _ = next(reference.batches_in_order(tokens, 4, 32))
    with torch.no_grad(), torch.autocast(device, torch.float16):
        theirs = reference.load(model, device)(inputs.to(device)).logits.float().cpu().numpy()
    assert_tensors_close({"logits": ours.reshape(theirs.shape)}, {"logits": theirs}, 1e-2)


@pytest.mark.nccl
def test_an_overflow_on_one_stage_skips_the_step_on_all(new_run, tmp_path):
    # The first norm's backward divides by the size of the embeddings. It comes last in the
    # backward pass, so tiny embeddings overflow there and nowhere else.
    write_model(tmp_path, "llama", rms_norm_eps=1e-12)
    with edited_weights(tmp_path) as start:
        start["model.embed_tokens.weight"] *= 1e-3
    settings = {
        "train.steps": 12,
        "train.precision": "fp16",
        "optimizer.loss-scale": 8192,
        "optimizer.warmup-steps": 12,
        "optimizer.weight-decay": 0,
        "checkpoint.every": 1,
        "checkpoint.keep": 12,
    }
    run, frozen = new_run(tmp_path, settings), new_run(tmp_path, {"train.steps": 12})
    run.train({"parallel.pipeline": 2}, ranks=2)
    frozen.train({"optimizer.lr": 0})

    first_update = [bool(line.get("skipped")) for line in run.metrics()].index(False) + 1
    assert first_update > 2
    scales = run.column("loss_scale")[: first_update - 1]
    assert scales == [scales[0] / 2**step for step in range(len(scales))]

    # The data and the schedule moved on while the weights stood still.
    assert_tensors_close(run.tensors(step=first_update - 1), start, 0)
    losses, expected = run.column("loss"), frozen.column("loss")
    np.testing.assert_allclose(losses[:first_update], expected[:first_update], rtol=0, atol=5e-3)
    rate = 1e-3 * first_update / 12
    assert run.column("lr")[first_update - 1] == pytest.approx(rate)

    # Adam's count did not: on both stages the update has the bias correction of a first step.
    weights, moments = (run.tensors(g, first_update) for g in ("model", "optimizer/exp_avg"))
    gradients = {name: moment / (1 - 0.9) for name, moment in moments.items()}
    assert_tensors_close(
        {name: start[name] - weights[name] for name in start},
        {name: rate * gradient / (abs(gradient) + 1e-8) for name, gradient in gradients.items()},
        1e-3,
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_infinite_gradient_element_in_bf16_stops_the_run(new_run, tmp_path, ranks):
    from harness import reference

    # A zero norm weight hides a huge column of the head from the loss and from every gradient
    # but its own, which overflows.
    model = write_model(tmp_path / "model", "llama")
    with edited_weights(model) as weights:
        weights["model.embed_tokens.weight"][:, 0] = 10
        weights["model.norm.weight"][0] = 0
        weights["lm_head.weight"][:16, 0] = -3e38
    data = write_megatron(tmp_path / "data", [random_tokens(200, 16)])
    network = reference.load(model)
    loss = reference.loss_of(network, next(reference.batches_in_order(data, 4, 16)))
    loss.backward()
    assert loss.isfinite()
    assert sum((~p.grad.isfinite()).sum() for p in network.parameters()) == 1

    settings = {"data.train": data, "train.precision": "bf16", "checkpoint.every": 1}
    run = new_run(model, settings)
    result = run.train({"optimizer.clip-norm": 0}, ranks=ranks, expect=1)
    assert "gradient" in result.stderr
    assert run.checkpoints() == []


@pytest.mark.nccl
def test_gradients_may_travel_in_bf16(new_run, one_rank, tiny_config):
    exact = one_rank(tiny_config("llama")).gradients()
    for zero in (0, 2):
        run = new_run(tiny_config("llama"))
        run.train({"parallel.reduce-dtype": "bf16", "memory.zero": zero}, ranks=2)
        assert 1e-4 < max(relative_errors(run.gradients(), exact).values()) < 1e-2
