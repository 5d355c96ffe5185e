"""The config of each recent family's flagship plans, with transformers' parameter count."""

import json

import pytest

from harness import REPOSITORY, weft
from harness.recent_models import RECENT


def shape(hidden, width, layers, heads, kv_heads, vocabulary=None, length=None, **others):
    sizes = {
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": length,
    }
    return {key: size for key, size in sizes.items() if size} | others


def example(name):
    return json.loads((REPOSITORY / "input/models" / name / "config.json").read_text())


def yarn(factor, original_length, **others):
    return {"factor": factor, "original_max_position_embeddings": original_length, **others}


def multimodal(wrapper, family, text, tower, **others):
    return {
        "model_type": wrapper,
        "text_config": text | {"model_type": family},
        "vision_config": tower,
        **others,
    }


def every_fourth_full(kind, layers):
    return [f"{kind}_attention" if (layer + 1) % 4 else "full_attention" for layer in range(layers)]


def qwen3_5(wrapper, text):
    published = text | {
        "layer_types": every_fourth_full("linear", text["num_hidden_layers"]),
        "attn_output_gate": True,
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "max_position_embeddings": 262144,
        "rope_parameters": QWEN3_5_9B["rope_parameters"]
        | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    }
    tower = {"model_type": wrapper, "out_hidden_size": text["hidden_size"]}
    return multimodal(wrapper, f"{wrapper}_text", published, tower, tie_word_embeddings=False)


def devstral(hidden, width, layers, heads, length, rope):
    rope |= {"rope_type": "yarn", "type": "yarn", "beta_slow": 1.0, "mscale": 1.0}
    return shape(hidden, width, layers, heads, 8, 131072, length, rope_parameters=rope)


QWEN3_5_9B = example("qwen3.5-9b")
FP8_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
FP8_MATRICES = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
GPT_OSS_20B = example("gpt-oss-20b") | {
    "quantization_config": {"quant_method": "mxfp4"},
    "hidden_act": "silu",
    "experts_per_token": 4,
    "swiglu_limit": 7.0,
    "router_aux_loss_coef": 0.9,
}

