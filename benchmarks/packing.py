#!/usr/bin/env python3
"""Measures real tokens/s on rows of log-normal lengths, and the cost of document masks.

    packing.py rows bert documents --weft build/cuda/bin/weft
    packing.py rows bert --program transformers
    packing.py rows documents --decoder cpu-llama

`rows` trains the decoder on full-length text, and on rows of median 250 tokens that are all scored,
with as many tokens in an average step. `bert` trains BERT-base as a classifier, with dropout, on
rows of median 60. `documents` trains the decoder on a stream with data.document-mask: once with
documents of median 1,000 tokens, and once with no end token, so that the masks save no work.

Speed is all tokens after the warm-up, divided by their time. transformers runs uncompiled, with
bf16 autocast, SDPA and fused AdamW. It sorts each step's rows by length, and pads each micro-batch
only to its longest row.
"""

import argparse
import gc
import json
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from measure import WORKLOADS, add_step_counts, parse_arguments, read_deck, train, write_tokens

ROW = "{:<12}{:<26}{:<14}{:>14}{:>14}"
SIGMA = 0.8
END = 0
WORDS = 4000  # Every workload's vocabulary is larger.
PADDED_TOKENS = 8192  # The most in one of transformers' micro-batches.


@dataclass(frozen=True)
class Task:
    """Steps of rows with these lengths. A stream's are all of the full length."""

    workload: str
    lengths: list[list[int]]
    warmup: int
    classifies: bool = False


def batch_shape(workload: str) -> tuple[int, int]:
    deck = read_deck(workload)
    return deck.getint("train", "global-batch"), deck.getint("data", "sequence-length")


def log_normal(median: int, most: int, *shape: int) -> Any:
    draws = np.random.default_rng(0).lognormal(np.log(median), SIGMA, shape)
    return draws.round().clip(2, most).astype(int)


def write_word_tokenizer(folder: Path) -> Path:
    """Each of the words w0, w1 and so on is one token, and nothing is added to a text."""
    model = {
        "type": "WordPiece",
        "unk_token": "w1",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {f"w{number}": number for number in range(WORDS)},
    }
    path = folder / "tokenizer.json"
    path.write_text(json.dumps({"model": model, "pre_tokenizer": {"type": "BertPreTokenizer"}}))
    return path


def write_rows(path: Path, task: Task) -> Path:
    random = np.random.default_rng(1)
    with path.open("w") as file:
        for length in np.ravel(task.lengths):
            first, *rest = (f"w{number}" for number in random.integers(2, WORDS, (length,)))
            labelled = {"text": " ".join([first, *rest]), "label": int(random.integers(2))}
            completion = {"prompt": first, "completion": " ".join(rest)}
            print(json.dumps(labelled if task.classifies else completion), file=file)
    return path


def rate_of_weft(
    arguments: argparse.Namespace, task: Task, folder: Path, data: Mapping[str, object]
) -> float:
    settings = {"train.steps": len(task.lengths), "train.global-batch": len(task.lengths[0])}
    run = train(arguments, task.workload, folder / "run", {**settings, **data})
    if arguments.verbose:
        print(run.process.output)
    tokens = np.diff([0, *(line["tokens"] for line in run.metrics)])[task.warmup :]
    rates = np.array([line["tokens_per_s"] for line in run.metrics[task.warmup :]])
    return float(tokens.sum() / (tokens / rates).sum())


def weft_on_rows(arguments: argparse.Namespace, task: Task) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = {
            "data.train": write_rows(folder / "rows.jsonl", task),
            "data.tokenizer": write_word_tokenizer(folder),
            "data.eos": END,
            "data.shuffle": "false",
        }
        return rate_of_weft(arguments, task, folder, data)


