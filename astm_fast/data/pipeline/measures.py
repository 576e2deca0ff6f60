"""What training clips say about the camera that took them."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from astm_fast.data.pipeline.options import Picture
from astm_fast.data.pipeline.picture import (
    ASPECTS,
    INSIDE_SHARE,
    LEAST_GAIN,
    PIXELS_FROM,
    bone_lengths,
    bone_squares,
    misfit,
)
from astm_fast.layouts import Layout, is_built_in, is_mediapipe

# The clips' mean direction of the spine, a unit vector each, must reach this along an axis for it to be up.
# A judgement.
_UPRIGHT = 0.5


def find_up(bodies: Sequence[np.ndarray], layout: Layout) -> int | None:
    """The vertical axis of `bodies`, each (T, V, D).

    A layout of the user's own that states the axis is believed, and in a picture it is y. In space it is y
    or z, whichever leads from the hip to the neck: no convention has x point up, so such bodies are lying.
    """
    if layout.up is not None and not is_built_in(layout):
        return layout.up
    if is_mediapipe(layout) or any(body.shape[-1] == 2 for body in bodies):
        return 1
    directions = []
    for body in bodies:
        spines = body[:, layout.neck].mean(axis=1) - body[:, layout.hip].mean(axis=1)
        spine = np.nansum(spines, axis=0, dtype=np.float64)
        if spine.any():
            directions.append(spine / np.linalg.norm(spine))
    if not directions:
        return layout.up
    along = np.abs(np.mean(directions, axis=0))[1:]
    return 1 + int(along.argmax()) if along.max() >= _UPRIGHT else layout.up


def find_units(bodies: Iterable[np.ndarray], layout: Layout) -> Literal["fractions", "pixels"] | None:
    """What x and y of `bodies`, each (T, V, D), measure a picture in, or None if they are no picture's."""
    seen = []
    for body in bodies:
        if body.shape[-1] == 3 and not is_mediapipe(layout):
            return None
        seen.append(body[~np.isnan(body[..., 0])][:, :2])
    if not any(map(len, seen)):
        return None
    places = np.concatenate(seen)
    if (places >= 0).all(axis=1).mean() > INSIDE_SHARE and np.median(places.max(axis=1)) <= 1:
        return "fractions"
    return "pixels" if np.median(np.abs(places)) >= PIXELS_FROM else None


def find_picture(bodies: Sequence[np.ndarray], layout: Layout, picture: Picture | None) -> dict[str, Any]:
    """`Preprocessing.bone_lengths`, `aspect` and `in_fractions`, if x and y of `bodies` are a picture's.

    Unless the `picture` is stated, the aspect is the one under which the bones' lengths differ least from
    clip to clip.
    """
    if not (units := find_units(bodies, layout)):
        return {}
    in_fractions = units == "fractions"
    squares = [bone_squares(np.moveaxis(body, 2, 0)[:, None, None], layout) for body in bodies]
    aspects = np.array([1.0] if not in_fractions else [picture[1] / picture[0]] if picture else ASPECTS)
    lengths = np.ma.masked_equal(bone_lengths(np.concatenate(squares, axis=1), aspects), 0)
    usual = np.ma.median(lengths / lengths.mean(axis=2, keepdims=True), axis=0).filled(0)
    # By clip, its own aspect, and the data's. A clip may come from another picture, at a cost.
    misfits = misfit(lengths.filled(0)[:, :, None], usual) + LEAST_GAIN * (aspects[:, None] != aspects)
    best = misfits.min(axis=1).mean(axis=0).argmin()
    return {
        "bone_lengths": tuple(usual[best].round(4).tolist()),
        "aspect": float(aspects[best]),
        "in_fractions": in_fractions,
    }
