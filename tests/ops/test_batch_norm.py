"""A norm's own kernels on every back end. Each op's tests cover the statistics that it measures."""

import pytest
import torch

from astm_fast.backends import load_backend
from astm_fast.ops.batch_norm import MergeMoments, NormAffine
from tests.ops import oracle
from tests.ops.harness import (
    Case,
)

pytestmark = pytest.mark.usefixtures("guard_bands")


def test_running_affine(kernels):
    case = Case(kernels, 6, None)
    norm = case.norm(15, training=False)
    case.close_norm(case.run(NormAffine, None, norm, 20), case.rows(1, 1, 20), norm)


def test_moments_merge_into_one_part(kernels):
    parts = torch.rand(1500, 3, 6, device=kernels.device)
    parts[::3] = 0
    merged = torch.empty(1, 3, 6, device=kernels.device)
    load_backend(kernels.name).fill(MergeMoments(parts), merged)
    torch.testing.assert_close(merged, oracle.merge_moments(parts).float(), rtol=1e-5, atol=0)
