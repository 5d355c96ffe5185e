"""Each model family and feature, in fp32, against transformers and torch.optim."""

import numpy as np
import pytest

from harness import assert_tensors_close, random_tokens
from harness.models import DROPOUT, VOCABULARY, write_config, write_model

TEN_STEPS = {
    "train.steps": 10,
    "train.micro-batch": 2,
    "optimizer.clip-norm": 0,
    "checkpoint.every": 1,
    "checkpoint.keep": 10,
}
TOKEN_IN_FIRST_BATCH = int(random_tokens(4, VOCABULARY)[3])
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}

FEATURES = {
    "gpt2-untied-erf": ("gpt2", {"tie_word_embeddings": False, "activation_function": "gelu"}),
    "gpt2-layer-scale": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 37}),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False, "layer_norm_epsilon": 1e-3}),
    "gpt2-pad-token": ("gpt2", {"pad_token_id": TOKEN_IN_FIRST_BATCH}),
    "llama-no-gqa": ("llama", {"num_key_value_heads": 4, "rms_norm_eps": 1e-3}),
    "llama-one-kv-head": ("llama", {"num_key_value_heads": 1, "head_dim": 12}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-pad-token": ("llama", {"pad_token_id": TOKEN_IN_FIRST_BATCH}),
    "llama-tied-pad-token": (
        "llama",
        {"pad_token_id": TOKEN_IN_FIRST_BATCH, "tie_word_embeddings": True},
    ),
    "rope-theta": ("llama", {"rope_theta": 500000.0}),
    "rope-parameters": ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
    "rope-linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "rope-llama3": (
        "llama",
        {"rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 16, **LLAMA3}},
    ),
    "rope-yarn": ("qwen3", {"rope_scaling": YARN}),
    "rope-yarn-tuned": (
        "qwen3",
        {"rope_scaling": {**YARN, "beta_fast": 4, "beta_slow": 0.1, "attention_factor": 1.3}},
    ),
    "mistral-window": ("mistral", {"sliding_window": 5}),
    "qwen2-window-from-layer": ("qwen2", {**WINDOW, "max_window_layers": 1}),
    "qwen2-window-unused": ("qwen2", {"sliding_window": 5, "max_window_layers": 0}),
    "qwen3-layer-types": (
        "qwen3",
        {**WINDOW, "layer_types": ["sliding_attention", "full_attention"], "attention_bias": True},
    ),
}


def assert_as_transformers(run):
    from harness import reference

    expected = reference.train(run)
    run.train()
    assert run.column("loss")[0] == pytest.approx(expected.losses[0], abs=1e-5)
    assert run.column("grad_norm")[0] == pytest.approx(expected.grad_norms[0], rel=1e-5)
    assert_tensors_close(run.gradients(), expected.gradients)
    np.testing.assert_allclose(run.column("loss"), expected.losses, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("gpt2", marks=pytest.mark.nccl),
        "llama",
        "mistral",
        "qwen2",
        pytest.param("qwen3", marks=pytest.mark.nccl),
    ],
)
def test_family(new_run, tiny_model, family):
    assert_as_transformers(new_run(tiny_model(family), TEN_STEPS))


@pytest.mark.parametrize(("family", "changes"), FEATURES.values(), ids=FEATURES)
def test_feature(new_run, tmp_path, family, changes):
    write_model(tmp_path, family, **changes)
    # Saving spelt out every default, in the newest style. Files on the hub do neither.
    write_config(tmp_path, family, **changes)
    assert_as_transformers(new_run(tmp_path, TEN_STEPS))


def test_sharded_weights(new_run, tmp_path):
    write_model(tmp_path, "llama", max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_as_transformers(new_run(tmp_path, TEN_STEPS))


def test_eval_gives_the_loss_of_transformers_without_dropout(new_run, tiny_model, tokens):
    from harness import reference

    model = tiny_model("gpt2", **DROPOUT)
    batch = next(reference.batches_in_order(tokens, 256, 16))
    expected = reference.loss_of(reference.load(model), batch).item()
    score = new_run(model, {"data.valid": tokens, "train.micro-batch": 4}).evaluate()
    assert score["tokens"] == 4096
    assert score["loss"] == pytest.approx(expected, abs=1e-5)
    assert score["perplexity"] == pytest.approx(np.exp(expected), rel=1e-4)
