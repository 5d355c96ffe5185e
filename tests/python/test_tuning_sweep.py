"""LoRA equals PEFT, and DPO equals TRL, in the layouts of test_layout_sweep.py.

Each of the two meets every value of every feature, in a dense model and in one with experts. With
WEFT_FULL_SWEEP=1, each runs in all layouts of that sweep instead, and DPO does so both with all
weights and with an adapter.
"""

import functools
import os

import pytest

import test_layout_sweep as sweep
from harness import assert_tensors_close
from harness.preferences import DPO, two_steps_of_trl, write_pair_tokenizer, write_pairs
from harness.sweep import covering_cases, possible_cases, possible_expert_cases, values_in
from test_layout_sweep import HYBRID, MODELS, RING, name_of, train

# transformers has no GPT-2 with experts, so there is no reference for it.
BASES = {
    "gpt2": ("gpt2", MODELS["gpt2"] | {"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}),
    "llama": ("llama", MODELS["llama"]),
    "llama-moe": ("deepseek", MODELS["llama-moe"]),
}
LORA = {"data.sequence-length": 13, "train.global-batch": 12, "optimizer.clip-norm": 0}
IS_FULL = bool(os.environ.get("WEFT_FULL_SWEEP"))


def with_reference(cases):
    return [case if case["family"] in BASES else case | {"family": "llama-moe"} for case in cases]


def chosen_cases(seed):
    if IS_FULL:
        pairs = sweep.SHORT_SWEEP + sweep.HYBRID_SWEEP + sweep.RING_SWEEP + sweep.UNEVEN_SWEEP
        listed = [{"family": pair[0]["family"]} | case for pair in pairs for case in pair]
        others = [case for case in listed if case not in SHORT]
        return with_reference(sweep.CASES + sweep.EXPERT_CASES + others)
    dense, sparse = possible_cases(), with_reference(possible_expert_cases())
    return covering_cases(dense, values_in, seed) + covering_cases(sparse, values_in, seed)


# These need few ranks, and have what the sweep's features leave out.
SHORT = [
    {"family": "llama", "parallel.tensor": 2, "parallel.context": 2, "memory.zero": 2, **RING},
    {"family": "llama-moe", "data": 4, "parallel.expert": 2, "memory.zero": 3, **HYBRID},
]
NCCL_CASES = [
    *SHORT,
    {"family": "gpt2", "parallel.tensor": 2, "parallel.pipeline": 2, "memory.recompute": "full"},
]


@pytest.fixture(scope="module")
def start(tiny_model, tmp_path_factory):
    """start(family, has_adapter): the deck's model, the same one in torch, and deck keys."""
    from harness import adapters, experts

    def make(family, has_adapter, **changes):
        name, shape = BASES[family]
        base = tiny_model(name, **shape | changes)
        settings = {"moe.balance-loss": 0} if family.endswith("-moe") else {}
        if not has_adapter:
            return base, experts.load(base), settings
        adapter = adapters.write_adapter(tmp_path_factory.mktemp("peft"), base)
        return adapter, adapters.load(adapter, base), settings | {"lora.rank": adapters.RANK}

    return make


@pytest.fixture(scope="module")
def peft_step(start, tokens):
    from harness import adapters, reference

    @functools.cache
    def step(family):
        folder, model, settings = start(family, has_adapter=True)
        loss = reference.loss_of(model, next(reference.batches_in_order(tokens, 12, 13)))
        loss.backward()
        return folder, LORA | settings, loss.item(), adapters.gradients(model)

    return step


@pytest.fixture(scope="module")
def trl_steps(start, tmp_path_factory):
    pytest.importorskip("trl")
    from harness import adapters

    data = tmp_path_factory.mktemp("pairs")
    tokenizer = write_pair_tokenizer(data / "words")

    @functools.cache
    def steps(family, has_adapter, fill_packs):
        rows = data / f"pairs-{fill_packs}.jsonl"
        pairs = write_pairs(rows, 6, fill_packs=fill_packs)
        # Both programs must turn the model's own dropout off.
        changes = {"resid_pdrop": 0.2} if family == "gpt2" else {}
        folder, model, settings = start(family, has_adapter, **changes)
        settings |= {**DPO, "data.train": rows, "data.tokenizer": tokenizer}
        metrics = two_steps_of_trl(model, pairs, tokenizer, data / "trl")
        assert abs(metrics["loss"][1] - metrics["loss"][0]) > 0.01
        return folder, settings, metrics, adapters.gradients(model)

    return steps


@pytest.mark.parametrize(
    "case",
    [
        *({"family": family} for family in BASES),
        *chosen_cases(seed=0),
        *(pytest.param(case, marks=pytest.mark.nccl) for case in NCCL_CASES),
    ],
    ids=name_of,
)
def test_lora_equals_peft(new_run, peft_step, case):
    folder, settings, loss, gradients = peft_step(case["family"])
    run = new_run(folder, settings)
    train(run, case, {})
    assert run.column("loss") == pytest.approx([loss], abs=1e-5)
    assert_tensors_close(run.gradients(), gradients)


def assert_equals_trl(run, metrics, gradients):
    for name, expected in metrics.items():
        assert run.column(name) == pytest.approx(expected, abs=1e-5), name
    assert_tensors_close(run.tensors("optimizer/exp_avg"), gradients)


@pytest.mark.parametrize(
    ("case", "has_adapter"),
    [
        pytest.param(case, has_adapter, id=("full,", "lora,")[has_adapter] + name_of(case))
        for index, case in enumerate([{"family": "llama"}, *chosen_cases(seed=1), *SHORT])
        for has_adapter in (False, True)
        if IS_FULL or has_adapter == index % 2
    ],
)
def test_dpo_equals_trl(new_run, trl_steps, case, has_adapter):
    # `train` also checks the planned memory, which is that of full packs.
    folder, settings, metrics, gradients = trl_steps(case["family"], has_adapter, fill_packs=True)
    run = new_run(folder, settings)
    train(run, case, {})
    assert_equals_trl(run, metrics, gradients)


@pytest.mark.parametrize(
    ("family", "has_adapter", "layout", "ranks"),
    [("llama", True, {}, 1), ("llama-moe", False, {"parallel.context": 2}, 4)],
)
def test_dpo_on_short_pairs_that_share_packs_equals_trl(
    new_run, trl_steps, family, has_adapter, layout, ranks
):
    folder, settings, metrics, gradients = trl_steps(family, has_adapter, fill_packs=False)
    run = new_run(folder, settings)
    run.train({**layout, "train.micro-batch": 2}, ranks=ranks)
    assert_equals_trl(run, metrics, gradients)


@pytest.mark.parametrize(
    ("family", "targets", "layout"),
    [
        ("gemma2", None, {"parallel.tensor": 2}),  # Both passes of the head cap the logits.
        ("qwen3_5_text", ["in_proj_qkv", "out_proj", "q_proj"], {"parallel.pipeline": 2}),
        ("gpt_oss", None, {"parallel.expert": 2, "moe.balance-loss": 0}),
    ],
)
def test_dpo_of_a_recent_family_equals_trl(new_run, tiny_model, tmp_path, family, targets, layout):
    pytest.importorskip("trl")
    import torch

    from harness import adapters, experts

    folder = base = tiny_model(family)
    rows, tokenizer = tmp_path / "pairs.jsonl", write_pair_tokenizer(tmp_path / "words")
    settings = {**DPO, "data.train": rows, "data.tokenizer": tokenizer, "train.micro-batch": 2}
    if targets:
        folder = adapters.write_adapter(tmp_path / "peft", base, target_modules=targets)
        settings["lora.rank"] = adapters.RANK
    model = adapters.load(folder, base) if targets else experts.load(base)
    metrics = two_steps_of_trl(model, write_pairs(rows, 6), tokenizer, tmp_path / "trl")
    assert abs(metrics["loss"][1] - metrics["loss"][0]) > 0.01
    gradients = {name: torch.from_numpy(x) for name, x in adapters.gradients(model).items()}
    run = new_run(folder, settings)
    run.train(layout, ranks=2)
    assert_equals_trl(run, metrics, experts.as_on_disk(model, gradients))
