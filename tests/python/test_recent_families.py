"""The families of harness/recent_models.py against transformers."""

import itertools
import re
import shutil

import numpy as np
import pytest
from safetensors import safe_open

from generating import NO_END, PROMPT, generate, new_ids
from harness import (
    SMOOTH_EPS,
    assert_identical,
    assert_same_training,
    assert_tensors_close,
    random_tokens,
    relative_errors,
    tasks,
    weft,
    write_megatron,
)
from harness.models import edited_weights, load_strictly, write_config, write_model
from harness.recent_models import RECENT, RECENT_DENSE, RECENT_EXPERTS

NCCL = {"gemma3_text", "olmo2", "deepseek_v3", "gpt_oss", "qwen3_5_text"}
VARIANTS = {
    "deepseek_v3-plain-queries": {
        "q_lora_rank": None,
        "rope_interleave": False,
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 16,
    },
    "gpt_neox-sequential": {"use_parallel_residual": False, "attention_bias": False},
    "qwen3_5_text-whole-packs": {"linear_key_head_dim": 32, "linear_value_head_dim": 16},
    "phi3-yarn": {"rope_scaling": RECENT["phi3"]["rope_scaling"] | {"type": "yarn"}},
    "gemma3_text-256": {"head_dim": 256, "query_pre_attn_scalar": 256},
    "phi3-short": {"original_max_position_embeddings": 64},
}
SPLIT_SAMPLES = {"parallel.tensor": 2, "parallel.context": 2, "memory.recompute": "full"}
BIAS = "model.layers.{}.mlp.gate.e_score_correction_bias"


def first_batch(run):
    from harness import reference

    shape = run.settings["train.global-batch"], run.settings["data.sequence-length"]
    return next(reference.batches_in_order(run.settings["data.train"], *shape))


def step_without_router_losses(run, precision="fp32", loss_scale=1):
    from harness import experts, reference

    model = reference.load(run.settings["model.path"])
    loss = reference.loss_of(model, first_batch(run), precision)
    (loss_scale * loss).backward()
    gradients = {name: p.grad / loss_scale for name, p in model.named_parameters()}
    return experts.Expected(loss.item(), 0, experts.as_on_disk(model, gradients))


def first_step(run, family):
    from harness import experts

    if family in RECENT_EXPERTS:
        return experts.first_step(run.settings["model.path"], first_batch(run), balance=0.1, z=0.01)
    return step_without_router_losses(run)


