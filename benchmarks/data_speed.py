"""Measures the rate and memory of tokenising Parquet, and how soon a run on many rows resumes.

It exits with 1 if Parquet has under 0.8 of JSON Lines' rate, if a file of four times the size takes
over 1.25 times the memory, or if the resume takes 5 s.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from measure import parse_arguments

DOCUMENT_CHARACTERS = 2000
TINY_MODEL = {"model_type": "gpt2", "n_embd": 16, "n_head": 2, "n_layer": 1, "vocab_size": 256}


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float  # Those of weft and its reader together.
    peak_mib: float  # That of the larger of the two.


def measured(*command: object) -> Usage:
    started = time.perf_counter()
    # A child's peak starts from its parent's, so a small process stands between them.
    report = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
    report += "u = r.getrusage(r.RUSAGE_CHILDREN); print(u.ru_utime + u.ru_stime, u.ru_maxrss)"
    words = [sys.executable, "-S", "-c", report, *map(str, command)]
    output = subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout
    cpu_seconds, peak_kib = map(float, output.split()[-2:])
    return Usage(time.perf_counter() - started, cpu_seconds, peak_kib / 1024)


def judged(usage: Usage, arguments: argparse.Namespace) -> float:
    return usage.cpu_seconds if arguments.cpu_time else usage.seconds


def write_both(texts: list[str], prefix: Path) -> None:
    with prefix.with_suffix(".jsonl").open("w") as lines:
        lines.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    # One row group is the hardest case for memory.
    table = pa.table({"text": texts})
    pq.write_table(table, prefix.with_suffix(".parquet"), row_group_size=len(texts))


def compare_containers(arguments: argparse.Namespace, folder: Path) -> bool:
    text = arguments.text.read_text()
    parts = [text[at : at + DOCUMENT_CHARACTERS] for at in range(0, len(text), DOCUMENT_CHARACTERS)]
    command = [arguments.weft, "tokenize", "--tokenizer", arguments.tokenizer]
    command += ["--threads", arguments.threads, "--output", folder / "out"]
    peaks = []
    for megabytes in (arguments.megabytes / 4, arguments.megabytes):
        count = int(megabytes * 1e6 / DOCUMENT_CHARACTERS)
        # The numbers keep Parquet from storing a repeated document only once.
        write_both([f"{n} {parts[n % len(parts)]}" for n in range(count)], folder / "rows")
        seconds = {}
        for suffix in ("jsonl", "parquet"):
            usages = [measured(*command, folder / f"rows.{suffix}") for _ in range(2)]
            seconds[suffix] = min(judged(usage, arguments) for usage in usages)
            peak = usages[0].peak_mib
            rate = megabytes / seconds[suffix]
            print(f"{megabytes:g} MB of {suffix}: {rate:.1f} MB/s, {peak:.0f} MiB")
        peaks.append(peak)
    ratio = seconds["jsonl"] / seconds["parquet"]
    print(f"Parquet has {ratio:.2f} of JSON Lines' rate on {arguments.threads} threads")
    return ratio >= 0.8 and peaks[1] <= 1.25 * peaks[0]


def time_resume(arguments: argparse.Namespace, folder: Path) -> bool:
    with (folder / "short.jsonl").open("w") as lines:
        row = '{{"prompt": "{}", "completion": " ok"}}\n'
        lines.writelines(map(row.format, range(arguments.rows)))
    (folder / "config.json").write_text(json.dumps(TINY_MODEL))
    deck = folder / "deck.ini"
    deck.write_text(
        "[model]\npath = config.json\n[data]\ntrain = short.jsonl\ntokenizer = bytes\n"
        "sequence-length = 32\nvalid-fraction = 0.01\n[train]\nsteps = 2\nglobal-batch = 8\n"
    )
    command = [arguments.weft, "train", deck, f"--run.dir={folder / 'run'}"]
    start = measured(*command, "--run.stop-at=1")
    first, peak = judged(start, arguments), start.peak_mib
    resumed = judged(measured(*command), arguments)
    print(f"{arguments.rows:,} rows: the first start takes {first:.1f} s and {peak:.0f} MiB")
    print(f"a resume, with its step and its save, takes {resumed:.1f} s")
    return resumed < 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", help="a tokenizer.json")
    parser.add_argument("text", type=Path, help="a megabyte or more of UTF-8 text")
    parser.add_argument("--megabytes", type=float, default=200)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is shared")
    arguments = parse_arguments(parser)
    with tempfile.TemporaryDirectory() as folder:
        passed = [check(arguments, Path(folder)) for check in (compare_containers, time_resume)]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
