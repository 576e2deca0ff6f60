"""A norm's own kernels on every back end. Each op's tests cover the statistics that it measures."""

import pytest
import torch
from torch import nn

from astm_fast.backends import load_backend
from astm_fast.ops.activate import materialize
from astm_fast.ops.batch_norm import MergeMoments, NormAffine, batch_norm_reference, synchronize_norms
from astm_fast.ops.context import Context
from astm_fast.ops.temporal_conv import conv_norm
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


@torch.no_grad()
def test_layers_that_share_a_norm_keep_their_own_biases():
    x, weight, norm = torch.randn(2, 3, 4, 8), nn.Parameter(torch.randn(8, 8)), nn.BatchNorm1d(8).eval()
    context, lasting, counts = Context("cpu", torch.float32, constants={}), nn.Parameter(torch.randn(8)), []
    for _ in range(3):
        derived = context.remember("derived", lambda: torch.randn(8))
        for bias in (None, lasting, derived, torch.randn(8)):
            expected = conv_norm(x, weight, bias, norm, 1, Context("reference", torch.float32))
            torch.testing.assert_close(
                materialize(conv_norm(x, weight, bias, norm, 1, context), context), expected
            )
        counts.append(len(context.constants))
    assert counts == [5, 5, 5]  # the weight, the derived bias, and an affine for each bias that lasts


def test_a_hooked_norm_still_shares_its_statistics(monkeypatch):
    """The other process is a twin, so each sum over the group doubles."""
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.get_world_size", lambda group: 2)
    monkeypatch.setattr("torch.distributed.all_reduce", lambda total, group: total.mul_(2))
    x, shared, alone = torch.randn(3, 4), synchronize_norms(nn.BatchNorm1d(4)), nn.BatchNorm1d(4)
    shared.register_forward_hook(lambda _, args, out: out.sin())
    torch.testing.assert_close(batch_norm_reference(x, shared), alone(x.repeat(2, 1))[:3].sin())
    torch.testing.assert_close(shared.state_dict(), alone.state_dict())
