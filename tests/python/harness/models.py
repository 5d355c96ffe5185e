"""Tiny models of each family."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.recent_models import RECENT

VOCABULARY = 259  # Holds the `bytes` tokenizer's ids, and divides by no small number.
DROPOUT = {"embd_pdrop": 0.1, "attn_pdrop": 0.1, "resid_pdrop": 0.1}  # Changes for GPT-2.

# A wide start, so that attention is far from uniform and a wrong mask or angle shows.
_COMMON = {"vocab_size": VOCABULARY, "initializer_range": 0.1, "dtype": "float32"}
_TOKENS = {"bos_token_id": 257, "eos_token_id": 256}
_GPT2 = {
    "n_embd": 32,
    "n_head": 4,
    "n_layer": 2,
    "n_positions": 128,
    "embd_pdrop": 0.0,
    "attn_pdrop": 0.0,
    "resid_pdrop": 0.0,
}
_LLAMA = {
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 56,
    "max_position_embeddings": 128,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "gpt2": {"architectures": ["GPT2LMHeadModel"], **_GPT2},
    "llama": {"architectures": ["LlamaForCausalLM"], **_LLAMA},
    "mistral": {"architectures": ["MistralForCausalLM"], **_LLAMA},
    "qwen2": {"architectures": ["Qwen2ForCausalLM"], **_LLAMA},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], **_LLAMA, "head_dim": 16},
}
_EXPERTS = {**_LLAMA, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
MOE_FAMILIES: dict[str, dict[str, Any]] = {
    "mixtral": {"architectures": ["MixtralForCausalLM"], **_LLAMA, "num_local_experts": 4},
    "qwen3_moe": {"architectures": ["Qwen3MoeForCausalLM"], **_EXPERTS, "num_experts": 4},
    "deepseek": {
        "architectures": ["DeepseekForCausalLM"],
        **_EXPERTS,
        "n_routed_experts": 4,
        "n_shared_experts": 2,
    },
}
ENCODERS: dict[str, dict[str, Any]] = {
    "bert": {
        "architectures": ["BertForMaskedLM"],
        "hidden_size": 32,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
        "intermediate_size": 37,
        "max_position_embeddings": 128,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "bos_token_id": None,
        "eos_token_id": None,
    },
}


def write_config(folder: Path, family: str, **changes: Any) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    shape = (FAMILIES | MOE_FAMILIES | ENCODERS | RECENT)[family]
    config = {"model_type": family, **_COMMON, **_TOKENS, **shape, **changes}
    path = folder / "config.json"
    path.write_text(json.dumps(config, indent=2))
    return path


def config_in(folder: Path) -> Any:
    return json.loads((folder / "config.json").read_text())


def edit_config(folder: Path, **changes: Any) -> None:
    (folder / "config.json").write_text(json.dumps(config_in(folder) | changes))


def write_model(folder: Path, family: str, max_shard_size: str = "5GB", **changes: Any) -> Path:
    """Has transformers save a seeded model. Its biases are not 0, nor its norm weights 1."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    write_config(folder, family, **changes)
    torch.manual_seed(0)
    if family == "deepseek":
        from harness import deepseek

        return deepseek.write_random_weights(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0])(config)
    with torch.no_grad():
        for name, parameter in [*model.named_parameters(), *model.named_buffers()]:
            if name.endswith("_bias") or (parameter.dim() == 1 and parameter.requires_grad):
                parameter += 0.1 * torch.randn_like(parameter)
            if name.endswith("gate_up_proj_bias"):
                parameter *= 40  # Some of gpt-oss's gates then reach their clamps.
            if name.endswith("A_log"):
                parameter -= 6  # Slow decay, so that the state lasts beyond a chunk.
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def load_strictly(folder: Path, **options: Any) -> Any:
    """The class that the config names, with no tensor missing, unexpected or misshapen."""
    import transformers

    model_class = getattr(transformers, config_in(folder)["architectures"][0])
    model, report = model_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    model.set_experts_implementation("eager")  # The default one needs aligned widths.
    return model.eval()


@contextmanager
def edited_weights(folder: Path) -> Iterator[dict[str, Any]]:
    """The folder's tensors as numpy arrays, saved again at the end of the block."""
    from safetensors.numpy import load_file, save_file

    weights = load_file(folder / "model.safetensors")
    yield weights
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
