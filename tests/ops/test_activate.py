"""The activation on every back end against the float64 oracle, into NaN-filled outputs."""

import pytest

from astm_fast.ops.activate import Activate, ActivateBackward
from tests.ops import oracle
from tests.ops.harness import (
    SKIPPING,
    Case,
    check_input_gradient,
)

pytestmark = pytest.mark.usefixtures("guard_bands")


@pytest.mark.parametrize(
    ("channels", "parts", "relu", "uses"),
    [(12, 1, False, 1), (3, 1, True, 2), (64, 2, True, 4), (300, 3, True, 3)],
)
def test_activate(kernels, channels, parts, relu, uses):
    case = Case(kernels, 4, SKIPPING)
    x, *terms = (case.rows(5, 7, channels) for _ in range(1 + uses))
    grad = sum(terms)
    activation = case.activation(x, parts)
    summed = oracle.before_relu(x, *activation)
    case.close(case.run(Activate, x, activation, relu, case.bodies), summed.relu() if relu else summed)
    got = case.run(ActivateBackward, terms, x, activation, relu, case.bodies)
    check_input_gradient(case, got, grad * (summed > 0) if relu else grad, x, activation)
