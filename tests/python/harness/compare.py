"""What "the same result" means, in one place."""

import math

import numpy as np

from harness.runs import Run, Tensors

LOSS_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 1e-4
# For runs whose weights are compared. With the default, Adam blows the rounding error of a zero
# gradient (a key bias has one) up to a whole step, and hides a wrong factor on any other.
SMOOTH_EPS = 1e-3
# For the change that Muon makes to a matrix. One flipped bf16 rounding in the iteration's input
# changes most roundings after it, and the iteration then amplifies them.
MUON_ROUNDING = 0.05


def _norm(values: np.typing.ArrayLike) -> float:
    return float(np.linalg.norm(np.asarray(values, dtype=np.float64)))


def _assert_same_shapes(actual: Tensors, expected: Tensors) -> None:
    assert expected
    assert {name: tensor.shape for name, tensor in actual.items()} == {
        name: tensor.shape for name, tensor in expected.items()
    }


def relative_errors(actual: Tensors, expected: Tensors) -> dict[str, float]:
    """Relative L2 error per tensor, as `weft verify` defines it.

    Some true gradients are zero, so the divisor is at least 1e-3 of the norm of all tensors.
    """
    _assert_same_shapes(actual, expected)
    norms = {name: _norm(tensor) for name, tensor in expected.items()}
    floor = 1e-3 * math.hypot(*norms.values())
    return {name: _norm(actual[name] - expected[name]) / max(norms[name], floor) for name in norms}


def assert_tensors_close(
    actual: Tensors, expected: Tensors, tolerance: float = GRADIENT_TOLERANCE
) -> None:
    errors = relative_errors(actual, expected)
    too_far = {name: error for name, error in errors.items() if not error <= tolerance}
    assert not too_far


def assert_identical(actual: Tensors, expected: Tensors) -> None:
    _assert_same_shapes(actual, expected)
    differing = [name for name in expected if actual[name].tobytes() != expected[name].tobytes()]
    assert not differing


def assert_same_metrics(actual: Run, expected: Run) -> None:
    for key in ("step", "tokens", "lr"):
        assert actual.column(key) == expected.column(key)
    np.testing.assert_allclose(actual.column("loss"), expected.column("loss"), 0, LOSS_TOLERANCE)
    np.testing.assert_allclose(
        actual.column("grad_norm"), expected.column("grad_norm"), LOSS_TOLERANCE
    )
    for key in {"balance_loss", "expert_load_max"} & expected.metrics()[0].keys():
        np.testing.assert_allclose(actual.column(key), expected.column(key), LOSS_TOLERANCE)


def assert_same_training(actual: Run, expected: Run) -> None:
    """Two fp32 runs agree, up to rounding, in metrics, weights and optimizer state."""
    assert_same_metrics(actual, expected)
    groups = ["model", "optimizer/exp_avg", "optimizer/exp_avg_sq"]
    if expected.settings.get("optimizer.name") == "sgd":
        momentum = expected.settings.get("optimizer.momentum")
        groups = ["model", "optimizer/momentum_buffer"] if momentum else ["model"]
    for group in groups:
        assert_tensors_close(actual.tensors(group), expected.tensors(group))
