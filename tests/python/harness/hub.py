"""Published models, for the tests that are marked `hub`."""

import json
from pathlib import Path

import pytest


def download_file(model: str, name: str) -> Path:
    """The file in the hub's cache. Skips the test if it cannot be had."""
    import httpx
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except (OSError, httpx.HTTPError) as error:
        pytest.skip(f"cannot download {model}: {error}")


def download(model: str, *more_files: str) -> Path:
    """The folder that holds the model's config, tokenizer and weights."""
    for name in ("config.json", "tokenizer.json", "model.safetensors", *more_files):
        path = download_file(model, name)
    return path.parent


def download_shards(model: str) -> Path:
    """The same for a model whose weights are in several files."""
    index = download_file(model, "model.safetensors.index.json")
    shards = set(json.loads(index.read_text())["weight_map"].values())
    for name in ("config.json", "tokenizer.json", *sorted(shards)):
        download_file(model, name)
    return index.parent
