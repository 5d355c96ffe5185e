"""A reader of checkpoints that follows docs/checkpoints.md, and shares no code with weft's."""

import re
import zlib
from pathlib import Path

import h5py
import numpy as np


def read_checked(folder: Path) -> dict[str, np.ndarray]:
    """Every tensor by its full name, straight from the shards. Asserts every checksum."""
    sealed = (folder / "index.h5").read_bytes()
    seal = re.match(rb"weft-checkpoint crc32=([0-9a-f]{8}) version=[12]\n", sealed)
    assert seal
    assert int(seal[1], 16) == zlib.crc32(sealed[30:])

    with h5py.File(folder / "index.h5") as index:
        storage = index["storage"]
        parts = []
        for number, header in enumerate(storage["header_bytes"]):
            shard = (folder / f"shard-{number + 1:05}.h5").read_bytes()
            assert zlib.crc32(shard[:header]) == storage["header_crc32"][number]
            parts.append(np.frombuffer(shard[header:], "<f4"))
        assert all(len(part) == storage.attrs["shard_values"] for part in parts[:-1])
        stream = np.concatenate(parts)
        block = storage.attrs["block_values"]
        checksums = [zlib.crc32(stream[at : at + block]) for at in range(0, len(stream), block)]
        assert checksums == list(storage["block_crc32"])

        tensors = {}

        def take(name: str, item: h5py.HLObject) -> None:
            if "first_value" in item.attrs:
                tensors[name] = stream[item.attrs["first_value"] :][: item.size].reshape(item.shape)

        index.visititems(take)
        if index.attrs["format_version"] >= 2:
            # The table lists the same tensors, in the order of the stream.
            names = storage["tensor_names"][()].tobytes().decode().split("\0")[:-1]
            assert names == sorted(tensors, key=lambda name: index[name].attrs["first_value"])
            shapes = [n for name in names for n in (tensors[name].ndim, *tensors[name].shape)]
            assert shapes == list(storage["tensor_shapes"][()])
    assert sum(tensor.size for tensor in tensors.values()) == len(stream)
    return tensors
