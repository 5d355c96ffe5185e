"""LoRA and frozen weights, against PEFT and transformers. See test_tuning_sweep.py too."""

import json
import shutil

import numpy as np
import pytest

from harness import (
    SMOOTH_EPS,
    assert_same_training,
    assert_tensors_close,
    is_cuda_build,
    relative_errors,
    weft,
)
from harness.models import DROPOUT

LORA = {"lora.rank": 3, "optimizer.clip-norm": 0}
NO_BALANCE = {"moe.balance-loss": 0}
UNEVEN = {"num_attention_heads": 8, "intermediate_size": 53, "num_hidden_layers": 4}
MODELS = {
    "llama": UNEVEN,
    "qwen2": UNEVEN,
    "deepseek": {**UNEVEN, "moe_layer_freq": 2, "moe_intermediate_size": 11},
}


@pytest.fixture(scope="module")
def adapted(tiny_model, tmp_path_factory):
    """adapted(family, **options): a PEFT folder and its base."""
    from harness import adapters

    made = {}

    def make(family, **options):
        key = repr((family, options))
        if key not in made:
            base = tiny_model(family, **MODELS[family])
            made[key] = (
                adapters.write_adapter(tmp_path_factory.mktemp("peft"), base, **options),
                base,
            )
        return made[key]

    return make


def first_batch(run):
    from harness import reference

    return next(reference.batches_in_order(run.settings["data.train"], 4, 16))


def assert_step_equals_peft(run, adapter, base):
    from harness import adapters, reference

    model = adapters.load(adapter, base)
    loss = reference.loss_of(model, first_batch(run))
    loss.backward()
    assert run.column("loss")[0] == pytest.approx(loss.item(), abs=1e-5)
    assert_tensors_close(run.gradients(), adapters.gradients(model))


def test_some_matrices_of_a_fused_one_and_whole_modules_train_as_in_peft(new_run, adapted):
    targets, whole = ["v_proj", "q_proj", "up_proj"], ["lm_head", "post_attention_layernorm"]
    adapter, base = adapted("qwen2", target_modules=targets, modules_to_save=whole, use_rslora=True)
    run = new_run(adapter, {**LORA, "lora.also-train": whole, "train.micro-batch": 2})
    run.train({"parallel.tensor": 2}, ranks=2)
    assert_step_equals_peft(run, adapter, base)


@pytest.mark.parametrize(
    ("family", "globs", "layout", "ranks"),
    [
        ("qwen2", ["*.k_proj.*", "*.up_proj.weight", "model.layers.3.*.o_proj.*"], {}, 1),
        (
            "llama",
            ["model.embed_tokens.*", "model.layers.[0-2].*", "*.q_proj.*"],
            {"parallel.pipeline": 2, "memory.zero": 3},
            4,
        ),
        ("deepseek", ["*.experts.*.gate_proj.*", "*.mlp.gate.*"], {"parallel.expert": 2}, 2),
    ],
)
def test_freezing_leaves_the_other_gradients_and_keeps_the_weights(
    new_run, tiny_model, tmp_path, family, globs, layout, ranks
):
    from fnmatch import fnmatch

    from safetensors.numpy import load_file

    from harness import experts, reference

    base = tiny_model(family, **MODELS[family])
    settings = {"model.freeze": globs, "optimizer.clip-norm": 0}
    run = new_run(base, settings | (NO_BALANCE if family == "deepseek" else {}))
    run.train(layout, ranks=ranks)
    model = experts.load(base)
    reference.loss_of(model, first_batch(run)).backward()
    frozen = {name for name in model.state_dict() if any(fnmatch(name, glob) for glob in globs)}
    expected = {name: p.grad.numpy() for name, p in model.named_parameters() if name not in frozen}
    assert_tensors_close(run.gradients(), expected)
    assert run.tensors().keys() == expected.keys()

    weft("export", run.dir, tmp_path / "out")
    before, after = (load_file(path / "model.safetensors") for path in (base, tmp_path / "out"))
    assert {name for name in before if np.array_equal(before[name], after[name])} == frozen


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        (
            "gpt2",
            DROPOUT,
            {"parallel.context": 2, "parallel.tensor": 2, "memory.recompute": "full"},
        ),
        ("llama", {"intermediate_size": 53}, {"parallel.tensor": 4, "train.micro-batch": 2}),
        ("deepseek", {}, {"parallel.expert": 2, "parallel.expert-tensor": 2}),
    ],
)
def test_dropout_and_random_frozen_weights_do_not_depend_on_the_layout(
    new_run, one_rank, tiny_config, family, changes, layout
):
    model = tiny_config(family, **changes)
    settings = {**LORA, "train.steps": 3, "optimizer.lr": 0.05, "optimizer.eps": SMOOTH_EPS}
    run = new_run(model, {**settings, "lora.dropout": 0.3})
    run.train({**layout, "run.stop-at": 2}, ranks=4)
    run.train()
    assert_same_training(run, one_rank(model, {**settings, "lora.dropout": 0.3}))
    assert abs(run.column("loss")[2] - one_rank(model, settings).column("loss")[2]) > 1e-4


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        (
            "llama",
            {"hidden_size": 1024, "head_dim": 8},
            {"memory.zero": 3, "memory.placement": "host"},
        ),
        ("qwen2", {}, {"lora.also-train": ["*.bias", "embed_tokens"], "lora.targets": "v_proj"}),
        ("olmo2", {}, {}),
        ("gemma2", {}, {"memory.recompute": "selective"}),
        ("gpt_neox", {}, {"memory.recompute": "full"}),
        ("qwen3_5_text", {}, {}),
        ("deepseek_v3", {}, {}),
        ("gpt_oss", {}, {}),
    ],
)
def test_an_adapter_inside_the_frozen_gemm_trains_as_one_beside_it(
    assert_as_one_rank, tiny_config, family, changes, settings
):
    # One rank adds the adapters' terms inside the frozen GEMMs, and tensor-parallel ranks do not.
    settings = {**LORA, "optimizer.lr": 0.01, **settings}
    assert_as_one_rank(tiny_config(family, **changes), {"parallel.tensor": 2}, 2, settings)


