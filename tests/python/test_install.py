"""What is installed or packaged works away from the checkout."""

import json
import os
import shutil
import subprocess

import pytest

from harness import REPOSITORY
from harness.launch import EXECUTABLE, environment

BUILD = EXECUTABLE.parents[1]
needs_build_folder = pytest.mark.skipif(
    not (BUILD / "CPackConfig.cmake").exists() or not shutil.which("cpack"),
    reason="needs weft's build folder, and cpack",
)


def run(*command, cwd):
    result = subprocess.run(
        command, cwd=cwd, env=environment(), capture_output=True, text=True, timeout=180
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(prefix):
    run("cmake", "--install", BUILD, "--prefix", prefix, cwd=prefix)


def unpack_archive(prefix):
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", "packed", cwd=prefix.parent)
    [archive] = prefix.parent.glob("packed/weft-*.tar.gz")
    run("tar", "--extract", "--strip-components=1", "--file", archive, cwd=prefix)


@needs_build_folder
@pytest.mark.parametrize("fill", [install, unpack_archive])
def test_the_installed_program_trains_and_reports_outside_the_checkout(fill, tmp_path):
    prefix = tmp_path / "my prefix"
    prefix.mkdir()
    fill(prefix)

    weft, share = prefix / "bin/weft", prefix / "share"
    assert os.fsencode(BUILD) not in weft.read_bytes()
    for script in (REPOSITORY / "jobs").iterdir():
        assert (share / "weft/jobs" / script.name).stat().st_mode == script.stat().st_mode

    shutil.copy(share / "doc/weft/README.md", tmp_path / "text.txt")
    data = ["--data.train=text.txt", "--data.valid="]
    deck = share / "weft/input/quickstart.ini"
    run(weft, "train", deck, *data, "--train.steps=40", "--run.stop-at=8", cwd=tmp_path)
    lines = (tmp_path / "runs/quickstart/metrics.jsonl").read_text().splitlines()
    losses = [json.loads(line)["loss"] for line in lines]
    assert losses[-1] < losses[0] - 0.3
    assert (tmp_path / "runs/quickstart/checkpoints/step-00000008/index.h5").exists()
    run(weft, "report", "runs/quickstart", cwd=tmp_path)


@needs_build_folder
def test_the_installed_program_names_neither_the_driver_nor_its_stub(tmp_path):
    """Login nodes lack the first, and the second would hide the real one."""
    install(tmp_path)
    dynamic_section = run("readelf", "--dynamic", "bin/weft", cwd=tmp_path)
    assert "libcuda.so" not in dynamic_section
    assert "/stubs" not in dynamic_section


def test_fmt_join_is_used_with_its_header():
    """Spack builds fmt 11 or later, where no other header declares it."""
    sources = [*REPOSITORY.glob("src/**/*.cpp"), *REPOSITORY.glob("kernels/**/*.cpp")]
    users = [path for path in sources if "fmt::join" in path.read_text()]
    assert users
    assert [path for path in users if "<fmt/ranges.h>" not in path.read_text()] == []
