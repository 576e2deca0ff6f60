"""Our own keypoint file: an `.npz` that states all that a `Clip` holds, so that nothing is guessed.

It has `points` (M, T, V, C), a JSON text `astm_fast` that describes them, and perhaps the arrays
`frame_numbers`, `times`, `person_ids` and `frame_labels`. The last two hold indices into the description's
lists of the same names.
"""

import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from astm_fast.data.clip import Clip, check_points_shape
from astm_fast.data.readers.raw_clip import RawClip
from astm_fast.data.readers.timing import frame_rate, index_times
from astm_fast.files import write_atomically
from astm_fast.layouts import Layout

DESCRIPTION = "astm_fast"
FORMAT_VERSION = 1
_BY_FRAME = {"frame_numbers": np.int64, "times": np.float64}
_BY_PERSON = ("person_ids", "frame_labels")


def save_clip(path: str | os.PathLike[str], clip: Clip) -> None:
    """Write a keypoint file, from which `read_clip` gives the clip back with its layout, rate and label.

    Args:
        path: a name that ends in `.npz`; any other is a `ValueError`.
        clip: what to write. Its `name` becomes the file's.

    Example:
        >>> from astm_fast.data import as_clip, read_clip
        >>> save_clip("squats.npz", as_clip(np.load("squats.npy"), layout="coco17", fps=25))
        >>> read_clip("squats.npz").fps
        25.0
    """
    path = Path(path)
    if path.suffix.lower() != ".npz":
        raise ValueError(f"{path}: the name must end in .npz")
    description: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "layout": clip.layout and clip.layout.to_dict(),
        "joints": clip.joints,
        "scored": bool(clip.scored),
        "label": clip.label,
        "fps": clip.fps and float(clip.fps),
        "picture": clip.picture and [int(side) for side in clip.picture],
        "estimator": clip.estimator,
    }
    arrays: dict[str, Any] = {"points": np.asarray(clip.points, np.float32)}
    for key, dtype in _BY_FRAME.items():
        if (values := getattr(clip, key)) is not None:
            arrays[key] = np.asarray(values, dtype)
    for key in _BY_PERSON:
        if (values := getattr(clip, key)) is not None:
            names, indices = np.unique(np.asarray(values, str), return_inverse=True)
            description[key], arrays[key] = names.tolist(), indices.reshape(np.shape(values))
    arrays[DESCRIPTION] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    file = io.BytesIO()
    np.savez(file, **arrays)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, file.getvalue())


def read_keypoint_file(arrays: Mapping[str, np.ndarray]) -> RawClip:
    try:
        return _read(arrays, json.loads(arrays[DESCRIPTION].tobytes()))
    except (KeyError, TypeError, IndexError, AttributeError, json.JSONDecodeError) as error:
        raise ValueError(f"the file is damaged ({error!r})") from None


def _read(arrays: Mapping[str, np.ndarray], description: dict[str, Any]) -> RawClip:
    if description["format_version"] > FORMAT_VERSION:
        raise ValueError(f"its format version {description['format_version']} needs a newer astm-fast")
    facts: dict[str, Any] = {
        key: arrays[key].astype(dtype) for key, dtype in _BY_FRAME.items() if key in arrays
    }
    facts |= {key: np.array(description[key], object)[arrays[key]] for key in _BY_PERSON if key in arrays}
    points = arrays["points"]
    layout = description["layout"] and Layout.from_dict(description["layout"])
    fits = points.ndim == 4 and (not layout or layout.num_joints == points.shape[2])
    shapes = dict.fromkeys(_BY_FRAME, points.shape[1:2]) | dict.fromkeys(_BY_PERSON, points.shape[:2])
    if not fits or any(values.shape != shapes[key] for key, values in facts.items()):
        raise ValueError("its arrays do not fit each other")
    if "times" in facts:
        points = _open_pauses(points, facts)
    facts["fps"], facts["estimator"] = description["fps"], description["estimator"]
    facts["picture"] = description["picture"] and tuple(description["picture"])
    if facts["fps"] is None and "times" in facts:
        facts["fps"] = frame_rate(facts["times"], np.arange(points.shape[1]))
    joints = layout.joints if layout and layout.named else description["joints"]
    scored, label = bool(description["scored"]), description["label"]
    return RawClip(points, scored, joints, label, layout=layout, centred=True, facts=facts)


def _open_pauses(points: np.ndarray, facts: dict[str, Any]) -> np.ndarray:
    """Put empty frames where the times pause, into the points and into `facts`."""
    frames = index_times(facts["times"])
    if not len(frames) or frames[-1] == len(frames) - 1:
        return points
    people, length = len(points), int(frames[-1]) + 1
    check_points_shape((people, length, *points.shape[2:]))
    for key in _BY_FRAME.keys() & facts.keys():
        facts[key] = np.interp(np.arange(length), frames, facts[key]).astype(_BY_FRAME[key])
    for key in facts.keys() & _BY_PERSON:
        names, facts[key] = facts[key], np.full((people, length), "", object)
        facts[key][:, frames] = names
    spread = np.full((people, length, *points.shape[2:]), np.nan, np.float32)
    spread[:, frames] = points
    return spread
