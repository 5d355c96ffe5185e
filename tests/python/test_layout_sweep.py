"""The layout changes speed and memory, never the result: a sweep against one rank.

Each case takes a step at a learning rate of 0, whose checkpoint shows the initial weights and the
gradients. It then resumes that checkpoint under another case's layout, and trains on.
Every run's peak memory is also compared with what `weft plan` says.
"""

import functools
import itertools
import statistics

import pytest

from harness import (
    SMOOTH_EPS,
    assert_identical,
    assert_same_metrics,
    assert_same_training,
    assert_tensors_close,
    is_cuda_build,
    relative_errors,
)
from harness.compare import MUON_ROUNDING
from harness.models import DROPOUT
from harness.sweep import (
    EXPERTS,
    MESH,
    OTHERS,
    covering_cases,
    expert_pairs_in,
    pairs_in,
    possible_cases,
    possible_expert_cases,
    ranks_of,
    values_in,
)
from preloads import dirty_memory

# Layers, MLP width, vocabulary and sequence length divide by no number of ranks.
MODELS = {
    "gpt2": {"n_layer": 9, "n_head": 8, "n_inner": 53, **DROPOUT},
    "llama": {"num_hidden_layers": 9, "num_attention_heads": 8, "intermediate_size": 53},
}
# Ungated experts with biases and dropout; gated ones beside shared experts, between dense layers.
MODELS["gpt2-moe"] = MODELS["gpt2"] | {
    "model_type": "weft",
    "base_model_type": "gpt2",
    "architectures": ("WeftForCausalLM",),
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 21,
}
MODELS["llama-moe"] = MODELS["llama"] | {
    "model_type": "deepseek",
    "architectures": ("DeepseekForCausalLM",),
    "moe_layer_freq": 2,
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 11,
}
WITH_EXPERTS = {"train.steps": 2, "moe.balance-loss": 0.1, "moe.z-loss": 0.01}
SETTINGS = {
    "data.sequence-length": 13,
    "data.shuffle": True,
    "train.steps": 3,
    "train.global-batch": 12,
    "optimizer.eps": SMOOTH_EPS,
    "optimizer.clip-norm": 0.5,
    "checkpoint.every": 3,
}
FIRST_STEP = {"optimizer.lr": 0, "run.stop-at": 1}
LATER_STEPS = {"run.allow-change": "optimizer.lr"}
CASES = covering_cases(possible_cases())
EXPERT_CASES = covering_cases(possible_expert_cases(), expert_pairs_in)
MUON_CASES = covering_cases(possible_expert_cases(), values_in)

