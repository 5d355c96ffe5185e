"""Fails if a source includes a header from a later layer, or one that kernels/ keeps private."""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCE_SUFFIXES = {".h", ".cpp", ".cu", ".cuh"}
INCLUDE = re.compile(r'\s*#\s*include\s*(["<])([^">]+)[">]')


def layers_of(root: Path) -> dict[str, Path]:
    """Each layer's folder, in the order in which layers may include each other."""
    listed = re.search(r"set\(layers\s([^)]*)\)", (root / "src/CMakeLists.txt").read_text())
    if listed is None:
        sys.exit("src/CMakeLists.txt has no set(layers ...)")
    outside_src = {name: root / name for name in ("base", "kernels")}
    return outside_src | {name: root / "src" / name for name in listed[1].split()}


def fault_of(layer: str, header: str, order: list[str]) -> str | None:
    target, *inner = header.split("/")
    if target in (".", "..", "src", "tests"):
        return "a header's path starts with the name of its layer"
    if target not in order or not inner:
        return None
    if order.index(target) > order.index(layer):
        return f"{layer} may not include {target}, which comes later in src/CMakeLists.txt"
    if target == "kernels" != layer and len(inner) > 1:
        return "only the headers directly in kernels/ are public"
    return None


def faults(root: Path) -> Iterator[str]:
    layers = layers_of(root)
    for folder in sorted((root / "src").iterdir()):
        if folder.is_dir() and folder.name not in layers:
            yield f"src/{folder.name}: not among the layers in src/CMakeLists.txt"
    for layer, folder in layers.items():
        for file in sorted(file for file in folder.rglob("*") if file.suffix in SOURCE_SUFFIXES):
            for number, line in enumerate(file.read_text().splitlines(), 1):
                include = INCLUDE.match(line)
                if include and (fault := fault_of(layer, include[2], list(layers))):
                    yield f"{file.relative_to(root)}:{number}: {include[2]}: {fault}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, nargs="?", default=Path(__file__).resolve().parents[1])
    found = list(faults(parser.parse_args().root))
    print("\n".join(found) or "Every include points to an earlier layer.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
