"""Runs clang-tidy on a build's sources, but not again on a text that has passed."""

import argparse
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


def output_of(command: list[str], folder: Path = ROOT) -> bytes:
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout


def changed_files(revision: str) -> set[Path]:
    names = output_of(["git", "diff", "--name-only", "-z", revision, "--"])
    names += output_of(["git", "ls-files", "--others", "--exclude-standard", "-z"])
    return {ROOT / os.fsdecode(name) for name in names.split(b"\0") if name}


def preprocessor_command(entry: dict[str, str]) -> list[str]:
    """Keeps comments and macros, since NOLINT and some checks depend on them."""
    words = shlex.split(entry["command"])
    output = words.index("-o")
    return [*words[:output], *words[output + 2 :], "-E", "-C", "-dD"]


def included_files(preprocessed: bytes) -> set[Path]:
    names = set(re.findall(rb'^# \d+ "([^"]+)"', preprocessed, re.MULTILINE))
    return {Path(os.path.normpath(os.fsdecode(name))) for name in names}


@dataclass(frozen=True)
class Tidy:
    build: Path
    cache: Path
    changed: set[Path] | None
    rules: bytes

    def check(self, entry: dict[str, str]) -> str:
        command = preprocessor_command(entry)
        text = output_of(command, Path(entry["directory"]))
        if self.changed is not None and not self.changed & included_files(text):
            return "unchanged"
        # Without the root's name, a clone in another folder finds the same marks.
        content = self.rules + os.fsencode(" ".join(command)) + text
        mark = self.cache / hashlib.sha256(content.replace(bytes(ROOT), b"")).hexdigest()
        if mark.exists():
            return "passed before"
        result = subprocess.run(
            ["clang-tidy", "--quiet", "-p", self.build, entry["file"]],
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
    parser.add_argument("--cache", type=Path, required=True, help="where passes are recorded")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--since", help="look only at sources that a later change reaches")
    options = parser.parse_args()

    entries = json.loads((options.build / "compile_commands.json").read_text())
    changed = changed_files(options.since) if options.since else None
    if changed is not None and CONFIG in changed:
        changed = None
    options.cache.mkdir(parents=True, exist_ok=True)
    rules = output_of(["clang-tidy", "--version"]) + CONFIG.read_bytes()
    tidy = Tidy(options.build, options.cache, changed, rules)
    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = Counter(pool.map(tidy.check, entries))
    print("clang-tidy: " + ", ".join(f"{count} files {word}" for word, count in outcomes.items()))
    return 1 if outcomes["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
