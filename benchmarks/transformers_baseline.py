#!/usr/bin/env python3
"""Trains a workload's config.json in transformers, with the batch of its deck.

The step is weft's: a bf16 model, fp32 master weights and gradient sums, clipping, and fused AdamW.
Every block is compiled, and so is the head with its loss. The model itself must be bf16, because
under autocast transformers would multiply fp32 experts one at a time.

    transformers_baseline.py gemma3-4b-cut

Prints one JSON line. family_speed.py compares it with weft.
"""

import argparse
import contextlib
import functools
import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from transformers.integrations.flex_attention import flex_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from measure import GIB, WORKLOADS, add_step_counts, read_deck


def choose_sdpa(config: Any, length: int, arguments: argparse.Namespace) -> SDPBackend:
    if arguments.no_cudnn or arguments.device != "cuda":
        return SDPBackend.FLASH_ATTENTION

    def operand(heads: int, size_field: str) -> Tensor:
        shape = 1, heads, length, getattr(config, size_field, config.head_dim)
        return torch.empty(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)

    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    query, key = operand(heads, "qk_head_dim"), operand(kv_heads, "qk_head_dim")
    value = operand(kv_heads, "v_head_dim")
    cuda: Any = torch.backends.cuda
    call = cuda.SDPAParams(query, key, value, None, 0.0, True, heads != kv_heads)
    fits = cuda.can_use_cudnn_attention(call)
    return SDPBackend.CUDNN_ATTENTION if fits else SDPBackend.FLASH_ATTENTION


def register_attention(sdpa: SDPBackend) -> None:
    """SDPA is faster than FlexAttention, but it skips nothing outside a window and has no sinks."""
    pads_values = sdpa == SDPBackend.FLASH_ATTENTION  # It takes only one head size.

    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
    ) -> Any:
        if isinstance(mask, BlockMask):
            return flex_attention_forward(module, query, key, value, mask, **options)
        size = value.shape[-1]
        if pads_values and size < key.shape[-1]:
            value = functional.pad(value, (0, key.shape[-1] - size))
        output, _ = sdpa_attention_forward(module, query, key, value, mask, **options)
        return output[..., :size], None

    transformers.AttentionInterface.register("by_layer", attend)


def masks_by_layer(config: Any, length: int, device: str) -> dict[str, Any] | None:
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


