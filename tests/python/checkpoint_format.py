"""A reader of checkpoints that follows docs/checkpoints.md, and shares no code with weft's."""

import json
import re
import zlib
from pathlib import Path

import h5py
import numpy as np
import safetensors


def read_checked(folder: Path) -> dict[str, np.ndarray]:
    """Every tensor of the stream by its full name. Asserts every checksum."""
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


def read_linked(folder: Path) -> dict[str, bytes]:
    """The bytes of each linked file. Asserts every hash."""
    import xxhash  # Only the tests of linked files need this package.

    with h5py.File(folder / "index.h5") as index:
        assert set(index["required"].attrs) == {"linked files"}
        entries = json.loads(index["records"].attrs["linked files"])
    files, block = {}, 16 << 20
    for entry in entries:
        data = files[entry["name"]] = (folder / entry["name"]).read_bytes()
        assert len(data) == entry["bytes"]
        hashes = [xxhash.xxh3_64_intdigest(data[at:][:block]) for at in range(0, len(data), block)]
        assert hashes == [signed % 2**64 for signed in entry["hashes"]]
    return files


def read_frozen(folder: Path) -> dict[str, np.ndarray]:
    """The frozen weights by their Hugging Face names, as fp32."""
    tensors = {}
    for file, data in read_linked(folder).items():
        for name, stored in safetensors.deserialize(data) if file.startswith("frozen-") else []:
            if stored["dtype"] == "BF16":
                values = (np.frombuffer(stored["data"], "<u2").astype("<u4") << 16).view("<f4")
            else:
                values = np.frombuffer(
                    stored["data"], {"F32": "<f4", "F16": "<f2"}[stored["dtype"]]
                )
            tensors[name] = values.astype("<f4").reshape(stored["shape"])
    return tensors


def read_reference_scores(folder: Path) -> dict[int, float]:
    """Each preference pair's score by the pair's hash. Asserts each record's check."""
    import xxhash

    data = read_linked(folder)["reference-scores.bin"]
    records = np.frombuffer(data, [("pair", "<i8"), ("score", "<f4"), ("check", "<u4")])
    for record in records:
        assert xxhash.xxh3_64_intdigest(record.tobytes()[:12]) % 2**32 == record["check"]
    return {int(pair): float(score) for pair, score, _ in records}
