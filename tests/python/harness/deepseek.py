"""DeepSeek-MoE in PyTorch, which transformers lacks: its LLaMA, with most MLPs replaced.

After Dai et al., "DeepSeekMoE" (2024), equations 9 to 11: a layer adds the output of the shared
experts to that of the K routed experts with the highest softmax score, each times its score.
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn


class Expert(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden, width, bias=False)
        self.up_proj = nn.Linear(hidden, width, bias=False)
        self.down_proj = nn.Linear(width, hidden, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Mixture(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden, width = config["hidden_size"], config["moe_intermediate_size"]
        count, shared = config["n_routed_experts"], config.get("n_shared_experts")
        self.top_k = config["num_experts_per_tok"]
        self.renormalizes = config.get("norm_topk_prob", False) and self.top_k > 1
        self.gate = nn.Linear(hidden, count, bias=False)
        self.experts = nn.ModuleList(Expert(hidden, width) for _ in range(count))
        self.shared_experts = Expert(hidden, shared * width) if shared else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores = self.gate(x).softmax(-1)
        chosen = scores.argsort(dim=-1, descending=True, stable=True)[..., : self.top_k]
        gates = scores * torch.zeros_like(scores).scatter(-1, chosen, 1)
        if self.renormalizes:
            gates = gates / gates.sum(-1, keepdim=True)
        # Every expert sees every token, so nothing here sorts or dispatches.
        routed = sum(gates[..., [index]] * expert(x) for index, expert in enumerate(self.experts))
        return routed + self.shared_experts(x) if self.shared_experts else routed


def build(folder: Path) -> Any:
    """The class that the folder's config.json names, without its weights."""
    config = json.loads((folder / "config.json").read_text())
    llama = transformers.LlamaConfig.from_dict({**config, "model_type": "llama"})
    headless = config["architectures"] == ["DeepseekModel"]
    model = (transformers.LlamaModel if headless else transformers.LlamaForCausalLM)(llama)
    first, step = config.get("first_k_dense_replace", 0), config.get("moe_layer_freq", 1)
    for index, layer in enumerate(model.base_model.layers):
        if index >= first and index % step == 0:
            layer.mlp = Mixture(config)
    return model.eval()


def load(folder: Path) -> Any:
    """Strictly: a missing or unexpected tensor is an error."""
    model = build(folder)
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model


def write_random_weights(folder: Path) -> Path:
    weights = {
        name: 0.1 * torch.randn_like(tensor) + (tensor.dim() == 1)
        for name, tensor in build(folder).state_dict().items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
