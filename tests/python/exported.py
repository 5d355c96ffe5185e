"""Exported folders, as transformers loads them and as weft takes them back."""

import json

import torch
import transformers
from safetensors.torch import load_file

from harness import weft

FORMATS = ["safetensors", "torch"]


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def load_strictly(folder, **options):
    """The class that the config names, with no tensor missing, unexpected or misshapen."""
    model_class = getattr(transformers, config_in(folder)["architectures"][0])
    model, report = model_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model.eval()


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def through_weft(source, folder, *options):
    weft("export", source, folder, "--dtype", "fp32", *options)
    return load_file(folder / "model.safetensors")