@pytest.mark.parametrize(
    "case",
    [pytest.param(name, marks=[pytest.mark.nccl] * (name in NCCL)) for name in RECENT]
    + list(VARIANTS),
)
def test_training_export_and_generation(new_run, words, tmp_path, case):
    import torch

    from harness import reference

    family, changes = case.split("-")[0], VARIANTS.get(case, {}) | NO_END
    folder = write_model(tmp_path / "model", family, **changes)
    write_config(folder, family, **changes)  # Without the defaults that saving spelt out.
    settings = {"data.sequence-length": 15, "optimizer.clip-norm": 0, "train.micro-batch": 2}
    mixed = {**SPLIT_SAMPLES, "memory.zero": 3}
    if "linear_num_key_heads" in RECENT[family]:
        settings["data.sequence-length"] = 139  # Two chunks and a part of one.
        mixed |= {"parallel.tensor": 4, "parallel.context": 1}
    if family in RECENT_EXPERTS:
        settings |= {"moe.balance-loss": 0.1, "moe.z-loss": 0.01}
        mixed |= {"parallel.expert": 2, "parallel.expert-tensor": 2}
    expected = first_step(new_run(folder, settings), family)
    for layout, ranks in [({}, 1)] + [(mixed, 4)] * (case in RECENT):
        run = new_run(folder, settings)
        run.train(layout, ranks=ranks)
        (metrics,) = run.metrics()
        assert metrics["loss"] == pytest.approx(expected.loss, abs=1e-5)
        assert metrics.get("balance_loss", 0) == pytest.approx(expected.balance_loss, rel=1e-5)
        assert_tensors_close(run.gradients(), expected.gradients)

    ids = new_ids(generate(folder, words, "--max-tokens=12", "--precision=fp32"), words)
    inputs = torch.tensor([PROMPT + ids])
    logits = reference.load(folder)(inputs).logits
    assert logits[0, len(PROMPT) - 1 : -1].argmax(1).tolist() == ids

    weft("export", folder, tmp_path / "copy")
    exported = load_strictly(tmp_path / "copy", attn_implementation="eager")
    torch.testing.assert_close(exported(inputs).logits, logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", RECENT)
def test_a_pipeline_with_a_ring_gives_the_gradients_of_transformers(new_run, tiny_model, family):
    settings = {"data.sequence-length": 15, "optimizer.clip-norm": 0}
    layout = {"parallel.pipeline": 2, "memory.zero": 2, "memory.recompute": "selective"}
    if "linear_num_key_heads" in RECENT[family]:  # A hybrid cannot have the ring.
        layout |= {"parallel.tensor": 2, "parallel.tensor-parts": 2}
    else:
        layout |= {"parallel.context": 2, "parallel.context-mode": "ring"}
    if family in RECENT_EXPERTS:
        settings |= {"moe.balance-loss": 0.1, "moe.z-loss": 0.01}
        layout |= {"parallel.expert": 2}
    run = new_run(tiny_model(family), settings)
    run.train(layout, ranks=4)
    expected = first_step(run, family)
    assert run.column("loss") == [pytest.approx(expected.loss, abs=1e-5)]
    assert_tensors_close(run.gradients(), expected.gradients)
    weft("export", run.dir, run.dir.parent / "trained")
    load_strictly(run.dir.parent / "trained", attn_implementation="eager")


# What differs between these families' layers must follow a layer's number in the whole model.
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3_text", {}),
        ("deepseek_v3", {"first_k_dense_replace": 2}),
        ("qwen3_next", {"layer_types": None, "full_attention_interval": 3}),
    ],
)
def test_virtual_stages_give_the_gradients_of_transformers(new_run, tiny_model, family, changes):
    settings = {"data.sequence-length": 15, "optimizer.clip-norm": 0}
    if family in RECENT_EXPERTS:
        settings |= {"moe.balance-loss": 0.1, "moe.z-loss": 0.01}
    run = new_run(tiny_model(family, num_hidden_layers=5, **changes), settings)
    run.train({"parallel.pipeline": 2, "parallel.virtual-stages": 2}, ranks=2)
    expected = first_step(run, family)
    assert run.column("loss") == [pytest.approx(expected.loss, abs=1e-5)]
    assert_tensors_close(run.gradients(), expected.gradients)


@pytest.mark.nccl
def test_the_balancing_bias_follows_the_global_batch(new_run, tiny_model, tokens, tmp_path):
    import torch

    from harness import reference

    folder = tiny_model("deepseek_v3")
    settings = {"train.steps": 3, "moe.bias-rate": 0.02, "optimizer.eps": SMOOTH_EPS}
    one = new_run(folder, {**settings, "checkpoint.every": 1, "checkpoint.keep": 3})
    one.train()

    model = reference.load(folder)
    router = model.model.layers[2].mlp.gate
    chosen = []
    router.register_forward_hook(lambda _, __, outputs: chosen.append(outputs[2]))
    reference.loss_of(model, next(reference.batches_in_order(tokens, 4, 16)))
    loads = torch.bincount(chosen[0].flatten(), minlength=12).float()
    expected = router.e_score_correction_bias + 0.02 * torch.sign(loads.mean() - loads)
    np.testing.assert_allclose(one.tensors(step=1)[BIAS.format(2)], expected, rtol=0, atol=1e-7)

    # The second start takes the rate from the first.
    many = new_run(folder, {**settings, "moe.bias-rate": None})
    layout = {"parallel.pipeline": 2, "memory.zero": 3, "memory.placement": "host"}
    many.train({**layout, "moe.bias-rate": 0.02, "train.steps": 2}, ranks=4)
    many.train({"parallel.expert": 2, "memory.zero": 1, "run.allow-change": "train.steps"}, ranks=2)
    assert_same_training(many, one)

    weft("export", many.dir, tmp_path, "--dtype=bf16")
    load_strictly(tmp_path)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert file.get_tensor(BIAS.format(1)).tolist() == many.tensors()[BIAS.format(1)].tolist()


