"""Times `weft tokenize` beside the tokenizers library, on the same text and threads.

weft's time is that of the whole command: loading, JSON and writing included. The library's is that
of encode_batch_fast alone. Then weft is timed on ever longer lines without spaces.
"""

import argparse
import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from measure import parse_arguments

DOCUMENT_CHARACTERS = 4000


def time_weft(arguments: argparse.Namespace, file: Path) -> float:
    command = [arguments.weft, "tokenize", "--tokenizer", arguments.tokenizer]
    command += ["--threads", str(arguments.threads), "--output", file.with_name("out"), file]
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def compare(arguments: argparse.Namespace, folder: Path) -> None:
    text = arguments.text.read_text()
    texts = [text[at : at + DOCUMENT_CHARACTERS] for at in range(0, len(text), DOCUMENT_CHARACTERS)]
    rows = folder / "rows.jsonl"
    rows.write_text("".join(json.dumps({"text": row}, ensure_ascii=False) + "\n" for row in texts))
    ours = time_weft(arguments, rows)

    library = Tokenizer.from_file(arguments.tokenizer)
    library.no_truncation()
    library.no_padding()
    started = time.perf_counter()
    encodings = library.encode_batch_fast(texts)
    theirs = time.perf_counter() - started

    written = np.fromfile(folder / "out.bin", "<u2" if library.get_vocab_size() < 65500 else "<i4")
    if not np.array_equal(written, np.concatenate([encoding.ids for encoding in encodings])):
        sys.exit("The ids differ.")
    size = len(text.encode()) / 1e6
    print(f"{size:.1f} MB, {arguments.threads} threads, equal ids: weft {size / ours:.1f} MB/s,")
    print(f"tokenizers {size / theirs:.1f} MB/s, ratio {theirs / ours:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", help="a tokenizer.json")
    parser.add_argument("text", type=Path, help="some tens of MB of UTF-8 text")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parse_arguments(parser)
    os.environ["RAYON_NUM_THREADS"] = str(arguments.threads)
    with tempfile.TemporaryDirectory() as folder:
        compare(arguments, Path(folder))
        line = "".join(random.Random(0).choices(string.ascii_lowercase, k=10_000_000))
        for size in (2.5, 5, 10):
            file = Path(folder, "line.txt")
            file.write_text(line[: int(size * 1e6)])
            print(f"one line of {size} MB without spaces: {time_weft(arguments, file):.2f} s")


if __name__ == "__main__":
    main()
