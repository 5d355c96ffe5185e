"""Random starts, against the weights that transformers draws for the same config."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness import assert_identical
from harness.models import write_config

UNTRAINED = {"optimizer.lr": 0}
PAD = {"pad_token_id": 200}
CLASSES = {"num_labels": 40}
CONFIGS = {
    "gpt2": ("gpt2", {"n_layer": 3, "tie_word_embeddings": False, **PAD}),
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, **PAD}),
    "llama-tied": ("llama", {"tie_word_embeddings": True, **PAD}),
    "mistral-range-0": ("mistral", {"initializer_range": 0.0}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", PAD),
    "mixtral": ("mixtral", {"num_local_experts": 16, **PAD}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 16, **PAD}),
    "bert": ("bert", {"type_vocab_size": 16}),
    "bert-classifier": ("bert", {"architectures": ["BertForSequenceClassification"], **CLASSES}),
    "gpt2-classifier": ("gpt2", {"architectures": ["GPT2ForSequenceClassification"], **CLASSES}),
}


def drawn(run, layout=None, ranks=1):
    run.train({**UNTRAINED, **(layout or {})}, ranks=ranks)
    return run.tensors()


@pytest.mark.parametrize("case", CONFIGS)
def test_each_tensor_is_drawn_as_in_transformers(new_run, masked, words, tmp_path, case):
    import torch
    import transformers

    family, changes = CONFIGS[case]
    path = write_config(tmp_path, family, **changes)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    torch.manual_seed(0)
    getattr(transformers, config.architectures[0])(config).save_pretrained(tmp_path / "theirs")
    expected = load_file(tmp_path / "theirs/model.safetensors")

    settings = masked if case == "bert" else {}
    if case.endswith("classifier"):
        (tmp_path / "rows.jsonl").write_text('{"text": "w5 w6", "label": 1}\n' * 4)
        settings = {"data.train": tmp_path / "rows.jsonl", "data.tokenizer": words}
    weights = drawn(new_run(path, settings))
    assert weights.keys() == expected.keys()
    for name, theirs in expected.items():
        ours = weights[name]
        if theirs.ndim == 1:
            np.testing.assert_array_equal(ours, theirs, name)
            continue
        error = 5 / np.sqrt(theirs.size)  # Five standard errors.
        assert ours.std() == pytest.approx(theirs.std(), rel=error), name
        assert abs(ours.mean()) < error * theirs.std(), name
        np.testing.assert_array_equal(ours.any(axis=1), theirs.any(axis=1), name)


@pytest.mark.parametrize(
    ("family", "projections"),
    [("deepseek", ("o_proj.weight", "down_proj.weight")), ("gpt2", ())],
)
def test_scaled_narrows_the_projections_into_the_residual(
    new_run, tiny_config, family, projections
):
    config = tiny_config(family, first_k_dense_replace=1, **PAD)
    plain = drawn(new_run(config))
    expected = {name: plain[name] / (2 if name.endswith(projections) else 1) for name in plain}
    scaled = new_run(config, {"model.init": "scaled"})
    assert_identical(drawn(scaled, {"parallel.tensor": 2}, ranks=2), expected)


def test_each_seed_and_tensor_has_draws_of_its_own(new_run, tiny_config):
    weights, others = (drawn(new_run(tiny_config("gpt2"), {"train.seed": seed})) for seed in (1, 2))
    matrices = {name: tensor for name, tensor in weights.items() if tensor.ndim == 2}
    for name, tensor in matrices.items():
        assert abs(np.corrcoef(tensor.ravel(), others[name].ravel())[0, 1]) < 0.15, name
    assert len({tensor.flat[0] for tensor in matrices.values()}) == len(matrices)