def test_the_bias_rate_defaults_by_the_start(new_run, tiny_config):
    fresh = new_run(tiny_config("glm4_moe"))
    fresh.train()
    assert np.abs(fresh.tensors()[BIAS.format(1)]).max() == np.float32(0.001)
    tuned = new_run(fresh.dir)
    tuned.train()
    assert (tuned.tensors()[BIAS.format(1)] == fresh.tensors()[BIAS.format(1)]).all()
    refused = new_run(tiny_config("olmoe"), {"moe.bias-rate": 0.1}).train(expect=2)
    assert "no balancing bias" in refused.stderr


@pytest.mark.parametrize("family", RECENT_DENSE)
def test_an_upcycled_model_has_the_dense_loss(new_run, tiny_model, tmp_path, family):
    folder = tiny_model(family)
    weft("upcycle", folder, tmp_path / "moe", "--experts=6", "--top-k=3", "--granularity=3")
    run = new_run(tmp_path / "moe", {"data.sequence-length": 15, "memory.recompute": "selective"})
    run.train()
    expected = first_step(new_run(folder, {"data.sequence-length": 15}), family)
    assert run.column("loss")[0] == pytest.approx(expected.loss, abs=1e-5)


FP8_SIZES = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": 64,
    "initializer_range": 0.02,
}
FP8_CHANGES = {
    "phi3": {"partial_rotary_factor": 0.375},
    "gpt_neox": {"rotary_pct": 0.5},
    "deepseek_v3": {
        "q_lora_rank": 32,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 32,
        "v_head_dim": 16,
    },
}
FP8_WIDTHS = (
    "head_dim",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
)


def fp8_sizes(family):
    widths = {field: 16 for field in FP8_WIDTHS if field in RECENT[family]}
    return FP8_SIZES | widths | FP8_CHANGES.get(family, {})


@pytest.mark.parametrize(
    "family", ["qwen3_5_text", "gemma3_text", "gpt_neox", "gpt_oss", "qwen2_moe", "deepseek_v3"]
)
def test_fp8_gradients_point_where_those_of_transformers_do(new_run, tiny_model, family):
    folder = tiny_model(family, **fp8_sizes(family))
    run = new_run(
        folder, {"optimizer.clip-norm": 0, "train.precision": "fp8", "train.residual": "fp32"}
    )
    run.train()
    expected = step_without_router_losses(run)
    assert run.column("loss")[0] == pytest.approx(expected.loss, abs=0.02)
    ours, theirs = (
        np.concatenate([t[name].ravel() for name in expected.gradients])
        for t in (run.gradients(), expected.gradients)
    )
    assert np.linalg.norm(ours - theirs) < 0.2 * np.linalg.norm(theirs)


