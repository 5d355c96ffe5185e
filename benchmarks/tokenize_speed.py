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
from numpy.typing import NDArray
from tokenizers import Tokenizer

from measure import parse_arguments

DOCUMENT_CHARACTERS = 4000


def clocks() -> NDArray[np.float64]:
    """Returns wall-clock and CPU seconds. Other jobs on the machine disturb the latter less."""
    return np.array([time.perf_counter(), sum(os.times()[:4])])


def time_weft(arguments: argparse.Namespace, file: Path) -> NDArray[np.float64]:
    command = [arguments.weft, "tokenize", "--tokenizer", arguments.tokenizer]
    command += ["--threads", str(arguments.threads), "--output", file.with_name("out"), file]
    started = clocks()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return clocks() - started


def compare(arguments: argparse.Namespace, folder: Path) -> None:
    text = arguments.text.read_text()
    texts = [text[at : at + DOCUMENT_CHARACTERS] for at in range(0, len(text), DOCUMENT_CHARACTERS)]
    rows = folder / "rows.jsonl"
    rows.write_text("".join(json.dumps({"text": row}, ensure_ascii=False) + "\n" for row in texts))
    ours = time_weft(arguments, rows)

    library = Tokenizer.from_file(arguments.tokenizer)
    library.no_truncation()
    library.no_padding()
    started = clocks()
    encodings = library.encode_batch_fast(texts)
    theirs = clocks() - started

    written = np.fromfile(folder / "out.bin", "<u2" if library.get_vocab_size() < 65500 else "<i4")
    if not np.array_equal(written, np.concatenate([encoding.ids for encoding in encodings])):
        sys.exit("The ids differ.")
    size = len(text.encode()) / 1e6
    print(f"{size:.1f} MB on {arguments.threads} threads; the ids are equal")
    for clock, weft, library in zip(("wall", "processor"), ours, theirs, strict=True):
        print(f"{clock}: weft {weft:.2f} s, tokenizers {library:.2f} s, ratio {library / weft:.1f}")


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
            wall, processor = time_weft(arguments, file)
            print(f"a line of {size} MB without spaces: {wall:.2f} s, processor {processor:.2f} s")


if __name__ == "__main__":
    main()
