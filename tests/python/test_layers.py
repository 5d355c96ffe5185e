"""The check that keeps includes pointing to earlier layers."""

import subprocess
import sys

import pytest

from harness.launch import REPOSITORY


def check(root):
    script = REPOSITORY / "scripts/check_includes.py"
    return subprocess.run([sys.executable, script, root], capture_output=True, text=True)


def test_the_sources_pass():
    result = check(REPOSITORY)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("source", "include", "status"),
    [
        ("src/data/a.cpp", '"io/file.h"', 0),
        ("src/io/a.cpp", '"kernels/tensor.h"', 0),
        ("kernels/host/a.cpp", '"kernels/runtime/state.h"', 0),
        ("src/io/a.cpp", '"data/batch.h"', 1),
        ("src/io/a.h", "<data/batch.h>", 1),
        ("src/io/a.cpp", '"../data/batch.h"', 1),
        ("src/io/a.cpp", '"kernels/runtime/state.h"', 1),
        ("kernels/cuda/a.cu", '"io/file.h"', 1),
        ("base/a.h", '"kernels/tensor.h"', 1),
        ("src/unlisted/a.cpp", "<string>", 1),
    ],
)
def test_direction(tmp_path, source, include, status):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/CMakeLists.txt").write_text("set(layers\n  io data)\n")
    (tmp_path / source).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / source).write_text(f"#include {include}\n")
    result = check(tmp_path)
    assert result.returncode == status
    assert (source.rpartition("/")[0] in result.stdout) == bool(status)