class DeltaRule:
    """Keeps transformers' delta rule from the compiler, which would unroll its loop over chunks.

    The rule is that of flash-linear-attention, if it is installed. Skipping the rule gives a speed
    that no kernel could exceed.
    """

    def __init__(self, config: Any) -> None:
        model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        module: Any = sys.modules[model_class.__module__]
        self.rule: Any = getattr(module, "torch_chunk_gated_delta_rule", None)
        self.is_skipped = False

        def apply(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
            if self.is_skipped:
                return value.contiguous(), None
            return self.rule(query, key, value, **options)

        if self.rule:
            module.torch_chunk_gated_delta_rule = torch.compiler.disable(apply)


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


def head_loss(hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    logits = functional.linear(hidden, head).flatten(0, 1).float()
    return functional.cross_entropy(logits, labels.flatten())


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class Baseline:
    def __init__(self, config: Any, delta_rule: DeltaRule, arguments: argparse.Namespace) -> None:
        self.config, self.delta_rule, self.arguments = config, delta_rule, arguments
        deck = read_deck(arguments.workload)
        self.length = deck.getint("data", "sequence-length")
        self.batch = deck.getint("train", "global-batch")
        self.micro_batch = deck.getint("train", "micro-batch")
        self.sdpa = choose_sdpa(config, self.length, arguments)
        register_attention(self.sdpa)
        self.masks = masks_by_layer(config, self.length, arguments.device)
        self.score = torch.compile(head_loss, dynamic=False)

    def make_model(self) -> Any:
        """Blocks of one kind share their compiled code, even with those of an earlier model."""
        with torch.device(self.arguments.device):
            model: Any = transformers.AutoModelForCausalLM.from_config(
                self.config, dtype=torch.bfloat16, attn_implementation="by_layer"
            )
        for name, module in model.named_modules():
            if self.arguments.eager_experts and name.endswith(".experts"):
                module.forward = torch.compiler.disable(module.forward)
        if not self.arguments.eager:
            for module in (*model.model.layers, model.model.norm):
                module.compile(dynamic=False)
        return model.train()

    def run_trunk(self, model: Any) -> tuple[Any, Tensor]:
        """Returns the hidden states of a random micro-batch, and its labels."""
        shape = self.micro_batch, self.length + 1
        tokens = torch.randint(self.config.vocab_size, shape, device=self.arguments.device)
        with sdpa_kernel(self.sdpa):
            outputs = model.model(tokens[:, :-1], attention_mask=self.masks, use_cache=False)
        return outputs.last_hidden_state, tokens[:, 1:]

    def compile(self) -> None:
        """Takes little memory, so that several baselines can do this on one GPU at once."""
        model = self.make_model()
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
        self.delta_rule.is_skipped = True
        hidden, labels = self.run_trunk(model)
        hidden.backward(torch.randn_like(hidden))
        release_memory()
        loss: Any = self.score(hidden.detach().requires_grad_(), model.lm_head.weight, labels)
        loss.backward()

    def step(self, model: Any, optimizer: MasterWeights) -> float:
        for _ in range(self.batch // self.micro_batch):
            hidden, labels = self.run_trunk(model)
            loss: Any = self.score(hidden, model.lm_head.weight, labels)
            (loss * self.micro_batch / self.batch).backward()
        optimizer.step()
        return float(loss.item())  # This waits for the device.

    def time_steps(self, model: Any, optimizer: MasterWeights, warmup: int) -> dict[str, object]:
        seconds, losses = [], []
        for _ in range(warmup + self.arguments.steps):
            start = time.perf_counter()
            losses.append(round(self.step(model, optimizer), 3))
            seconds.append(round(time.perf_counter() - start, 4))
        speed = self.batch * self.length / statistics.median(seconds[warmup:])
        return {"tokens_per_s": round(speed), "step_s": seconds, "loss": losses}

    def measure(self) -> None:
        model = self.make_model()
        optimizer = MasterWeights(model)
        self.delta_rule.is_skipped = False
        kernels = ["flex"] if self.masks else []
        if not self.masks or self.masks["full_attention"] is None:
            kernels.append(self.sdpa.name.split("_")[0].lower())
        if any(name.endswith(".experts") for name, _ in model.named_modules()):
            kernels.append(model.config._experts_implementation)
        report = {"workload": self.arguments.workload, "kernels": kernels}
        report |= self.time_steps(model, optimizer, self.arguments.warmup)
        if self.arguments.device == "cuda":
            report["peak_gib"] = round(torch.cuda.max_memory_allocated() / GIB, 1)
        if self.delta_rule.rule:
            self.delta_rule.is_skipped = True
            report["without_delta_rule"] = self.time_steps(model, optimizer, 1)
        print(json.dumps(report), flush=True)


def wait_for_turn(state: str) -> None:
    print(json.dumps({"state": state}), flush=True)
    input()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=sorted(path.name for path in WORKLOADS.iterdir()))
    parser.add_argument("--no-cudnn", action="store_true", help="give SDPA FlashAttention")
    parser.add_argument("--eager-experts", action="store_true", help="do not compile the experts")
    parser.add_argument("--eager", action="store_true", help="do not compile the blocks")
    parser.add_argument(
        "--paced", action="store_true", help="wait for a line before compiling and before timing"
    )
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    add_step_counts(parser, warmup=3, steps=8)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")  # Routers and the delta rule multiply in fp32.
    config = transformers.AutoConfig.from_pretrained(WORKLOADS / arguments.workload)
    delta_rule = DeltaRule(config)
    if arguments.paced:
        wait_for_turn("imported")
    baseline = Baseline(config, delta_rule, arguments)
    if arguments.paced:
        # The other baselines may have filled the GPU. Whatever is left compiles in the warm-up.
        for _ in range(5):
            with contextlib.suppress(torch.OutOfMemoryError):
                baseline.compile()
                break
            release_memory()
            time.sleep(3)
        release_memory()
        wait_for_turn("compiled")
    baseline.measure()


if __name__ == "__main__":
    main()
