"""Tiny configs of awkward sizes, with every option on that changes a family's arithmetic."""

from typing import Any

# Twelve heads leave each of four ranks an odd number.
_SHAPE = {
    "hidden_size": 72,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "num_hidden_layers": 3,
    "intermediate_size": 45,
    "max_position_embeddings": 128,
    "pad_token_id": 3,
    "initializer_range": 0.15,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 6}
_MSCALE = {"mscale": 0.8, "mscale_all_dim": 1.3}
_WINDOW = {"sliding_window": 5}
_GEMMA = {
    **_SHAPE,
    **_WINDOW,
    "head_dim": 10,
    "attention_bias": True,
    "query_pre_attn_scalar": 7,
    "final_logit_softcapping": 2.0,
    "attn_logit_softcapping": 1.5,
}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.3, 1.7], "long_factor": [1.1, 3.0, 9.0]}
_EXPERTS = {**_SHAPE, "num_experts_per_tok": 3, "moe_intermediate_size": 13}
_SIGMOID = {
    **_EXPERTS,
    "attention_bias": True,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
}
_HYBRID = {
    **_SHAPE,
    # The padding token's zeros would pass a DeltaNet, and tie all of a router's logits.
    "pad_token_id": None,
    "rms_norm_eps": 1e-4,  # A head whose output nearly cancels would otherwise amplify rounding.
    "head_dim": 16,
    "attention_bias": True,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
    "linear_conv_kernel_dim": 3,
}
_SPARSE_HYBRID = {**_EXPERTS, **_HYBRID, "num_experts": 6, "shared_expert_intermediate_size": 19}


def _causal(prefix: str, **fields: Any) -> dict[str, Any]:
    return {"architectures": [f"{prefix}ForCausalLM"], **fields}


RECENT_DENSE = {
    "gemma2": _causal("Gemma2", **_GEMMA),
    "gemma3_text": _causal(
        "Gemma3",
        **_GEMMA,
        sliding_window_pattern=3,
        rope_theta=300.0,
        rope_local_base_freq=20.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "olmo2": _causal("Olmo2", **_SHAPE | {"num_key_value_heads": 1}, attention_bias=True),
    "olmo3": _causal(
        "Olmo3",
        **_SHAPE,
        **_WINDOW,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        rope_parameters={
            "full_attention": {**_YARN, "rope_theta": 300.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
        },
    ),
    "phi3": _causal(
        "Phi3",
        **_SHAPE | {"hidden_size": 96},
        **_WINDOW,
        partial_rotary_factor=0.75,
        original_max_position_embeddings=6,
        rope_scaling=_LONGROPE,
    ),
    "smollm3": _causal(
        "SmolLM3",
        **_SHAPE,
        **_WINDOW,
        use_sliding_window=True,
        no_rope_layer_interval=2,
        attention_bias=True,
        mlp_bias=True,
    ),
    "granite": _causal(
        "Granite",
        **_SHAPE,
        attention_bias=True,
        mlp_bias=True,
        embedding_multiplier=3.0,
        residual_multiplier=0.4,
        attention_multiplier=0.3,
        logits_scaling=1.7,
    ),
    "gpt_neox": _causal(
        "GPTNeoX", **_SHAPE | {"hidden_size": 120}, rotary_pct=0.4, rotary_emb_base=30
    ),
    "ministral3": _causal(
        "Ministral3",
        **_SHAPE,
        sliding_window=11,
        head_dim=10,
        rope_parameters={**_YARN, **_MSCALE, "rope_theta": 300.0, "llama_4_scaling_beta": 0.5},
    ),
    "qwen3_5_text": _causal(
        "Qwen3_5",
        **_HYBRID,
        rope_parameters={
            "rope_theta": 30.0,
            "mrope_section": [1, 1, 0],
            "partial_rotary_factor": 0.5,
        },
    ),
}
RECENT_EXPERTS = {
    "qwen3_next": _causal("Qwen3Next", **_SPARSE_HYBRID, norm_topk_prob=False, mlp_only_layers=[1]),
    "qwen3_5_moe_text": _causal("Qwen3_5Moe", **_SPARSE_HYBRID),
    "olmoe": _causal("Olmoe", **_EXPERTS, num_experts=6, attention_bias=True, clip_qkv=1.2),
    "qwen2_moe": _causal(
        "Qwen2Moe",
        **_EXPERTS,
        **_WINDOW,
        use_sliding_window=True,
        num_experts=6,
        norm_topk_prob=True,
        shared_expert_intermediate_size=19,
        mlp_only_layers=[1],
    ),
    "glm4_moe": _causal("Glm4Moe", **_SIGMOID, head_dim=12, use_qk_norm=True, norm_topk_prob=False),
    "deepseek_v3": _causal(
        "DeepseekV3",
        **_SIGMOID | {"num_key_value_heads": 12},
        q_lora_rank=21,
        kv_lora_rank=11,
        qk_nope_head_dim=7,
        qk_rope_head_dim=6,
        v_head_dim=5,
        rms_norm_eps=1e-2,
        rope_scaling=_YARN | _MSCALE,
    ),
    "gpt_oss": _causal(
        "GptOss",
        **_EXPERTS,
        **_WINDOW,
        head_dim=4,
        num_local_experts=6,
    ),
}
RECENT = RECENT_DENSE | RECENT_EXPERTS