# Every feature, in few launches of few ranks.
SHORT_SWEEP = [
    (
        {
            "family": "gpt2",
            "parallel.tensor": 2,
            "parallel.context": 2,
            "memory.zero": 2,
            "memory.recompute": "selective",
        },
        {
            "data": 2,
            "parallel.pipeline": 2,
            "parallel.virtual-stages": 2,
            "memory.zero": 3,
            "memory.placement": "host",
        },
    ),
    (
        {
            "family": "llama",
            "parallel.tensor": 4,
            "memory.recompute": "full",
            "memory.placement": "auto",
        },
        {
            "parallel.pipeline": 2,
            "parallel.context": 2,
            "memory.zero": 3,
            "memory.chunk-size": "6KiB",
        },
    ),
    (
        {
            "family": "gpt2",
            "parallel.tensor": 2,
            "parallel.pipeline": 2,
            "parallel.virtual-stages": 2,
            "memory.recompute": "full",
        },
        {
            "data": 2,
            "parallel.tensor": 2,
            "memory.zero": 1,
            "memory.chunk-size": "off",
            "memory.placement": "host",
        },
    ),
    (
        {
            "family": "llama-moe",
            "parallel.context": 2,
            "parallel.pipeline": 2,
            "parallel.virtual-stages": 2,
            "parallel.expert": 2,
            "memory.recompute": "full",
        },
        {
            "data": 2,
            "parallel.tensor": 2,
            "parallel.expert-tensor": 2,
            "memory.zero": 3,
            "memory.placement": "host",
        },
    ),
]
# Hybrid sharding, with replicated KV heads, tied embeddings and experts, which have other replicas.
HYBRID = {"memory.shard-ranks": 2}
SHORT_SWEEP += [
    (
        {"family": "llama-moe", "data": 4, "parallel.expert": 2, "memory.zero": 3, **HYBRID},
        {"data": 2, "parallel.context": 2, "memory.zero": 2, "memory.placement": "host", **HYBRID},
    ),
]
HYBRID_SWEEP = [
    (
        {"family": "gpt2", "data": 4, "parallel.pipeline": 2, "memory.zero": 2, **HYBRID},
        {"data": 6, "memory.zero": 3, "memory.placement": "auto", "memory.shard-ranks": 3},
    ),
    (
        {
            "family": "llama",
            "data": 2,
            "parallel.tensor": 4,
            "memory.zero": 3,
            "memory.shard-ranks": 1,
        },
        {"data": 4, "memory.zero": 1, "memory.chunk-size": "6KiB", **HYBRID},
    ),
]
# Ring attention, which the model's eight heads force on three context ranks.
RING = {"parallel.context-mode": "ring"}
SHORT_SWEEP += [
    (
        {"family": "llama", "parallel.context": 2, "parallel.tensor": 2, "memory.zero": 2, **RING},
        {"parallel.context": 3, "train.micro-batch": 2, "memory.recompute": "full"},
    ),
]
RING_SWEEP = [
    (
        {"family": "gpt2", "parallel.context": 3, "parallel.pipeline": 2, "memory.zero": 3},
        {"data": 2, "parallel.context": 2, "memory.recompute": "selective", **RING},
    ),
    (
        {"family": "llama-moe", "parallel.context": 3, "parallel.expert": 3},
        {"parallel.context": 4, "parallel.expert": 2, "memory.placement": "host", **RING},
    ),
]
# Five and seven ranks divide neither the batch, the layers, the heads nor the sequence.
SHORT_SWEEP += [
    (
        {"family": "llama", "data": 5, "train.micro-batch": 2, "memory.zero": 2},
        {"parallel.pipeline": 5},
    ),
]
UNEVEN_SWEEP = [
    ({"family": "gpt2", "data": 7, "memory.zero": 3}, {"parallel.context": 5}),
    (
        {"family": "llama-moe", "data": 5, "memory.placement": "host"},
        {"data": 7, "train.micro-batch": 2, "memory.zero": 0},
    ),
]

# Muon assembles matrices from hybrid shards, from replicated KV heads and from offloaded experts.
SHORT_MUON_SWEEP = [
    ({"family": "gpt2"}, {"data": 2, "parallel.context": 2, "memory.zero": 3, **HYBRID}),
    (
        {"family": "llama-moe"},
        {
            "parallel.tensor": 4,
            "parallel.expert": 2,
            "parallel.expert-tensor": 2,
            "memory.placement": "host",
        },
    ),
]


def name_of(case):
    return ",".join(
        f"{key.split('.')[-1]}={value}"
        for key, value in case.items()
        if value != 1 or key == "memory.zero"
    )


def plan(run, layout, ranks):
    gpu = "h100" if is_cuda_build() else "none"
    return run.command("plan", layout, f"--ranks={ranks}", f"--gpu={gpu}", "--json", ranks=None)


def train(run, case, overrides):
    layout = {key: value for key, value in case.items() if "." in key}
    if layout.get("parallel.tensor", 1) > 1 and layout.get("memory.zero", 1) != 0:
        # Matrices this small would never be split by their shape.
        layout["parallel.tensor-parts"] = 3
    if layout.get("parallel.context", 1) > 1:
        layout["parallel.head-groups"] = 4
    if layout.get("memory.placement") == "auto":
        # Just above the least that will do, so that only some chunks are offloaded.
        layout["memory.limit"] = int(1.03 * run.least_device_bytes(layout, ranks=ranks_of(case)))
    run.train({**layout, **overrides}, ranks=ranks_of(case), env=dirty_memory())
    assert run.column("device_bytes")[-1] <= layout.get("memory.limit", float("inf"))
    planned = plan(run, layout, ranks_of(case)).last_json()
    for key in ("device_bytes", "host_bytes"):
        assert planned[key] == pytest.approx(run.column(key)[-1], rel=0.03), key


