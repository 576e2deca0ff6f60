"""A coco17 figure, in metres with y down, who does exercises whose repetitions are known."""

import numpy as np

_HALF = [
    (0.03, -0.78),
    (0.07, -0.76),
    (0.18, -0.55),
    (0.22, -0.27),
    (0.24, 0),
    (0.1, 0),
    (0.11, 0.43),
    (0.11, 0.85),
]
BODY = np.array([(0, -0.75)] + [(side * x, y) for x, y in _HALF for side in (1, -1)])


def _swing(points, angles, sides):
    """Straight arms turn outwards about the shoulders."""
    for shoulder in sides:
        angle = angles * np.sign(BODY[shoulder, 0])
        for joint, length in ((shoulder + 2, 0.28), (shoulder + 4, 0.55)):
            points[:, joint] += length * np.stack([np.sin(angle), np.cos(angle) - 1], -1)


def perform(name, way_out):
    """Poses (T, 17, 2) for a way out (T,) that is 0 at rest and 1 at the turning point."""
    points = np.repeat(BODY[None], len(way_out), 0)
    if name == "squat":
        points[:, :13, 1] += 0.4 * way_out[:, None]
        points[:, 13:15] += way_out[:, None, None] * [(0.15, 0.1), (-0.15, 0.1)]
    elif name == "hop":
        points[..., 1] -= 0.3 * way_out[:, None]
    else:
        angle, sides = {"jack": (2.8, (5, 6)), "left": (1.8, (5,)), "right": (1.8, (6,))}[name]
        _swing(points, angle * way_out, sides)
    return points


def pulse(frames):
    return np.sin(np.pi * np.arange(frames) / frames) ** 2


def workout(*steps):
    """Poses, and each repetition's frames. A step is a rest's frames, or (exercise, frames or way out)."""
    parts, spans, start = [], [], 0
    for step in steps:
        name, way_out = ("squat", np.zeros(step)) if isinstance(step, int) else step
        parts.append(perform(name, pulse(way_out) if isinstance(way_out, int) else way_out))
        if not isinstance(step, int):
            spans.append((start, start + len(parts[-1])))
        start += len(parts[-1])
    return np.concatenate(parts), spans


def filmed(points, jitter=1.5, seed=0):
    """In pixels, of which the figure is 320 high."""
    noise = np.random.default_rng(seed).normal(0, jitter, points.shape)
    return (200 * points + 500 + noise).astype(np.float32)
