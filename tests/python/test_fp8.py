"""fp8 against PyTorch's own 8-bit floats, in each layout that it touches."""

import functools
import re

import numpy as np
import pytest

from harness import assert_identical, is_cuda_build, relative_errors, tasks, weft

SHAPES = {
    "gpt2": {"n_embd": 128, "n_head": 2, "initializer_range": 0.02},
    "llama": {
        "hidden_size": 128,
        "head_dim": 64,
        "intermediate_size": 256,
        "initializer_range": 0.02,
    },
    # Every row chooses every expert, so that rounding cannot change the routing. The experts'
    # width is no multiple of 16.
    "deepseek": {
        "hidden_size": 64,
        "moe_intermediate_size": 40,
        "num_experts_per_tok": 4,
        "aux_loss_alpha": 0,
    },
    "bert": {
        "architectures": ("BertForSequenceClassification",),
        "num_labels": 3,
        "hidden_size": 128,
        "num_attention_heads": 2,
        "intermediate_size": 256,
    },
}
FP8 = {
    "train.precision": "fp8",
    "train.micro-batch": 2,
    "train.global-batch": 8,
    "data.sequence-length": 64,
    "optimizer.clip-norm": 0,
}
# Each rounds differently. The error of a tensor as small as a router or a classifier's bias varies
# much from one to the next, so for these models it is a mean.
MANY_SCALES = [1, 1.15, 1.3, 1.45, 1.6, 1.8]


def multiply_blocks_in_fp8(model, headroom):
    """Rounds both factors of each product, with the largest element near the format's largest."""
    import torch
    import transformers

    def rounded(x, dtype=torch.float8_e4m3fn):
        scale = headroom * x.abs().max().float() / torch.finfo(dtype).max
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

    for name, module in model.base_model.named_modules():
        is_matrix = isinstance(module, torch.nn.Linear | transformers.Conv1D)
        if is_matrix and not name.endswith((".gate", "pooler.dense")):
            module.forward = functools.partial(forward, module)


def errors_in_fp8(model, loss_in, headrooms):
    """The exact gradients, and the error of each when PyTorch uses fp8."""
    from harness import reference

    def gradients(precision):
        model.zero_grad()
        loss_in(precision).backward()
        return {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}

    exact = gradients("fp32")
    reference.round_residual_stream(model)
    draws = []
    for headroom in headrooms:
        multiply_blocks_in_fp8(model, headroom)
        draws.append(relative_errors(gradients("bf16"), exact))
    return exact, {name: np.sqrt(np.mean([draw[name] ** 2 for draw in draws])) for name in exact}


def assert_as_accurate(gradients, exact, theirs):
    ours = relative_errors(gradients, exact)
    assert {
        name: ours[name] / theirs[name] for name in ours if ours[name] > 1.5 * theirs[name]
    } == {}
    assert max(ours.values()) > max(theirs.values()) / 2, "this was not fp8"


@pytest.fixture(scope="module")
def torch_errors(tiny_model, tokens):
    @functools.cache
    def compute(family):
        from harness import experts, reference

        model = experts.load(tiny_model(family, **SHAPES[family]))
        batch = next(reference.batches_in_order(tokens, 8, 64))
        return errors_in_fp8(
            model,
            lambda precision: reference.loss_of(model, batch, precision),
            MANY_SCALES if family == "deepseek" else [1],
        )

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
        ("deepseek", 1, {}),
        ("deepseek", 4, {"parallel.expert": 2, "parallel.expert-tensor": 2}),
    ],
)
def test_gradients_are_as_accurate_as_pytorchs(
    new_run, tiny_model, torch_errors, family, ranks, layout
):
    run = new_run(tiny_model(family, **SHAPES[family]), FP8)
    run.train(layout, ranks=ranks)
    assert_as_accurate(run.gradients(), *torch_errors(family))