# Heads of the published sizes, so that a GPU takes its fused kernels. Every token takes every
# expert, because a choice that rounding flips would outweigh all other errors.
WIDE_HEADS = {
    "gemma3_text": {"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 70},
    "gpt_oss": {
        "head_dim": 64,
        "sliding_window": 70,
        "num_local_experts": 32,
        "num_experts_per_tok": 32,
    },
    "deepseek_v3": {
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "topk_group": 4,
        "num_experts_per_tok": 12,
    },
    "qwen3_5_text": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
}


def pooled(tensors):
    """Joins a tensor's copies in all layers and experts. A small tensor's error is mostly luck."""
    parts = {}
    for name in sorted(tensors):
        parts.setdefault(re.sub(r"\.\d+\.", ".", name), []).append(tensors[name].ravel())
    return {name: np.concatenate(arrays) for name, arrays in parts.items()}


@pytest.mark.nccl
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("family", WIDE_HEADS)
def test_16_bits_are_as_accurate_as_autocast_and_resume(new_run, tmp_path, family, precision):
    # Fused attention rounds its output, which costs accuracy if a bias dominates the values.
    changes = fp8_sizes(family) | WIDE_HEADS[family] | {"attention_bias": False}
    folder = write_model(tmp_path, family, **changes)
    with edited_weights(folder) as weights:
        for name in weights:
            if name.endswith("gate_up_proj_bias"):
                weights[name] /= 40  # Rounding would also flip the gates at gpt-oss's clamps.
    scale = 1024
    settings = {
        "data.sequence-length": 139,  # A delta rule hands its state on twice.
        "train.global-batch": 2,
        "train.precision": precision,
        "train.residual": "fp32",
        "train.deterministic": True,
        "train.steps": 2,
        "optimizer.clip-norm": 0,
        "optimizer.loss-scale": scale if precision == "fp16" else None,
        "moe.balance-loss": 0 if family in RECENT_EXPERTS else None,
    }
    run, unbroken = new_run(folder, settings), new_run(folder, settings)
    run.train({"run.stop-at": 1})

    exact = pooled(step_without_router_losses(run).gradients)
    autocast = pooled(step_without_router_losses(run, precision, scale).gradients)
    ours, theirs = relative_errors(pooled(run.gradients()), exact), relative_errors(autocast, exact)
    ratios = {name: ours[name] / theirs[name] for name in exact}
    assert {name: ratio for name, ratio in ratios.items() if not ratio <= 1.5} == {}

    run.train()
    unbroken.train()
    assert_identical(run.tensors(), unbroken.tensors())


@pytest.mark.parametrize("family", RECENT)
def test_adapters_from_fp8_packs_load_in_peft(new_run, tiny_model, tmp_path, family):
    import peft
    import torch

    from harness import reference

    rows = [{"prompt": "why " * count, "completion": "so " * count} for count in range(1, 5)]
    settings = {
        "data.train": tasks.write_rows(tmp_path / "rows.jsonl", rows),
        "data.tokenizer": "bytes",
        "data.sequence-length": 48,
        "train.precision": "fp8",
        "lora.rank": 4,
        "optimizer.lr": 0.01,
    }
    folder = tiny_model(family, **fp8_sizes(family))
    run = new_run(folder, settings)
    assert "packs of up to" in run.train().stdout
    weft("export", run.dir, tmp_path / "adapter", "--adapter")
    weft("export", run.dir, tmp_path / "merged")

    inputs, base = torch.tensor([PROMPT]), reference.load(folder)
    merged = load_strictly(tmp_path / "merged", attn_implementation="eager")(inputs).logits
    assert (merged - base(inputs).logits).abs().max() > 1e-3
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(adapted(inputs).logits, merged, rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "deepseek_v3", "qwen3_5_text"])
def test_each_document_of_a_pack_starts_afresh(new_run, tiny_model, tmp_path, family):
    """Documents end inside a chunk of 64, at its end, and twice in a row."""
    import torch

    from harness import experts, reference

    ids = random_tokens(301, 256)
    ends = [20, 21, 63, 170]
    ids[ends] = 256  # config.json's eos_token_id.
    settings = {
        "data.train": write_megatron(tmp_path / "stream", [ids]),
        "data.document-mask": True,
        "data.sequence-length": 150,
        "train.global-batch": 2,
        "train.micro-batch": 2,
        "optimizer.clip-norm": 0,
        "moe.balance-loss": 0 if family in RECENT_EXPERTS else None,
    }
    run = new_run(tiny_model(family), settings)
    run.train({"parallel.tensor": 2}, ranks=2)

    model, stream = reference.load(tiny_model(family)), torch.tensor(ids.astype("int64"))
    starts = sorted({0, 150, 300, *(end + 1 for end in ends)})
    logits = [
        model(stream[None, first:end], use_cache=False).logits[0]
        for first, end in itertools.pairwise(starts)
    ]
    loss = torch.nn.functional.cross_entropy(torch.cat(logits), stream[1:])
    loss.backward()
    assert run.column("loss")[0] == pytest.approx(loss.item(), abs=1e-5)
    gradients = {name: p.grad for name, p in model.named_parameters()}
    assert_tensors_close(run.gradients(), experts.as_on_disk(model, gradients))


ADAPTED = {
    "phi3": ["qkv_proj", "gate_up_proj"],
    "gpt_neox": ["query_key_value", "dense"],
    "deepseek_v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"],
    "qwen3_next": ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"],
    "qwen3_5_text": ["in_proj_qkv", "in_proj_b", "in_proj_a", "k_proj"],
}


@pytest.mark.parametrize("family", ADAPTED)
def test_adapters_on_the_new_matrices_train_as_in_peft(new_run, tiny_model, tmp_path, family):
    from harness import adapters, reference

    base = tiny_model(family)
    adapters.write_adapter(tmp_path, base, target_modules=ADAPTED[family])
    balance = 0 if family in RECENT_EXPERTS else None
    run = new_run(tmp_path, {"lora.rank": 3, "optimizer.clip-norm": 0, "moe.balance-loss": balance})
    run.train({"parallel.tensor": 4}, ranks=4)
    model = adapters.load(tmp_path, base)
    batch = next(reference.batches_in_order(run.settings["data.train"], 4, 16))
    reference.loss_of(model, batch).backward()
    assert_tensors_close(run.gradients(), adapters.gradients(model))


