"""The reference for mixtures of experts. Importing this imports torch."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from harness import deepseek, reference
from harness.models import config_in
from harness.runs import Tensors


@dataclass
class Expected:
    loss: float
    balance_loss: float
    gradients: Tensors


def load(folder: Path) -> Any:
    family = config_in(folder)["model_type"]
    return deepseek.load(folder) if family == "deepseek" else reference.load(folder)


def as_on_disk(model: Any, tensors: dict[str, torch.Tensor]) -> Tensors:
    """transformers keeps experts fused, under other names than it saves."""
    mixtral = model.config.model_type == "mixtral"
    gate, up, down = ("w1", "w3", "w2") if mixtral else ("gate_proj", "up_proj", "down_proj")
    result = {}
    for name, tensor in tensors.items():
        name = name.replace(".mlp.", ".block_sparse_moe.") if mixtral else name
        if model.config.model_type == "gpt_neox":
            name = name.replace("lm_head.", "embed_out.")
        fused = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?", name)
        if not fused:
            result[name] = tensor
            continue
        modules = [gate, up] if fused[2] == "gate_up" else [down]
        for index, expert in enumerate(tensor):
            parts = expert.chunk(len(modules))
            if model.config.model_type == "gpt_oss":
                parts = [expert.t()[first :: len(modules)] for first in range(len(modules))]
            for module, part in zip(modules, parts, strict=True):
                result[f"{fused[1]}.{index}.{module}.{'bias' if fused[3] else 'weight'}"] = part
    return {name: tensor.detach().numpy() for name, tensor in result.items()}


def imbalance(logits: torch.Tensor, top_k: int) -> torch.Tensor:
    """Of one layer's router logits, [sample, position, expert]."""
    _, length, experts = logits.shape
    counts = torch.nn.functional.one_hot(logits.topk(top_k).indices, experts).sum((1, 2))
    loads = counts * experts / (top_k * length)
    return (loads * logits.softmax(-1).mean(1)).sum(-1).mean()


def _sigmoid_imbalance(logits: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
    """The sequence-wise balance loss of DeepSeek-V3's report."""
    samples, length, experts = logits.shape
    counts = torch.nn.functional.one_hot(choices.view(samples, -1), experts).sum(1)
    shares = logits.sigmoid() / logits.sigmoid().sum(-1, keepdim=True)
    return (counts * experts / (choices.shape[-1] * length) * shares.mean(1)).sum(-1).mean()


def first_step(folder: Path, batch: reference.Batch, balance: float, z: float) -> Expected:
    """The gradients are those of the task loss plus both of the routers' losses."""
    model = load(folder)
    layers: list[torch.Tensor] = []
    imbalances: list[torch.Tensor] = []

    def record(router: Any, inputs: tuple[torch.Tensor], outputs: Any) -> None:
        logits = torch.nn.functional.linear(inputs[0], router.weight, getattr(router, "bias", None))
        layers.append(logits.view(*batch[0].shape, -1))
        if hasattr(router, "e_score_correction_bias"):
            imbalances.append(_sigmoid_imbalance(layers[-1], outputs[2]))
        else:
            imbalances.append(imbalance(layers[-1], model.config.num_experts_per_tok))

    for name, module in model.named_modules():
        if name.endswith((".mlp.gate", ".mlp.router")):
            module.register_forward_hook(record)
    loss = reference.loss_of(model, batch)
    balance_loss = balance * torch.stack(imbalances).sum()
    z_loss = z * sum(logits.logsumexp(-1).square().mean() for logits in layers)
    (loss + balance_loss + z_loss).backward()
    gradients = as_on_disk(model, {name: p.grad for name, p in model.named_parameters()})
    return Expected(loss.item(), balance_loss.item(), gradients)