# Each has the size that its publisher gives, in billions, and the settings of its config.json
# that shape the model and are not transformers' defaults. They are spelt as they are published,
# which includes some that transformers ignores. OLMo 2 32B has only its sizes.
FLAGSHIPS = {
    "gemma-2-27b": (27, {
        "model_type": "gemma2",
        **shape(4608, 36864, 46, 32, 16, 256000, 8192, head_dim=128, query_pre_attn_scalar=144),
        "hidden_act": "gelu_pytorch_tanh",
        "sliding_window_size": 4096,
    }),
    "gemma-3-1b": (1, {
        "model_type": "gemma3_text",
        **shape(1152, 6912, 26, 4, 1, 262144, 32768, sliding_window=512, sliding_window_pattern=6),
        "rope_local_base_freq": 10000,
        "attn_logit_softcapping": None,
    }),
    "gemma-3-27b": (27, multimodal(
        "gemma3",
        "gemma3_text",
        shape(5376, 21504, 62, 32, 16, head_dim=128, query_pre_attn_scalar=168)
        | {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {"hidden_size": 1152, "num_attention_heads": 16, "vision_use_head": False},
        eos_token_id=[1, 106],
    )),
    "olmo-2-7b": (7, {
        "model_type": "olmo2",
        **shape(4096, 11008, 32, 32, 32, 100352, 4096, rope_theta=500000, rms_norm_eps=1e-6),
    }),
    "olmo-2-32b": (32, {"model_type": "olmo2", **shape(5120, 27648, 64, 40, 8, 100352)}),
    "olmo-3.1-32b": (32, {
        "model_type": "olmo3",
        **shape(5120, 27648, 64, 40, 8, 100278, 65536, rope_theta=500000, rms_norm_eps=1e-6),
        "layer_types": every_fourth_full("sliding", 64),
        "rope_scaling": yarn(8.0, 8192, rope_type="yarn", attention_factor=1.2079441541679836),
    }),
    "phi-4": (14, {
        "model_type": "phi3",
        **shape(5120, 17920, 40, 40, 10, 100352, 16384, rope_theta=250000.0, rope_scaling=None),
        "original_max_position_embeddings": 16384,
    }),
    "smollm3-3b": (3, {
        "model_type": "smollm3",
        **shape(2048, 11008, 36, 16, 4, 128256, 65536, rope_theta=5e6, pretraining_tp=2),
        "no_rope_layers": [1, 1, 1, 0] * 9,
    }),
    "granite-3.3-8b": (8, {
        "model_type": "granite",
        **shape(4096, 12800, 40, 32, 8, 49159, 131072, rope_theta=1e7, rms_norm_eps=1e-5),
        "tie_word_embeddings": True,
        "attention_multiplier": 1 / 128,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 16.0,
    }),
    "gpt-neox-20b": (20, {"model_type": "gpt_neox", "hidden_act": "gelu_fast", "rotary_pct": 0.25}),
    "devstral-2-123b": (123, {
        "model_type": "ministral3",
        **devstral(12288, 28672, 88, 96, 262144, yarn(
            64.0, 4096, rope_theta=1e6, beta_fast=4.0, mscale_all_dim=0.0, llama_4_scaling_beta=0.0
        )),
        "quantization_config": FP8_MATRICES,
    }),
    "devstral-small-2-24b": (24, multimodal(
        "mistral3",
        "ministral3",
        devstral(5120, 32768, 40, 32, 393216, yarn(
            48.0, 8192, rope_theta=1e8, beta_fast=32.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1
        )),
        {"model_type": "pixtral"},
        tie_word_embeddings=False,
        quantization_config=FP8_MATRICES,
    )),
    "olmoe-1b-7b": (7, {"model_type": "olmoe", "intermediate_size": 1024, "clip_qkv": None}),
    "qwen1.5-moe-a2.7b": (14.3, {
        "model_type": "qwen2_moe",
        "rope_theta": 1e6,
        "sliding_window": 32768,
        "max_window_layers": 21,
    }),
    "glm-4.5-air": (106, {
        "model_type": "glm4_moe",
        **shape(4096, 10944, 46, 96, 8, 151552, 131072, head_dim=128, attention_bias=True),
        "rope_theta": 1000000,
        "partial_rotary_factor": 0.5,
        "num_nextn_predict_layers": 1,
    }),
    "deepseek-v3": (671, example("deepseek-v3") | {
        "quantization_config": FP8_BLOCKS,
        "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        "num_nextn_predict_layers": 1,
        "moe_layer_freq": 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }),
    "gpt-oss-20b": (21, GPT_OSS_20B),
    "gpt-oss-120b": (117, GPT_OSS_20B | {"num_hidden_layers": 36, "num_local_experts": 128}),
    "qwen3-next-80b": (80, {
        "model_type": "qwen3_next",
        **shape(2048, 5120, 48, 16, 2, 151936, 262144, rope_theta=10000000),
        "full_attention_interval": 4,
        "partial_rotary_factor": 0.25,
    }),
    "qwen3.5-9b-text": (9, QWEN3_5_9B),
    "qwen3.5-27b": (27, qwen3_5(
        "qwen3_5", shape(5120, 17408, 64, 24, 4, linear_num_value_heads=48)
    )),
    "qwen3.5-397b": (397, qwen3_5("qwen3_5_moe", {
        "hidden_size": 4096,
        "num_hidden_layers": 60,
        "num_attention_heads": 32,
        "linear_num_value_heads": 64,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 1024,
        "shared_expert_intermediate_size": 1024,
    })),
}  # fmt: skip


def trained_parameters(folder):
    """transformers' count, which for a multimodal model is that of its text model and head."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        if config.get_text_config() is config:
            return transformers.AutoModelForCausalLM.from_config(config).num_parameters()
        whole = transformers.AutoModelForImageTextToText.from_config(config)
    text = torch.nn.ModuleList([whole.model.language_model, whole.lm_head])
    return sum(parameter.numel() for parameter in text.parameters())


@pytest.mark.parametrize("name", FLAGSHIPS)
def test_the_flagship_plans_with_its_parameter_count(new_run, tmp_path, name):
    billions, fields = FLAGSHIPS[name]
    (tmp_path / "config.json").write_text(json.dumps(fields))
    expected = trained_parameters(tmp_path)
    assert expected == pytest.approx(billions * 1e9, rel=0.05)
    run = new_run(tmp_path / "config.json", {"train.micro-batch": 1, "train.global-batch": 1})
    plan = weft("plan", run.deck, "--ranks=1", "--gpu-memory=100TB", "--json").last_json()
    assert plan["parameters"] == expected


def test_every_recent_family_has_a_flagship():
    texts = [fields.get("text_config", fields) for _, fields in FLAGSHIPS.values()]
    assert {text["model_type"] for text in texts} == set(RECENT)


def test_soft_capped_attention_is_planned_as_slow(new_run, tmp_path):
    def attention_seconds(cap):
        fields = {"model_type": "gemma2", "num_hidden_layers": 2, "attn_logit_softcapping": cap}
        (tmp_path / "config.json").write_text(json.dumps(fields))
        settings = {"train.precision": "bf16", "data.sequence-length": 4096}
        run = new_run(tmp_path / "config.json", settings)
        return weft("plan", run.deck, "--ranks=1", "--json").last_json()["estimated"]["attention_s"]

    assert attention_seconds(50.0) > 8 * attention_seconds(None)
