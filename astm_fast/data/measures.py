"""What training clips say about the camera that took them."""

from collections.abc import Sequence

import numpy as np

from astm_fast.layouts import LAYOUTS, Layout

# The clips' mean direction of the spine, a unit vector each, must reach this along an axis for it to be up.
_UPRIGHT = 0.5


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
