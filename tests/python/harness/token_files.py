"""Megatron token files, written and read without weft."""

import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, documents + 1
_TYPE_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def random_tokens(count: int, vocabulary: int, seed: int = 0) -> NDArray[np.int64]:
    return np.random.default_rng(seed).integers(vocabulary, size=count)


def write_megatron(prefix: Path, documents: Iterable[ArrayLike], dtype: str = "uint16") -> Path:
    """Writes PREFIX.bin and PREFIX.idx with one sequence per document, and returns the prefix."""
    arrays = [np.asarray(document).astype(dtype) for document in documents]
    lengths = np.array([array.size for array in arrays], "<i4")
    offsets = np.cumsum([0, *(array.nbytes for array in arrays)], dtype="<i8")[:-1]
    starts = np.arange(len(arrays) + 1, dtype="<i8")
    header = _HEADER.pack(_MAGIC, 1, _TYPE_CODES[dtype], len(arrays), len(starts))
    Path(f"{prefix}.idx").write_bytes(
        header + lengths.tobytes() + offsets.tobytes() + starts.tobytes()
    )
    Path(f"{prefix}.bin").write_bytes(b"".join(array.tobytes() for array in arrays))
    return prefix


def read_megatron(prefix: Path) -> list[NDArray[Any]]:
    """The sequences, in the type that the index names."""
    index, data = Path(f"{prefix}.idx").read_bytes(), Path(f"{prefix}.bin").read_bytes()
    magic, version, code, count, _ = _HEADER.unpack_from(index)
    assert (magic, version) == (_MAGIC, 1)
    dtype = next(name for name, known in _TYPE_CODES.items() if known == code)
    lengths = np.frombuffer(index, "<i4", count, _HEADER.size)
    offsets = np.frombuffer(index, "<i8", count, _HEADER.size + 4 * count)
    return [
        np.frombuffer(data, dtype, length, offset)
        for length, offset in zip(lengths, offsets, strict=True)
    ]
