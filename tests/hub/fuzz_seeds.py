"""fuzz_seeds.py FOLDER: for each parser, a model's folder and sound files to start from."""

import gzip
import json
import sys
from collections import OrderedDict
from pathlib import Path

import torch
from safetensors.torch import save_file


def main(root: Path) -> None:
    for parser in ("safetensors", "zip", "pickle", "index", "rows"):
        for part in ("corpus", "model"):
            (root / parser / part).mkdir(parents=True, exist_ok=True)
        (root / parser / "model/config.json").write_text("{}")

    matrix = torch.arange(12.0).view(3, 4)
    plain = {"a": matrix, "b": torch.ones(2, 1, 2).bfloat16(), "c": torch.tensor(1.0).double()}
    views = OrderedDict(a=matrix, t=matrix.T, v=matrix[1:, ::2], p=torch.nn.Parameter(matrix[0]))
    save_file(plain, root / "safetensors/corpus/plain", {"format": "pt"})
    for name, state in {"plain": plain, "views": views}.items():
        # A checksum stops nearly every mutation before the parsers see it.
        for checksums in (True, False):
            torch.serialization.set_crc32_options(checksums)
            torch.save(state, root / f"zip/corpus/{name}-{checksums}.bin")
        torch.save(state, root / f"pickle/corpus/{name}", _use_new_zipfile_serialization=False)

    for name, tensor in plain.items():
        save_file({name: tensor}, root / f"index/model/{name}.shard")
    index = {"metadata": {"total_size": 64}, "weight_map": {key: f"{key}.shard" for key in plain}}
    (root / "index/corpus/plain").write_text(json.dumps(index))

    rows = [
        {"text": "é😀", "label": 1.5, "meta": [{"a": None}]},
        {"prompt": "a", "completion": "b"},
    ]
    lines = "".join(json.dumps(row) + "\r\n" for row in rows)
    (root / "rows/corpus/plain").write_bytes(lines.encode())
    (root / "rows/corpus/wide").write_bytes(lines.encode("utf-16"))
    (root / "rows/corpus/packed").write_bytes(gzip.compress(lines.encode()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
