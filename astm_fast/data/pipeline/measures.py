"""What training clips say about the camera that took them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from astm_fast.data.pipeline.picture import (
    ASPECTS,
    LEAST_GAIN,
    PIXELS_FROM,
    bone_lengths,
    bone_squares,
    misfit,
)
from astm_fast.layouts import LAYOUTS, Layout, is_mediapipe

# Both numbers are judgements.
# The clips' mean direction of the spine, a unit vector each, must reach this along an axis for it to be up.
_UPRIGHT = 0.5
# Fractions of a picture have over this share of their points above 0. Estimators guess at joints outside it.
_INSIDE_SHARE = 0.9


def find_up(bodies: Sequence[np.ndarray], layout: Layout) -> int | None:
    """The vertical axis of `bodies`, each (T, V, D): the one that leads from the hip to the neck.

    A layout of the user's own that states the axis is believed. A built-in one serves only if the bodies
    point every way, or show no spine.
    """
    if layout.up is not None and layout not in LAYOUTS.values():
        return layout.up
    directions = []
    for body in bodies:
        spines = body[:, layout.neck].mean(axis=1) - body[:, layout.hip].mean(axis=1)
        spine = np.nansum(spines, axis=0, dtype=np.float64)
        if spine.any():
            directions.append(spine / np.linalg.norm(spine))
    if not directions:
        return layout.up
    mean = np.abs(np.mean(directions, axis=0))
    return int(mean.argmax()) if mean.max() >= _UPRIGHT else layout.up


def find_picture(bodies: Sequence[np.ndarray], layout: Layout) -> dict[str, Any]:
    """`Preprocessing.bone_lengths`, `aspect` and `in_fractions`, if x and y of `bodies` are a picture's.

    The aspect is the one under which the bones' lengths differ least from clip to clip.
    """
    if not bodies or (bodies[0].shape[-1] == 3 and not is_mediapipe(layout)):
        return {}
    places = np.concatenate([body[..., :2].reshape(-1, 2) for body in bodies])
    places = places[~np.isnan(places[:, 0])]
    if not len(places):
        return {}
    in_fractions = (places >= 0).all(axis=1).mean() > _INSIDE_SHARE and np.median(places.max(axis=1)) <= 1
    if not in_fractions and np.median(np.abs(places)) < PIXELS_FROM:
        return {}

    squares = [bone_squares(np.moveaxis(body, 2, 0)[:, None, None], layout) for body in bodies]
    aspects = np.array(ASPECTS if in_fractions else [1.0])
    lengths = np.ma.masked_equal(bone_lengths(np.concatenate(squares, axis=1), aspects), 0)
    usual = np.ma.median(lengths / lengths.mean(axis=2, keepdims=True), axis=0).filled(0)
    # By clip, its own aspect, and the data's. A clip may come from another picture, at a cost.
    misfits = misfit(lengths.filled(0)[:, :, None], usual) + LEAST_GAIN * (aspects[:, None] != aspects)
    best = misfits.min(axis=1).mean(axis=0).argmin()
    return {
        "bone_lengths": tuple(usual[best].round(4).tolist()),
        "aspect": float(aspects[best]),
        "in_fractions": bool(in_fractions),
    }
