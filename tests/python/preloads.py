"""Builds the small libraries of tests/support that tests preload into weft."""

import functools
import os
import subprocess
import tempfile

from harness import REPOSITORY, is_cuda_build


@functools.cache
def _build(name, compiler):
    folder = tempfile.TemporaryDirectory(prefix="weft-preload-")
    library = f"{folder.name}/{name}.so"
    source = REPOSITORY / f"tests/support/{name}.c"
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, source, "-ldl", "-lm"], check=True)
    return library, folder


def preloading(name, *, compiler="cc", **variables):
    """The environment that preloads tests/support/NAME.c and sets these variables for it."""
    return {
        "LD_PRELOAD": _build(name, compiler)[0],
        "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
        **{key: str(value) for key, value in variables.items() if value is not None},
    }


def dirty_memory():
    """The environment in which new memory is not zeroed. A GPU needs no help with that."""
    return {} if is_cuda_build() else preloading("dirty_memory")