@pytest.fixture(scope="module")
def train_under(new_run, tiny_config):
    def trained(family, first, later, optimizer="adamw"):
        dense = family.removesuffix("-moe")
        settings = SETTINGS if family == dense else SETTINGS | WITH_EXPERTS
        if optimizer == "muon":
            # A third step would begin with weights that a flipped rounding has already changed.
            settings = settings | {"optimizer.name": "muon", "train.steps": 2, "optimizer.lr": 0.01}
        run = new_run(tiny_config(dense, **MODELS[family]), settings)
        train(run, first, FIRST_STEP)
        train(run, later, LATER_STEPS)
        return run

    return trained


@pytest.fixture(scope="module")
def baseline(train_under):
    return functools.cache(lambda family, *optimizer: train_under(family, {}, {}, *optimizer))


@pytest.mark.parametrize(
    ("first", "later"),
    [
        *(
            pytest.param(*pair, id=name_of(pair[0]))
            for cases in (CASES, EXPERT_CASES)
            for pair in itertools.pairwise(cases + cases[:1])
        ),
        *(
            pytest.param(*pair, id=name_of(pair[0]))
            for pair in HYBRID_SWEEP + RING_SWEEP + UNEVEN_SWEEP
        ),
        *(pytest.param(*pair, id=name_of(pair[0]), marks=pytest.mark.nccl) for pair in SHORT_SWEEP),
    ],
)
def test_as_one_rank(train_under, baseline, first, later):
    expected = baseline(first["family"])
    assert min(expected.column("grad_norm")) > SETTINGS["optimizer.clip-norm"]
    run = train_under(first["family"], first, later)
    assert_identical(run.tensors(step=1), expected.tensors(step=1))
    assert_tensors_close(run.gradients(), expected.gradients())
    assert_same_training(run, expected)


@pytest.mark.parametrize(
    ("first", "later"),
    [
        *(
            pytest.param(*pair, id=name_of(pair[1]))
            for pair in itertools.pairwise(MUON_CASES + MUON_CASES[:1])
        ),
        *(
            pytest.param(*pair, id=name_of(pair[1]), marks=pytest.mark.nccl)
            for pair in SHORT_MUON_SWEEP
        ),
    ],
)
def test_muon_as_one_rank(train_under, baseline, first, later):
    expected = baseline(first["family"], "muon")
    run = train_under(first["family"], first, later, "muon")
    assert_same_metrics(run, expected)
    for state in ("momentum_buffer", "exp_avg", "exp_avg_sq"):
        group = f"optimizer/{state}"
        assert_tensors_close(run.tensors(group), expected.tensors(group))
    start = expected.tensors(step=1)
    moves = ({name: x - start[name] for name, x in r.tensors().items()} for r in (run, expected))
    errors = relative_errors(*moves)
    assert max(errors.values()) < MUON_ROUNDING
    # Most matrices see no flipped rounding, and those agree as closely as under AdamW.
    matrices = expected.tensors("optimizer/momentum_buffer")
    assert statistics.median(errors[name] for name in matrices) < 1e-5


def test_every_pair_of_features_meets():
    met = set().union(*map(pairs_in, CASES))
    assert met == set().union(*map(pairs_in, possible_cases()))
    # The limit on ranks keeps some values apart, but no two features.
    switched_on = {(a, b) for (a, first), (b, second) in met if first != 1 and second != 1}
    assert switched_on == set(itertools.combinations(MESH | OTHERS, 2))


def test_each_expert_key_meets_every_value_of_every_feature():
    for key in EXPERTS:
        for feature, values in (MESH | OTHERS | EXPERTS).items():
            met = {case[feature] for case in EXPERT_CASES if case[key] > 1}
            assert feature == key or len(met) == len(values), (key, feature)


def test_muon_meets_every_value_of_every_feature():
    for feature, values in (MESH | OTHERS | EXPERTS).items():
        assert len({case[feature] for case in MUON_CASES}) == len(values), feature
