#!/usr/bin/env python3
"""Trains a workload's config.json in transformers, with the batch of its deck.

The step is that of torch_baseline.py: bf16 compute over fp32 master weights, clipping, fused AdamW,
and torch.compile on every block and on the head with its loss. The workloads that torch_baseline.py
has no model for are compared with this.

    transformers_baseline.py gemma3-4b-cut [--attention flex_attention] [--eager]

Prints one JSON line. Try each --attention that runs on the machine, and compare with the fastest.
"""

import argparse
import configparser
import json
import statistics
import time
from typing import Any

import torch
import transformers

from measure import GIB, WORKLOADS


def make_model(arguments: argparse.Namespace) -> Any:
    config = transformers.AutoConfig.from_pretrained(WORKLOADS / arguments.workload)
    # PyTorch's fused attention has no sinks.
    usual = "flex_attention" if config.model_type == "gpt_oss" else "sdpa"
    with torch.device(arguments.device):
        model: Any = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation=arguments.attention or usual
        )
    return model.train()


def measure(arguments: argparse.Namespace) -> dict[str, object]:
    deck = configparser.ConfigParser()
    deck.read(WORKLOADS / arguments.workload / "deck.ini")
    length = deck.getint("data", "sequence-length")
    batch, micro_batch = (deck.getint("train", key) for key in ("global-batch", "micro-batch"))
    model = make_model(arguments)

    def loss_of(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = model.lm_head(hidden).flatten(0, 1).float()
        return torch.nn.functional.cross_entropy(logits, labels.flatten())

    score = torch.compile(loss_of, dynamic=False, disable=arguments.eager)
    for block in model.model.layers:
        block.compile(dynamic=False, disable=arguments.eager)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    shape = micro_batch, length + 1
    seconds = []
    for _ in range(arguments.warmup + arguments.steps):
        start = time.perf_counter()
        for _ in range(batch // micro_batch):
            tokens = torch.randint(model.config.vocab_size, shape, device=arguments.device)
            with torch.autocast(arguments.device, torch.bfloat16, arguments.precision == "bf16"):
                hidden = model.model(tokens[:, :-1], use_cache=False).last_hidden_state
                loss = score(hidden, tokens[:, 1:])
            (loss * micro_batch / batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Waits for the device.
        seconds.append(time.perf_counter() - start)
    return {
        "workload": arguments.workload,
        "tokens_per_s": batch * length / statistics.median(seconds[arguments.warmup :]),
        "peak_gib": torch.cuda.max_memory_allocated() / GIB if arguments.device == "cuda" else 0,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=sorted(path.name for path in WORKLOADS.iterdir()))
    parser.add_argument("--attention", help="an attn_implementation of transformers")
    parser.add_argument("--eager", action="store_true", help="skip torch.compile")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--precision", default="bf16", choices=["bf16", "fp32"])
    parser.add_argument("--warmup", type=int, default=3, help="steps that are not timed")
    parser.add_argument("--steps", type=int, default=8, help="steps that are timed")
    print(json.dumps(measure(parser.parse_args())), flush=True)


if __name__ == "__main__":
    main()