def test_a_hybrid_starts_as_in_transformers_and_refuses_context_parallelism(new_run, tiny_config):
    heads = {"linear_num_value_heads": 400, "linear_value_head_dim": 1}
    run = new_run(tiny_config("qwen3_5_text", **heads), {"optimizer.lr": 0})
    assert "needs whole ones" in run.train({"parallel.context": 2}, ranks=2, expect=2).stderr
    run.train()
    weights = run.tensors()
    rates = np.exp(weights["model.layers.0.linear_attn.A_log"])
    np.testing.assert_allclose(np.quantile(rates, [0, 0.25, 0.75, 1]), [0, 4, 12, 16], atol=1)
    assert (weights["model.layers.0.linear_attn.norm.weight"] == 1).all()
    assert (weights["model.layers.0.input_layernorm.weight"] == 0).all()


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("gpt_neox", {"parallel.pipeline": 2, "parallel.tensor-parts": 2}),
        ("deepseek_v3", {"parallel.expert": 2, "memory.zero": 2}),
        ("qwen3_next", {"parallel.pipeline": 2, "memory.recompute": "selective"}),
    ],
)
def test_verify_accepts_a_layout(new_run, tiny_model, family, layout):
    run = new_run(tiny_model(family), {"train.micro-batch": 1})
    run.command("verify", {"parallel.tensor": 2, **layout}, ranks=4)


@pytest.mark.parametrize(
    ("family", "override", "same_as"),
    [
        ("gemma3_text", "rope_local_base_freq=50", {"rope_local_base_freq": 50.0}),
        ("gemma3_text", "sliding_window_pattern=2", {"sliding_window_pattern": 2}),
        ("gpt_neox", "rotary_pct=0.2", {"rotary_pct": 0.2}),
        ("smollm3", "no_rope_layer_interval=3", {"no_rope_layer_interval": 3}),
    ],
)
def test_an_override_wins_over_what_saving_spelt_out(
    new_run, tiny_model, tmp_path, family, override, same_as
):
    folder = shutil.copytree(tiny_model(family), tmp_path / "changed")
    write_config(folder, family, **same_as)
    run = new_run(tiny_model(family), {"model.set": override})
    run.train()
    assert run.column("loss")[0] == pytest.approx(
        first_step(new_run(folder), family).loss, abs=1e-5
    )


def test_a_new_period_replaces_the_list_of_layer_types(new_run, tiny_config):
    run = new_run(tiny_config("qwen3_5_text"), {"model.set": "full_attention_interval=3"})
    run.train()
    assert {name.split(".")[2] for name in run.tensors() if ".self_attn." in name} == {"2"}


@pytest.mark.parametrize(
    ("family", "integers"),
    [
        ("gemma2", {"final_logit_softcapping": 30, "attn_logit_softcapping": 50}),
        ("deepseek_v3", {"routed_scaling_factor": 1, "initializer_range": 0}),
        ("olmoe", {"router_aux_loss_coef": 0, "clip_qkv": 8}),
    ],
)
def test_an_export_has_floats_where_the_config_had_integers(tmp_path, family, integers):
    folder = write_model(tmp_path / "model", family)
    write_config(folder, family, **integers)
    weft("export", folder, tmp_path / "copy")
    config = load_strictly(tmp_path / "copy").config
    assert {key: getattr(config, key) for key in integers} == integers


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "olmo3", "gpt_oss"])
def test_a_null_window_is_refused_where_transformers_needs_one(new_run, tiny_config, family):
    message = new_run(tiny_config(family, sliding_window=None)).train(expect=2).stderr
    assert "sliding_window is null, but this family needs one" in message


def test_an_unknown_family_is_refused_with_the_known_ones(new_run, tiny_config):
    message = new_run(tiny_config("llama", model_type="falcon")).train(expect=2).stderr
    assert all(family in message for family in [*RECENT, "gemma3", "qwen3_5_moe"])
