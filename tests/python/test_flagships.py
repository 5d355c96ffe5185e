"""The shapes of each recent family's flagship have transformers' parameter count, and plan."""

import json

import pytest

from harness import REPOSITORY, weft


def shape(hidden, width, layers, heads, kv_heads, vocabulary, **others):
    return {
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        **others,
    }


def example(name):
    return json.loads((REPOSITORY / "input/models" / name / "config.json").read_text())


# Each has the size that its publisher gives, in billions.
FLAGSHIPS = {
    "gemma2": (27, shape(4608, 36864, 46, 32, 16, 256000, head_dim=128)),
    "gemma3_text": (27, shape(5376, 21504, 62, 32, 16, 262208, head_dim=128)),
    "olmo2": (32, shape(5120, 27648, 64, 40, 8, 100352)),
    "olmo3": (32, shape(5120, 27648, 64, 40, 8, 100278)),
    "phi3": (14, shape(5120, 17920, 40, 40, 10, 100352)),
    "smollm3": (3, {}),
    "granite": (8, shape(4096, 12800, 40, 32, 8, 49159, tie_word_embeddings=True)),
    "gpt_neox": (20, {}),
    "ministral3": (14, shape(5120, 16384, 40, 32, 8, 131072)),
    "olmoe": (7, {"intermediate_size": 1024}),
    "qwen2_moe": (14.3, {}),
    "glm4_moe": (
        106,
        {"head_dim": 128, "attention_bias": True, "quantization_config": {"quant_method": "fp8"}},
    ),
    "deepseek_v3": (671, example("deepseek-v3")),
    "gpt_oss": (21, example("gpt-oss-20b")),
    "qwen3_next": (80, {}),
    "qwen3_5_text": (9, example("qwen3.5-9b")),
    "qwen3_5_moe_text": (35, {}),
}


@pytest.mark.parametrize("family", FLAGSHIPS)
def test_the_flagship_plans_with_its_parameter_count(new_run, tmp_path, family):
    import torch
    import transformers

    billions, fields = FLAGSHIPS[family]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **fields}))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        expected = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert expected == pytest.approx(billions * 1e9, rel=0.05)
    run = new_run(tmp_path / "config.json", {"train.micro-batch": 1, "train.global-batch": 1})
    plan = weft("plan", run.deck, "--ranks=1", "--gpu-memory=100TB", "--json").last_json()
    assert plan["parameters"] == expected


def test_soft_capped_attention_is_planned_as_slow(new_run, tmp_path):
    def attention_seconds(cap):
        fields = {"model_type": "gemma2", "num_hidden_layers": 2, "attn_logit_softcapping": cap}
        (tmp_path / "config.json").write_text(json.dumps(fields))
        settings = {"train.precision": "bf16", "data.sequence-length": 4096}
        run = new_run(tmp_path / "config.json", settings)
        return weft("plan", run.deck, "--ranks=1", "--json").last_json()["estimated"]["attention_s"]

    assert attention_seconds(50.0) > 8 * attention_seconds(None)
