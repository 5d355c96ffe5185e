"""fp8 against PyTorch's own 8-bit floats, in each layout that it touches."""

import functools

import pytest

from harness import assert_identical, is_cuda_build, relative_errors

SHAPES = {
    "gpt2": {"n_embd": 128, "n_head": 2, "initializer_range": 0.02},
    "llama": {
        "hidden_size": 128,
        "head_dim": 64,
        "intermediate_size": 256,
        "initializer_range": 0.02,
    },
}
FP8 = {
    "train.precision": "fp8",
    "train.micro-batch": 2,
    "train.global-batch": 8,
    "data.sequence-length": 64,
    "optimizer.clip-norm": 0,
}


def multiply_blocks_in_fp8(model):
    """Rounds both factors of each product, with the largest element on the format's largest."""
    import torch
    import transformers

    def rounded(x, dtype=torch.float8_e4m3fn):
        scale = x.abs().max().float() / torch.finfo(dtype).max
        return (x.float() / scale).to(dtype).float() * scale

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            x, weight = rounded(x), rounded(weight.bfloat16())
            context.save_for_backward(x, weight)
            with torch.autocast(x.device.type, enabled=False):
                return x @ weight

        @staticmethod
        def backward(context, d_out):
            x, weight = context.saved_tensors
            d_out = rounded(d_out, torch.float8_e5m2)
            return d_out @ weight.T, x.flatten(0, 1).T @ d_out.flatten(0, 1)

    def forward(module, x):
        weight = module.weight.T if isinstance(module, torch.nn.Linear) else module.weight
        return (Product.apply(x, weight) + (0 if module.bias is None else module.bias)).bfloat16()

    for module in model.base_model.modules():
        if isinstance(module, torch.nn.Linear | transformers.Conv1D):
            module.forward = functools.partial(forward, module)


@pytest.fixture(scope="module")
def torch_errors(new_run, tiny_model, tokens):
    """For a family: the exact gradients, and the error of each when PyTorch uses fp8."""

    @functools.cache
    def compute(family):
        from harness import reference

        folder = tiny_model(family, **SHAPES[family])
        exact = reference.train(new_run(folder, FP8), {"train.precision": "fp32"}).gradients
        model = reference.load(folder)
        reference.round_residual_stream(model)
        multiply_blocks_in_fp8(model)
        reference.loss_of(model, next(reference.batches_in_order(tokens, 8, 64)), "bf16").backward()
        rough = {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}
        return exact, relative_errors(rough, exact)

    return compute


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("gpt2", 1, {}),
        ("llama", 1, {}),
        ("gpt2", 4, {"parallel.tensor": 2, "memory.zero": 3}),
        ("llama", 4, {"parallel.tensor": 2, "parallel.pipeline": 2}),
        ("llama", 4, {"parallel.tensor": 4}),  # Replicated KV heads make QKV two matrices.
        ("llama", 4, {"parallel.context": 2, "memory.zero": 2, "memory.placement": "host"}),
    ],
)
def test_gradients_are_as_accurate_as_pytorchs(
    new_run, tiny_model, torch_errors, family, ranks, layout
):
    exact, theirs = torch_errors(family)
    run = new_run(tiny_model(family, **SHAPES[family]), FP8)
    run.train(layout, ranks=ranks)
    ours = relative_errors(run.gradients(), exact)
    assert {
        name: ours[name] / theirs[name] for name in ours if ours[name] > 1.5 * theirs[name]
    } == {}
    assert max(ours.values()) > max(theirs.values()) / 2, "this was not fp8"


@pytest.mark.nccl
def test_neither_a_resume_nor_recomputation_changes_a_bit(new_run, tiny_config):
    # The rate makes the sizes of all tensors move, so that scales are often guessed wrong.
    settings = {**FP8, "train.steps": 8, "train.deterministic": True, "optimizer.lr": 0.03}
    layout = {"parallel.pipeline": 2}
    whole, pieces = (new_run(tiny_config("llama", **SHAPES["llama"]), settings) for _ in range(2))
    whole.train(layout, ranks=2)
    for stop, recompute in ((3, "selective"), (5, "full"), (None, "none")):
        pieces.train({**layout, "run.stop-at": stop, "memory.recompute": recompute}, ranks=2)
    assert pieces.column("loss") == whole.column("loss")
    assert_identical(pieces.tensors(), whole.tensors())


@pytest.mark.nccl
def test_the_log_says_what_stays_in_bf16(new_run, tiny_config):
    model = tiny_config("deepseek", moe_intermediate_size=32, initializer_range=0.02)
    narrow, wide = new_run(model, FP8), new_run(model, {**FP8, "train.precision": "bf16"})
    log = narrow.train().stdout
    wide.train()
    assert "routed experts" in log
    assert ("a CPU" in log) != is_cuda_build()
    assert narrow.column("loss") == pytest.approx(wide.column("loss"), abs=0.01)
    assert narrow.column("grad_norm") == pytest.approx(wide.column("grad_norm"), rel=0.05)


@pytest.mark.parametrize(
    ("changes", "settings", "cause"),
    [
        ({"intermediate_size": 56}, {}, "down_proj.weight is 32 x 56"),
        ({"intermediate_size": 64}, {"data.sequence-length": 20}, "16 tokens, but it has 40"),
    ],
)
def test_a_shape_that_fp8_cannot_take_is_refused(new_run, tiny_config, changes, settings, cause):
    run = new_run(tiny_config("llama", **changes), {**FP8, **settings})
    assert cause in run.train(expect=2).stderr
    assert not (run.dir / "metrics.jsonl").exists()
