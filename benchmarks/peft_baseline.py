#!/usr/bin/env python3
"""Trains a workload's LoRA deck with transformers, PEFT and torch.compile, and prints a JSON line.

    peft_baseline.py llama-8b-lora
    peft_baseline.py llama-8b-lora --device=cpu --eager --set num_hidden_layers=1

The frozen weights are bf16 and random, and the adapters fp32 under autocast, as PEFT makes them.
Each block and the loss are compiled on their own, so the compiler sees a block only once.
Attention is cuDNN's, as in torch_baseline.py, and nothing is recomputed.
"""

import argparse
import json
import statistics
import time
from typing import Any

import peft
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from measure import GIB, WORKLOADS, add_step_counts, read_deck


def build(arguments: argparse.Namespace, rank: int) -> Any:
    changes = {key: json.loads(value) for key, value in (s.split("=", 1) for s in arguments.set)}
    config = transformers.AutoConfig.from_pretrained(WORKLOADS / arguments.workload, **changes)
    with torch.device(arguments.device):
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model: Any = peft.get_peft_model(base, lora).get_base_model()
    # Otherwise the first block's input needs no gradient, and that block is compiled separately.
    model.enable_input_require_grads()
    return model.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload")
    add_step_counts(parser, warmup=2, steps=4)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    parser.add_argument("--set", action="append", default=[], help="KEY=VALUE of config.json")
    parser.add_argument("--length", type=int, help="in place of the deck's sequence length")
    arguments = parser.parse_args()
    deck = read_deck(arguments.workload)
    length = arguments.length or deck.getint("data", "sequence-length")
    samples, micro = deck.getint("train", "global-batch"), deck.getint("train", "micro-batch")

    model = build(arguments, deck.getint("lora", "rank"))
    on_gpu = arguments.device == "cuda"
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, deck.getfloat("optimizer", "lr"), fused=on_gpu)

    def loss_of(hidden: Any, labels: Any) -> Any:
        logits = model.lm_head(hidden).flatten(0, 1).float()
        return torch.nn.functional.cross_entropy(logits, labels.flatten())

    head = loss_of if arguments.eager else torch.compile(loss_of, dynamic=False)
    for block in [] if arguments.eager else model.model.layers:
        block.compile(dynamic=False)

    shape = samples // micro, micro, length + 1
    batches = torch.randint(model.config.vocab_size, shape, device=arguments.device)
    backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
    seconds = []
    for _ in range(arguments.warmup + arguments.steps):
        started = time.perf_counter()
        for ids in batches:
            with (
                sdpa_kernel(backends, set_priority=True),
                torch.autocast(arguments.device, torch.bfloat16),
            ):
                hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state
                loss = head(hidden, ids[:, 1:])
            (loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(trained, deck.getfloat("optimizer", "clip-norm"))
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # This waits for the device.
        seconds.append(time.perf_counter() - started)
    report = {
        "workload": arguments.workload,
        "tokens_per_s": samples * length / statistics.median(seconds[arguments.warmup :]),
        "peak_gib": torch.cuda.max_memory_allocated() / GIB if on_gpu else 0,
        "first_step_s": seconds[0],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
