"""Starts weft, alone or under mpirun, and never leaves it running."""

import contextlib
import functools
import json
import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[3]
EXECUTABLE = Path(os.environ.get("WEFT", REPOSITORY / "build/cpu/bin/weft")).absolute()
RANK_WRAPPER = shlex.split(os.environ.get("WEFT_RANK_WRAPPER", ""))
TIMEOUT_S = 180.0
_SANITIZER_REPORT = re.compile(r"ERROR: \w+Sanitizer|:\d+: runtime error: ")


@dataclass(frozen=True)
class Result:
    command: str
    status: int
    stdout: str
    stderr: str

    @property
    def output(self) -> str:
        return self.stdout + self.stderr

    def last_json(self) -> Any:
        return json.loads(self.stdout.strip().splitlines()[-1])


@functools.cache
def _mpi_session_folder() -> tempfile.TemporaryDirectory[str]:
    # Launchers that start at once race to create and remove a shared session folder.
    return tempfile.TemporaryDirectory(prefix="weft-mpi-")


def environment() -> dict[str, str]:
    lines = (REPOSITORY / "tests/support/mpi.env").read_text().splitlines()
    mpi = dict(line.split("=", 1) for line in lines if line and not line.startswith("#"))
    mpi["OMPI_MCA_orte_tmpdir_base"] = _mpi_session_folder().name
    return {**mpi, **os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def start(
    *arguments: object,
    ranks: int | None = None,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    program: str | None = None,
) -> subprocess.Popen[str]:
    """Starts weft in a process group of its own. Hand the process to finish().

    One rank, like None, needs no launcher, unless it has a wrapper. `program` names another
    executable of the same build.
    """
    launcher = []
    if ranks is not None and (ranks > 1 or RANK_WRAPPER):
        launcher = ["mpirun", "-n", str(ranks), *RANK_WRAPPER]
    return subprocess.Popen(
        [*launcher, str(EXECUTABLE.parent / (program or EXECUTABLE.name)), *map(str, arguments)],
        cwd=cwd,
        env={**environment(), **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
    )


def _end_group(process: subprocess.Popen[str]) -> str:
    # SIGTERM comes first, since mpirun ends its ranks only if it lives to do so.
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            return "".join(process.communicate(timeout=10))
    return ""


def finish(
    process: subprocess.Popen[str], *, expect: int | None = 0, timeout: float = TIMEOUT_S
) -> Result:
    """Waits, and asserts that no sanitizer spoke and, unless `expect` is None, the exit status."""
    assert isinstance(process.args, list)
    command = shlex.join(process.args)
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        raise AssertionError(f"no end in {timeout} s: {command}\n{_end_group(process)}") from None
    except BaseException:
        _end_group(process)
        raise
    if _SANITIZER_REPORT.search(stderr):
        raise AssertionError(f"a sanitizer's report: {command}\n{stderr}")
    if expect is not None and process.returncode != expect:
        raise AssertionError(
            f"exit status {process.returncode}, not {expect}: {command}\n{stdout}{stderr}"
        )
    return Result(command, process.returncode, stdout, stderr)


def weft(
    *arguments: object,
    ranks: int | None = None,
    expect: int | None = 0,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float = TIMEOUT_S,
    program: str | None = None,
) -> Result:
    process = start(*arguments, ranks=ranks, cwd=cwd, env=env, program=program)
    return finish(process, expect=expect, timeout=timeout)


@functools.cache
def is_cuda_build() -> bool:
    return "CUDA" in weft("--version").stdout