def weft_on_stream(
    arguments: argparse.Namespace, task: Task, masks: bool = False, median: int | None = None
) -> float:
    tokens = np.random.default_rng(1).integers(2, WORDS, int(np.sum(task.lengths)) + 1)
    if median:
        ends = log_normal(median, tokens.size, tokens.size // median + 1).cumsum()
        tokens[ends[ends < tokens.size]] = END
    with tempfile.TemporaryDirectory() as name:
        data = {
            "data.train": write_tokens(Path(name, "tokens.bin"), tokens),
            "data.eos": END,
            "data.document-mask": str(masks).lower(),
        }
        return rate_of_weft(arguments, task, Path(name), data)


def sorted_micro_batches(lengths: list[int]) -> Iterator[list[int]]:
    rest = sorted(lengths, reverse=True)
    while rest:
        count = max(PADDED_TOKENS // rest[0], 1)
        yield rest[:count]
        rest = rest[count:]


def rate_of_transformers(task: Task) -> float:
    import torch
    import transformers

    gc.collect()  # The GPU has no room for an earlier model beside this one.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # cuDNN compiles its attention again for every new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    config = transformers.AutoConfig.from_pretrained(WORKLOADS / task.workload, use_cache=False)
    with torch.device(device):
        model = getattr(transformers, config.architectures[0])(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    ends = [time.perf_counter()]
    for step in task.lengths:
        for lengths in sorted_micro_batches(step):
            ids = torch.randint(2, WORDS, (len(lengths), lengths[0]), device=device)
            real = torch.arange(lengths[0]) < torch.tensor(lengths)[:, None]
            real = real.to(device, non_blocking=True)
            # A causal model needs no mask for padding on the right, and is faster without one.
            inputs = {"labels": ids.masked_fill(~real, -100)}
            if task.classifies:
                inputs = {"labels": ids[:, 0] % 2, "attention_mask": real}
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = model(ids, **inputs).loss
            loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        norm.item()  # This waits for the device.
        ends.append(time.perf_counter())
    return float(np.sum(task.lengths[task.warmup :]) / (ends[-1] - ends[task.warmup]))


def print_row(workload: str, data: str, program: str, rate: float, full: float = 0) -> None:
    share = f"{rate / full:.3f}" if full else ""
    print(ROW.format(workload, data, program, f"{rate:,.0f}", share).rstrip(), flush=True)


def measure(arguments: argparse.Namespace, program: str) -> None:
    def on_rows(task: Task) -> float:
        return weft_on_rows(arguments, task) if program == "weft" else rate_of_transformers(task)

    decoder, warmup, steps = arguments.decoder, arguments.warmup, arguments.warmup + arguments.steps
    samples, length = batch_shape(decoder)
    text = Task(decoder, [[length] * samples] * steps, warmup)
    masks = "documents" in arguments.parts and program == "weft"
    full = 0.0
    if masks or "rows" in arguments.parts:
        full = weft_on_stream(arguments, text) if program == "weft" else rate_of_transformers(text)
        print_row(decoder, "full-length text", program, full)
    if "rows" in arguments.parts:
        rows = round(samples * length / log_normal(250, length, 100_000).mean())
        rate = on_rows(Task(decoder, log_normal(250, length, steps, rows).tolist(), warmup))
        print_row(decoder, f"{rows} rows of median 250", program, rate, full)
    if "bert" in arguments.parts:
        rows, longest = batch_shape("bert-base")
        lengths = log_normal(60, longest, 8 * steps, rows).tolist()  # Its steps are short.
        rate = on_rows(Task("bert-base", lengths, 8 * warmup, classifies=True))
        print_row("bert-base", f"{rows} rows of median 60", program, rate)
    if masks:
        for data, median in {"masks, median 1,000": 1000, "masks, no end token": None}.items():
            print_row(decoder, data, program, weft_on_stream(arguments, text, True, median), full)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["rows", "bert", "documents"])
    parser.add_argument("--program", choices=["weft", "transformers"], help="only this one")
    parser.add_argument("--decoder", default="llama-1b", help="a workload (default: %(default)s)")
    add_step_counts(parser, warmup=3, steps=8)
    parser.add_argument("--verbose", action="store_true", help="show weft's log")
    arguments = parse_arguments(parser)

    print(ROW.format("workload", "data", "program", "real tokens/s", "of full text"), flush=True)
    for program in [arguments.program] if arguments.program else ["weft", "transformers"]:
        measure(arguments, program)


if __name__ == "__main__":
    main()