def test_the_gradient_with_dropout_is_that_of_the_loss(new_run, adapted, tmp_path):
    from safetensors.numpy import load_file, save_file

    adapter, _ = adapted("deepseek")
    settings = {**LORA, **NO_BALANCE, "lora.dropout": 0.5}
    run = new_run(adapter, settings)
    run.train()
    gradients, step, losses = run.gradients(), 5e-4, []
    norm = run.column("grad_norm")[0]
    for sign in (1, -1):
        moved = shutil.copytree(adapter, tmp_path / f"moved{sign}")
        factors = load_file(moved / "adapter_model.safetensors")
        for name, factor in factors.items():
            factor += sign * step / norm * gradients[name.removeprefix("base_model.model.")]
        save_file(factors, moved / "adapter_model.safetensors")
        other = new_run(moved, settings)
        other.train()
        losses += other.column("loss")
    assert (losses[0] - losses[1]) / (2 * step) == pytest.approx(norm, rel=2e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"lora.dropout": 0.2, "train.residual": "fp32", "memory.recompute": "selective"}),
        ("deepseek", {"memory.recompute": "full", "lora.dropout": 0.2, **NO_BALANCE}),
    ],
)
def test_low_precisions_give_nearly_the_gradients_of_fp32(
    new_run, tiny_model, tmp_path, family, settings
):
    from harness import adapters

    shape = {"intermediate_size": 64, "initializer_range": 0.05}
    experts = {"moe_intermediate_size": 32, "num_experts_per_tok": 4} if family != "llama" else {}
    adapter = adapters.write_adapter(tmp_path, tiny_model(family, **shape, **experts))
    gradients = {}
    for precision in ("fp32", "bf16", "fp8"):
        run = new_run(adapter, {**LORA, **settings, "train.precision": precision})
        run.train()
        gradients[precision] = run.gradients()
    assert_tensors_close(gradients["bf16"], gradients["fp32"], 0.05)
    errors = relative_errors(gradients["fp8"], gradients["fp32"])
    assert np.median(list(errors.values())) < 0.25
    assert max(errors.values()) < 0.6


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model.freeze": "model.layer.0.*"}, "matches no tensor"),
        ({"model.freeze": "*"}, "nothing would train"),
        ({"model.freeze": "*.experts.1.*"}, "experts"),
        ({"lora.rank": 2, "lora.targets": "query"}, "q_proj"),
        ({"lora.targets": "q_proj"}, "lora.rank"),
    ],
)
def test_a_choice_that_cannot_work_is_refused(new_run, tiny_config, settings, named):
    assert named in new_run(tiny_config("mixtral"), settings).train(expect=2).stderr


def test_a_stored_adapter_is_not_trained_under_other_keys(new_run, adapted):
    adapter, _ = adapted("llama")
    assert "lora.rank is 3" in new_run(adapter, {"lora.rank": 4}).train(expect=2).stderr
    run = new_run(adapter, {**LORA, "lora.targets": "q_proj"})
    assert "down_proj" in run.train(expect=2).stderr


def test_dropout_does_not_depend_on_the_packing(new_run, one_rank, adapted, tmp_path):
    rows = tmp_path / "rows.jsonl"
    lines = (
        json.dumps({"prompt": "p" * (n % 3 + 1), "completion": "abc" * n}) for n in range(1, 9)
    )
    rows.write_text("\n".join(lines))
    settings = {**LORA, "lora.dropout": 0.3, "data.train": rows, "data.tokenizer": "bytes"}
    settings |= {"data.sequence-length": 32, "train.global-batch": 8, "optimizer.eps": SMOOTH_EPS}
    adapter, _ = adapted("llama")
    run = new_run(adapter, settings)
    run.train({"parallel.tensor": 2, "train.micro-batch": 3}, ranks=2)
    assert_same_training(run, one_rank(adapter, {**settings, "train.micro-batch": 1}))


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({**LORA, "memory.zero": 3}, 2),
        ({**LORA, "lora.dropout": 0.1, "train.precision": "fp8"}, 1),
        ({"model.freeze": ["*embed*", "*.layers.0.*"], "parallel.pipeline": 2}, 2),
    ],
)
def test_the_plan_has_the_memory_and_the_checkpoint(new_run, tiny_config, settings, ranks):
    run = new_run(tiny_config("llama", intermediate_size=64), settings)
    run.train(ranks=ranks)
    gpu = "h100" if is_cuda_build() else "none"
    plan = run.command("plan", {}, f"--ranks={ranks}", f"--gpu={gpu}", "--json", ranks=None)
    planned = plan.last_json()
    assert planned["device_bytes"] == pytest.approx(run.column("device_bytes")[-1], rel=0.03)
    assert planned["checkpoint_bytes"] == 12 * sum(tensor.size for tensor in run.tensors().values())