@pytest.mark.nccl
def test_experts_with_biases_add_up_to_the_dense_gradient(
    new_run, tiny_model, torch_errors, tmp_path
):
    weft("upcycle", tiny_model("gpt2", **SHAPES["gpt2"]), tmp_path, "--experts", 2, "--top-k", 2)
    run = new_run(tmp_path, {**FP8, "moe.balance-loss": 0})
    run.train()
    exact, theirs = torch_errors("gpt2")
    sums = {}
    for name, gradient in run.gradients().items():
        dense = re.sub(r"\.experts\.\d+", "", name)
        if dense in exact:
            sums[dense] = sums.get(dense, 0) + (gradient if dense == name else gradient.T)
    assert_as_accurate(sums, exact, theirs)


@pytest.mark.nccl
def test_berts_gradients_are_as_accurate_as_pytorchs(new_run, tiny_model, tmp_path):
    import torch

    words, rows = tasks.write_word_tokenizer(tmp_path / "words"), tasks.labelled_rows(64)
    folder = tiny_model("bert", **SHAPES["bert"])
    data = {
        "data.train": tasks.write_rows(tmp_path / "rows.jsonl", rows),
        "data.tokenizer": words,
        "data.sequence-length": 16,
    }
    run = new_run(folder, {**FP8, **data, "train.global-batch": 64, "train.micro-batch": 32})
    run.train()
    model = tasks.load(folder)

    def loss_in(precision):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            return tasks.forward(model, tasks.classified_batch(words, rows, 16)).loss

    assert_as_accurate(run.gradients(), *errors_in_fp8(model, loss_in, MANY_SCALES))


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("llama", {}, {"parallel.pipeline": 2}),
        ("deepseek", {"num_experts_per_tok": 1}, {"parallel.expert": 2}),
    ],
)
def test_neither_a_resume_nor_recomputation_changes_a_bit(
    new_run, tiny_config, family, changes, layout
):
    # The rate makes the sizes of all tensors move, so that scales are often guessed wrong.
    settings = {**FP8, "train.steps": 8, "train.deterministic": True, "optimizer.lr": 0.03}
    model = tiny_config(family, **SHAPES[family] | changes)
    whole, resumed = new_run(model, settings), new_run(model, settings)
    whole.train(layout, ranks=2)
    for stop, recompute in ((3, "selective"), (5, "full"), (None, "none")):
        resumed.train({**layout, "run.stop-at": stop, "memory.recompute": recompute}, ranks=2)
    assert resumed.column("loss") == whole.column("loss")
    assert_identical(resumed.tensors(), whole.tensors())


@pytest.mark.nccl
def test_a_tight_limit_changes_no_bit(new_run, tiny_config):
    """First the experts' pool shrinks. Then the weights' casts go, and experts recompute rows."""
    wide = {"n_routed_experts": 8, "num_experts_per_tok": 1, "moe_intermediate_size": 256}
    model = tiny_config("deepseek", **wide, n_shared_experts=None)
    settings = {**FP8, "parallel.expert": 4, "train.global-batch": 16, "data.sequence-length": 128}
    settings |= {"train.steps": 2, "train.deterministic": True}
    roomy = new_run(model, settings)
    roomy.train(ranks=4)
    least = int(1.005 * new_run(model, settings).least_device_bytes({}, ranks=4))
    for limit in (roomy.column("device_bytes")[0] - 1, least):
        tight = new_run(model, {**settings, "memory.limit": limit})
        assert "experts recompute" in tight.train(ranks=4).stdout
        assert max(tight.column("device_bytes")) <= limit
        assert_identical(tight.tensors(), roomy.tensors())


@pytest.mark.nccl
def test_the_log_says_what_stays_out_of_fp8(new_run, tiny_config):
    model = tiny_config("deepseek", moe_intermediate_size=32, initializer_range=0.02)
    narrow, wide = new_run(model, FP8), new_run(model, {**FP8, "train.precision": "bf16"})
    log = narrow.train().stdout
    wide.train()
    assert "attention, the routers and the head do not use fp8" in log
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
