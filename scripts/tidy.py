"""Runs clang-tidy on a build's sources, but not again on a text that has passed."""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONFIG = ROOT / ".clang-tidy"

Entry = dict[str, str]  # One entry of compile_commands.json.


@functools.cache
def output_of(*command: str) -> str:
    return os.fsdecode(subprocess.check_output(command, cwd=ROOT))


def changed_files(revision: str) -> set[Path]:
    names = output_of("git", "diff", "--name-only", "-z", revision, "--")
    names += output_of("git", "ls-files", "--others", "--exclude-standard", "-z")
    return {ROOT / name for name in names.split("\0") if name}


def single_sources(entry: Entry) -> list[Entry]:
    """An entry for each file of a unity source, so that each must compile with its own includes."""
    unity = Path(entry["file"])
    if unity.parent.name != "Unity":
        return [entry]
    return [
        entry | {"file": file, "command": entry["command"].replace(str(unity), file)}
        for file in re.findall(r'#include "([^"]+)"', unity.read_text())
    ]


def files_read(entry: Entry) -> set[Path]:
    """The source and this project's headers that it includes, under any #if."""
    folders = [Path(word[2:]) for word in shlex.split(entry["command"]) if word.startswith("-I")]
    found: set[Path] = set()
    waiting = [Path(entry["file"])]
    while waiting:
        file = waiting.pop().resolve()
        if file not in found and file.is_file():
            found.add(file)
            for name in re.findall(rb'#\s*include\s*"([^"]+)"', file.read_bytes()):
                waiting += [folder / os.fsdecode(name) for folder in (file.parent, *folders)]
    return found


@dataclass(frozen=True)
class Tidy:
    program: str
    build: Path
    cache: Path

    def mark_of(self, entry: Entry) -> Path:
        compiler = shlex.split(entry["command"])[0]
        versions = output_of(self.program, "--version") + output_of(compiler, "--version")
        parts = [os.fsencode(versions + entry["command"])]
        parts += [file.read_bytes() for file in (CONFIG, *sorted(files_read(entry)))]
        # Without the root's name, a clone in another folder finds the same records of passes.
        return self.cache / hashlib.sha256(b"\0".join(parts).replace(bytes(ROOT), b"")).hexdigest()

    def check(self, entry: Entry) -> str:
        mark = self.mark_of(entry)
        if mark.exists():
            return "passed before"
        # The compiler's own omp.h serves where LLVM's is not installed.
        headers = output_of(shlex.split(entry["command"])[0], "-print-file-name=include").strip()
        options = ["--quiet", f"-p={self.build}", f"--extra-arg=-idirafter{headers}"]
        result = subprocess.run(
            [self.program, *options, entry["file"]],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if result.returncode != 0:
            print(result.stdout, flush=True)
            return "failed"
        mark.touch()
        return "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder with compile_commands.json")
    parser.add_argument("--program", default="clang-tidy")
    parser.add_argument("--cache", type=Path, required=True, help="where passes are recorded")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--since", help="look only at sources that a later change reaches")
    parser.add_argument("--only", type=Path, nargs="+", help="look only at these sources")
    options = parser.parse_args()

    entries = json.loads((options.build / "compile_commands.json").read_text())
    entries = [single for entry in entries for single in single_sources(entry)]
    database = options.build / "tidy"
    database.mkdir(exist_ok=True)
    (database / "compile_commands.json").write_text(json.dumps(entries))
    if options.only:
        named = {file.resolve() for file in options.only}
        entries = [entry for entry in entries if Path(entry["file"]).resolve() in named]
        if not entries:
            parser.error(f"{options.build} compiles none of those files")
    if options.since and CONFIG not in (changed := changed_files(options.since)):
        entries = [entry for entry in entries if changed & files_read(entry)]
    options.cache.mkdir(parents=True, exist_ok=True)
    tidy = Tidy(options.program, database, options.cache)
    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = Counter(pool.map(tidy.check, entries))
    summary = ", ".join(f"{count} files {word}" for word, count in outcomes.items())
    print(f"{options.program}: {summary or 'no source has changed'}")
    return 1 if outcomes["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
