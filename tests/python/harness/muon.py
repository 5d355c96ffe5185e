"""torch.optim.Muon on a named tensor, with any Q, K and V in it apart. This imports torch."""

from collections.abc import Mapping
from typing import Any

import torch


def _matrix_outputs(name: str, outputs: int, config: Mapping[str, Any]) -> list[torch.Tensor]:
    """The outputs of each matrix in the tensor, as the forward pass of transformers splits them."""
    module = name.split(".")[-2]
    index = torch.arange(outputs)
    if module == "c_attn":
        parts = index.chunk(3)
    elif module == "qkv_proj":
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        parts = index.view(heads + 2 * kv_heads, -1).split([heads, kv_heads, kv_heads])
    elif module == "query_key_value":
        parts = index.view(config["num_attention_heads"], -1).chunk(3, 1)
    elif module == "kv_b_proj":
        by_head = index.view(config["num_attention_heads"], -1)
        parts = by_head.tensor_split([config["qk_nope_head_dim"]], 1)
    elif module == "in_proj_qkv":
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        parts = index.tensor_split([keys, 2 * keys])
    elif module == "in_proj_qkvz":
        size = config["linear_key_head_dim"]
        by_head = index.view(config["linear_num_key_heads"], -1)
        query, key, rest = by_head.tensor_split([size, 2 * size], 1)
        parts = (query, key, *rest.chunk(2, 1))
    else:
        parts = (index,)
    return [part.flatten() for part in parts]


@torch.no_grad()
def muon_step(
    name: str,
    config: Mapping[str, Any],
    weight: torch.Tensor,
    gradient: torch.Tensor,
    buffer: torch.Tensor,
    **options: float,
) -> None:
    """Changes `weight` and its momentum `buffer` in place. `options` are torch.optim.Muon's."""
    axis = 1 if name.endswith("c_attn.weight") else 0
    for outputs in _matrix_outputs(name, weight.shape[axis], config):
        index = outputs.to(weight.device)
        matrix = torch.nn.Parameter(weight.index_select(axis, index))
        matrix.grad = gradient.index_select(axis, index)
        optimizer = torch.optim.Muon([matrix], adjust_lr_fn="match_rms_adamw", **options)
        optimizer.state[matrix]["momentum_buffer"] = buffer.index_select(axis, index)
        optimizer.step()
        weight.index_copy_(axis, index, matrix)
        buffer.index_copy_(axis, index, optimizer.state[matrix]["momentum_buffer"])
