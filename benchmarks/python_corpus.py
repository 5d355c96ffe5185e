#!/usr/bin/env python3
"""Makes a corpus of real text on a host without a network, from the Python sources that it has.

It trains a byte-level BPE tokenizer of GPT-2's size on them, and writes OUTPUT.bin and OUTPUT.idx.
Each distinct file appears once, in a seeded random order.

    python_corpus.py corpus --weft build/cuda/bin/weft
"""

import argparse
import json
import random
import subprocess
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from measure import parse_arguments, read_corpus

END = "<|endoftext|>"
VOCABULARY = 50257
TOKENIZER_FILES = 2000
LARGEST_FILE = 2**20  # Larger sources are generated tables.


def default_folders() -> list[Path]:
    torch = find_spec("torch")
    packages = [Path(torch.origin).parents[1]] if torch and torch.origin else []
    return [*packages, Path(sysconfig.get_path("stdlib"))]


def train_tokenizer(texts: list[str], folder: Path) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the Megatron prefix to write")
    parser.add_argument(
        "folders", type=Path, nargs="*", help="default: PyTorch's site-packages, and Python's own"
    )
    arguments = parse_arguments(parser)

    texts = sorted(
        {
            path.read_text(errors="ignore").replace("\0", "")
            for folder in arguments.folders or default_folders()
            for path in folder.rglob("*.py")
            if path.is_file() and 0 < path.stat().st_size <= LARGEST_FILE
        }
    )
    random.Random(0).shuffle(texts)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train_tokenizer(texts[:TOKENIZER_FILES], folder)
        rows = folder / "rows.jsonl"
        rows.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        options = ["--tokenizer", str(folder), "--append-eos", "--output", arguments.output]
        subprocess.run([arguments.weft, "tokenize", *options, rows], check=True)
    print(f"{len(texts):,} files, {read_corpus(arguments.output).size:,} tokens")


if __name__ == "__main__":
    main()
