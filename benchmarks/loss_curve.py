#!/usr/bin/env python3
"""Trains GPT-2 124M from one random start in weft and in PyTorch, and compares the loss curves.

Both take the same samples and recipe, in bf16. weft is stopped midway and resumed.
Exits 1 if the smoothed losses are ever more than 2% apart.

    loss_curve.py book.txt --tokenizer gpt2/tokenizer.json --weft build/cuda/bin/weft
    loss_curve.py corpus --weft build/cuda/bin/weft     # corpus.bin, from `weft tokenize`
    loss_curve.py book.txt --tiny                       # a small model of bytes, on the CPU
"""

import argparse
import json
import math
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from numpy.typing import NDArray

from measure import WORKLOADS, parse_arguments, read_corpus, train, write_tokens

WORKLOAD = "gpt2-124m"
TINY = {"n_layer": 2, "n_embd": 64, "n_head": 2, "n_inner": 256, "n_positions": 64}
WINDOW = 20  # Steps in the moving average.
LARGEST_GAP = 0.02


@dataclass(frozen=True)
class Recipe:
    steps: int
    sequence: int
    batch: int = 8
    lr: float = 3e-4
    min_lr: float = 3e-5
    warmup_steps: int = 50
    beta2: float = 0.95
    weight_decay: float = 0.1

    def rate(self, step: int) -> float:
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        progress = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
        return self.min_lr + (self.lr - self.min_lr) * (1 + math.cos(math.pi * progress)) / 2


def read_tokens(path: Path, tokenizer: Path | None) -> NDArray[Any]:
    if Path(f"{path}.idx").exists():
        return read_corpus(path)
    if tokenizer is None:
        return np.fromfile(path, np.uint8)
    return np.array(tokenizers.Tokenizer.from_file(str(tokenizer)).encode(path.read_text()).ids)


def shuffled_stream(corpus: NDArray[Any], recipe: Recipe) -> NDArray[np.int64]:
    """Random samples of the corpus, concatenated so that both programs can read in order."""
    if corpus.size <= recipe.sequence:
        sys.exit(f"the corpus has only {corpus.size} tokens")
    samples = recipe.steps * recipe.batch + 1
    starts = np.random.default_rng(0).integers(corpus.size - recipe.sequence, size=(samples, 1))
    return np.asarray(corpus[starts + np.arange(recipe.sequence)], np.int64).ravel()


def weft_losses(
    arguments: argparse.Namespace, model: Any, stream: NDArray[np.int64], recipe: Recipe
) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(Path(folder, "start"))
        settings = {
            "model.path": Path(folder, "start"),
            "data.train": write_tokens(Path(folder, "tokens.bin"), stream),
            "data.sequence-length": recipe.sequence,
            "data.shuffle": "false",
            "train.steps": recipe.steps,
            "train.global-batch": recipe.batch,
            "train.micro-batch": recipe.batch,
            "optimizer.schedule": "cosine",
            "optimizer.lr": recipe.lr,
            "optimizer.min-lr": recipe.min_lr,
            "optimizer.warmup-steps": recipe.warmup_steps,
            "optimizer.beta2": recipe.beta2,
            "optimizer.weight-decay": recipe.weight_decay,
            "checkpoint.every": recipe.steps,
        }
        run_dir, midway = Path(folder, "run"), recipe.steps // 2
        first = train(arguments, WORKLOAD, run_dir, {**settings, "run.stop-at": midway})
        whole = train(arguments, WORKLOAD, run_dir, settings)
    # The lines hold timings, so they survive only if the second launch did not repeat the steps.
    if len(first.metrics) != midway or whole.metrics[:midway] != first.metrics:
        sys.exit(f"weft did not stop after step {midway} and resume from there")
    return [line["loss"] for line in whole.metrics]


def torch_losses(model: Any, stream: NDArray[np.int64], recipe: Recipe, device: str) -> list[float]:
    model.to(device).train()
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1]},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(
        groups, betas=(0.9, recipe.beta2), weight_decay=recipe.weight_decay, fused=True
    )
    tokens, per_step = torch.from_numpy(stream).to(device), recipe.batch * recipe.sequence
    losses = []
    for step in range(1, recipe.steps + 1):
        span = tokens[(step - 1) * per_step : step * per_step + 1]
        with torch.autocast(device, torch.bfloat16):
            logits = model(span[:-1].view(recipe.batch, -1), use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), span[1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = recipe.rate(step)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def report(ours: list[float], theirs: list[float]) -> float:
    """Prints both smoothed curves, and returns their largest relative gap."""
    weft, pytorch = (np.convolve(run, np.ones(WINDOW) / WINDOW, "valid") for run in (ours, theirs))
    gaps = np.abs(weft - pytorch) / pytorch
    print(f"first loss: weft {ours[0]:.4f}, pytorch {theirs[0]:.4f}")
    print(f"{'step':>6}{'weft':>9}{'pytorch':>9}{'gap':>8}   (means of {WINDOW} steps)")
    for row in range(0, len(gaps), WINDOW):
        print(f"{row + WINDOW:>6}{weft[row]:>9.4f}{pytorch[row]:>9.4f}{gaps[row]:>8.2%}")
    print(f"largest gap: {gaps.max():.2%}, at step {gaps.argmax() + WINDOW}")
    return float(gaps.max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a text file or a Megatron prefix")
    parser.add_argument("--tokenizer", type=Path, help="tokenizer.json for text (default: bytes)")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--tiny", action="store_true", help="a small model, on the CPU")
    arguments = parse_arguments(parser)
    if arguments.steps < 2 * Recipe.warmup_steps:
        parser.error(f"--steps must be at least {2 * Recipe.warmup_steps}")

    corpus = read_tokens(arguments.corpus, arguments.tokenizer)
    config = json.loads((WORKLOADS / WORKLOAD / "config.json").read_text())
    if arguments.tiny:
        config |= TINY | {"vocab_size": int(corpus.max()) + 1}
        config |= {"bos_token_id": None, "eos_token_id": None}
    recipe = Recipe(arguments.steps, config["n_positions"])
    stream = shuffled_stream(corpus, recipe)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**config))

    ours = weft_losses(arguments, model, stream, recipe)
    theirs = torch_losses(model, stream, recipe, "cpu" if arguments.tiny else "cuda")
    if not report(ours, theirs) <= LARGEST_GAP:
        sys.exit(f"the curves are more than {LARGEST_GAP:.0%} apart")


if __name__ == "__main__":
    main()
