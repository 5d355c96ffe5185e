#!/usr/bin/env python3
"""Trains a workload's config.json in transformers, with the batch of its deck.

The step is weft's: a bf16 model, fp32 master weights and gradient sums, clipping, and fused AdamW.
Every block is compiled, and so is the head with its loss. The model itself must be bf16, because
under autocast transformers would multiply fp32 experts one at a time.

    transformers_baseline.py gemma3-4b-cut
    throughput.py gemma3-4b-cut --weft-only

Prints one JSON line.
"""

import argparse
import configparser
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from transformers.integrations.flex_attention import flex_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from measure import GIB, WORKLOADS

BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def attend_by_layer(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> Any:
    attend = flex_attention_forward if isinstance(mask, BlockMask) else sdpa_attention_forward
    return attend(module, query, key, value, mask, **options)


def masks_by_layer(config: Any, length: int, device: str) -> dict[str, Any] | None:
    """SDPA is the faster, but it skips nothing outside a window and has no sinks."""
    if "sliding_attention" not in (getattr(config, "layer_types", None) or []):
        return None
    window = config.sliding_window

    def is_causal(_sample: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key <= query

    def is_in_window(_sample: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < window)

    def block_mask(rule: Callable[..., Tensor]) -> BlockMask:
        return create_block_mask(rule, None, None, length, length, device)

    return {
        "full_attention": block_mask(is_causal) if config.model_type == "gpt_oss" else None,
        "sliding_attention": block_mask(is_in_window),
    }


def make_model(arguments: argparse.Namespace) -> Any:
    fields = json.loads((WORKLOADS / arguments.workload / "config.json").read_text())
    transformers.AttentionInterface.register("by_layer", attend_by_layer)
    with torch.device(arguments.device):
        model: Any = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**fields | arguments.config),
            dtype=torch.bfloat16,
            attn_implementation=arguments.attention,
        )
    for block in model.model.layers:
        block.compile(dynamic=False, disable=arguments.eager)
    return model.train()


def choose_delta_rule(model: Any, choice: str) -> None:
    """transformers calls flash-linear-attention if it is there, or else loops over the chunks."""
    module: Any = sys.modules[type(model).__module__]
    if choice == "compiled" or not hasattr(module, "torch_chunk_gated_delta_rule"):
        return

    def skip(_query: Tensor, _key: Tensor, value: Tensor, **_options: Any) -> Any:
        return value.contiguous(), None

    rule = skip if choice == "skipped" else module.torch_chunk_gated_delta_rule
    module.torch_chunk_gated_delta_rule = torch.compiler.disable(rule)


class MasterWeights:
    """AdamW on fp32 copies, which take each gradient as soon as the backward pass has made it."""

    def __init__(self, model: Any) -> None:
        self.weights = list(model.parameters())
        self.masters = [weight.detach().float() for weight in self.weights]
        self.optimizer = torch.optim.AdamW(self.masters, lr=1e-5, fused=True)
        for weight, master in zip(self.weights, self.masters, strict=True):
            weight.register_post_accumulate_grad_hook(functools.partial(self.take_gradient, master))

    @staticmethod
    def take_gradient(master: Tensor, weight: Any) -> None:
        master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
        weight.grad = None

    @torch.no_grad()
    def step(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.masters, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        for weight, master in zip(self.weights, self.masters, strict=True):
            weight.copy_(master)


def measure(arguments: argparse.Namespace) -> dict[str, object]:
    deck = configparser.ConfigParser()
    deck.read(WORKLOADS / arguments.workload / "deck.ini")
    length = arguments.length or deck.getint("data", "sequence-length")
    batch, micro_batch = (deck.getint("train", key) for key in ("global-batch", "micro-batch"))
    torch.manual_seed(0)
    model = make_model(arguments)
    choose_delta_rule(model, arguments.delta_rule)
    is_by_layer = arguments.attention == "by_layer"
    masks = masks_by_layer(model.config, length, arguments.device) if is_by_layer else None

    def loss_of(hidden: Tensor, labels: Tensor) -> Tensor:
        logits = model.lm_head(hidden).flatten(0, 1).float()
        return torch.nn.functional.cross_entropy(logits, labels.flatten())

    score = torch.compile(loss_of, dynamic=False, disable=arguments.eager)

    def run_micro_batch() -> Any:
        shape = micro_batch, length + 1
        tokens = torch.randint(model.config.vocab_size, shape, device=arguments.device)
        with sdpa_kernel(BACKENDS, set_priority=True):
            outputs = model.model(tokens[:, :-1], attention_mask=masks, use_cache=False)
            loss = score(outputs.last_hidden_state, tokens[:, 1:])
            (loss * micro_batch / batch).backward()
        return loss

    if arguments.compile_only:
        return {"workload": arguments.workload, "loss": run_micro_batch().item()}
    optimizer = MasterWeights(model)

    def step() -> float:
        losses = [run_micro_batch() for _ in range(batch // micro_batch)]
        optimizer.step()
        return float(losses[-1].item())  # This waits for the device.

    seconds = []
    for _ in range(arguments.warmup + arguments.steps):
        start = time.perf_counter()
        last_loss = step()
        seconds.append(time.perf_counter() - start)
    if arguments.profile:
        with torch.profiler.profile() as profile:
            step()
        kernels = profile.key_averages().table("self_device_time_total", row_limit=40)
        print(kernels, file=sys.stderr)
    on_gpu = arguments.device == "cuda"
    return {
        "workload": arguments.workload,
        "parameters": model.num_parameters(),
        "tokens_per_s": round(batch * length / statistics.median(seconds[arguments.warmup :])),
        "peak_gib": round(torch.cuda.max_memory_allocated() / GIB, 1) if on_gpu else None,
        "step_s": [round(step_s, 3) for step_s in seconds],
        "loss": round(last_loss, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=sorted(path.name for path in WORKLOADS.iterdir()))
    parser.add_argument(
        "--attention",
        default="by_layer",
        help="an attn_implementation; by default, FlexAttention for windows and sinks, else SDPA",
    )
    parser.add_argument(
        "--delta-rule",
        default="uncompiled",
        choices=["uncompiled", "compiled", "skipped"],
        help="compiling unrolls the loop over chunks; skipping bounds the gain from any kernel",
    )
    parser.add_argument("--eager", action="store_true", help="skip torch.compile")
    parser.add_argument("--compile-only", action="store_true", help="fill the compiler's cache")
    parser.add_argument("--profile", action="store_true", help="list one more step's kernels")
    parser.add_argument("--config", type=json.loads, default={}, help="other fields, as JSON")
    parser.add_argument("--length", type=int, help="another sequence length")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--warmup", type=int, default=3, help="steps that are not timed")
    parser.add_argument("--steps", type=int, default=8, help="steps that are timed")
    print(json.dumps(measure(parser.parse_args())), flush=True)


if __name__ == "__main__":
    main()
