"""Stored runs depend on every step and constant of the repair, so each version's output is pinned.

If this fails, the change needs a new `REPAIR_VERSION`. Never write an existing version's file again.
"""

from pathlib import Path

import numpy as np
import pytest

from astm_fast.data.pipeline.options import REPAIR_VERSION, REPAIRS
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.pipeline.repair import repair
from astm_fast.layouts import get_layout

LAYOUT = get_layout("coco17")


def damaged_clips():
    """(N, M, T, V, C): gaps, jumps of every size, doubtful joints, passers-by, padding, a loop, a pause."""
    rng = np.random.RandomState(0)  # whose stream never changes
    shape = (12, 2, 350, 17, 2)
    points = 0.5 + 0.1 * rng.randn(17, 2) + (0.003 * rng.randn(*shape)).cumsum(2)
    points += (rng.rand(*shape[:4], 1) < 0.03) * rng.rand(*shape[:4], 1) * 0.3 * rng.randn(*shape)
    points[::3, ..., 1] *= rng.uniform(0.3, 3, (4, 1, 1, 1))
    points = np.concatenate([points, rng.uniform(0.1, 1, (*shape[:4], 1))], -1)
    points[rng.rand(*shape[:4]) < 0.1] = np.nan
    for clip, frames in zip(points, range(6, 54, 4), strict=True):
        clip[1, frames:] = np.nan
    points[0, :, 20:330] = points[1:, :, 60:] = points[5, 0, 10:40, 11:] = points[6, 1, :, 7:] = np.nan
    points[7, :, 30:60] = points[7, :, :30]
    points[8, :, 50:60] = points[8, :, 49:50]
    return points.astype(np.float32)


def fingerprints(**version):
    """For each kind of repair and each clip, its length, its people and random projections of its points."""
    points, rows = damaged_clips(), []
    bones = (
        *np.linalg.norm(np.nanmean(points[1, 0, :, :, :2] - points[1, 0][:, LAYOUT.parents, :2], 0), axis=1),
        0,
    )
    for kind in REPAIRS:
        options = Preprocessing(
            dims=2, scored=True, repair=kind, bone_lengths=bones, in_fractions=True, **version
        )
        for clip in points:
            found = repair(clip[None], LAYOUT, options)
            values = np.nan_to_num(found.points[..., :2], nan=-1).ravel()
            projections = np.random.RandomState(1).randn(3, len(values)) @ values
            rows.append([found.frames[0], found.people[0], found.order[0, 0], *projections])
    return np.array(rows)


@pytest.mark.parametrize("version", range(1, REPAIR_VERSION + 1))
def test_each_version_repairs_as_it_always_did(version):
    expected = np.loadtxt(Path(__file__).with_name(f"repair_v{version}.csv"), delimiter=",")
    np.testing.assert_allclose(fingerprints(repair_version=version), expected, atol=2e-3)
