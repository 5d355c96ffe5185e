"""What the tests of `weft export` share. Importing this imports torch."""

import torch
from safetensors.torch import load_file

from harness import weft

FORMATS = ["safetensors", "torch"]


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def through_weft(source, folder, *options):
    weft("export", source, folder, "--dtype", "fp32", *options)
    return load_file(folder / "model.safetensors")
