"""Published models, for the tests that are marked `hub`."""

from pathlib import Path

import pytest


def download(model: str, *more_files: str) -> Path:
    """The model's folder in the hub's cache. Skips the test if it cannot be had."""
    import httpx
    from huggingface_hub import hf_hub_download

    try:
        for name in ("config.json", "tokenizer.json", "model.safetensors", *more_files):
            path = hf_hub_download(model, name)
    except (OSError, httpx.HTTPError) as error:
        pytest.skip(f"cannot download {model}: {error}")
    return Path(path).parent
