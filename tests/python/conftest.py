"""Fixtures of the end-to-end tests. WEFT names the executable; see harness/__init__.py."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path

import pytest

from harness import (
    SMOOTH_EPS,
    Run,
    Settings,
    assert_same_training,
    is_cuda_build,
    random_tokens,
    write_megatron,
)
from harness.models import VOCABULARY, write_config, write_model
from harness.tasks import write_word_tokenizer

pytest_plugins = ["task_data"]


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not is_cuda_build():
        pytest.skip("needs a CUDA build of weft")


@pytest.fixture(scope="session")
def tokens(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The Megatron prefix of one document of random ids that fit every tiny model."""
    prefix = tmp_path_factory.mktemp("tokens") / "train"
    return write_megatron(prefix, [random_tokens(4097, VOCABULARY)])


@pytest.fixture(scope="session")
def words(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A tokenizer's folder. Its words w5, w6, ... spell their ids. Shared: do not edit."""
    return write_word_tokenizer(tmp_path_factory.mktemp("words"))


@pytest.fixture(scope="session")
def tiny_config(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Path]:
    """tiny_config(family, **changes): a bare config.json. Needs no torch. Shared: do not edit."""

    @functools.cache
    def make(family: str, **changes: object) -> Path:
        return write_config(tmp_path_factory.mktemp(family), family, **changes)

    return make


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Path]:
    """tiny_model(family, **changes): a folder saved by transformers. Shared: do not edit."""

    @functools.cache
    def make(family: str, **changes: object) -> Path:
        return write_model(tmp_path_factory.mktemp(family), family, **changes)

    return make


@pytest.fixture(scope="session")
def new_run(tmp_path_factory: pytest.TempPathFactory, tokens: Path) -> Callable[..., Run]:
    """new_run(model, settings): a deck in a fresh folder, not yet trained."""
    numbers = itertools.count()

    def make(model: Path, settings: Settings | None = None) -> Run:
        defaults: Settings = {
            "model.path": model,
            "data.train": tokens,
            "data.sequence-length": 16,
            "data.shuffle": False,
            "train.steps": 1,
            "train.global-batch": 4,
            "train.micro-batch": 1,  # The default would leave most tests with one micro-batch.
            "train.precision": "fp32",
            "optimizer.lr": 1e-3,
            "optimizer.schedule": "constant",
            "run.timeout": "60s",
        }
        folder = tmp_path_factory.mktemp(f"run{next(numbers)}", numbered=False)
        return Run(folder, {**defaults, **(settings or {})})

    return make


@pytest.fixture(scope="session")
def one_rank(new_run: Callable[..., Run]) -> Callable[..., Run]:
    """one_rank(model, settings): that deck, trained on one rank. Shared: do not train it on."""
    runs: dict[str, Run] = {}

    def trained(model: Path, settings: Settings | None = None) -> Run:
        key = repr((model, settings))
        if key not in runs:
            run = new_run(model, settings)
            run.train()
            runs[key] = run
        return runs[key]

    return trained


@pytest.fixture(scope="session")
def assert_as_one_rank(
    new_run: Callable[..., Run], one_rank: Callable[..., Run]
) -> Callable[..., Run]:
    """assert_as_one_rank(model, layout, ranks, settings): three steps agree. Returns the run."""

    def check(model: Path, layout: Settings, ranks: int, settings: Settings | None = None) -> Run:
        settings = {"train.steps": 3, "optimizer.eps": SMOOTH_EPS, **(settings or {})}
        run = new_run(model, settings)
        run.train(layout, ranks=ranks)
        assert_same_training(run, one_rank(model, settings))
        return run

    return check
