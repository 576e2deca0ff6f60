"""Ultralytics YOLO's pose results: `Results.to_json()`, and the label files of `save_txt`."""

from typing import Any

import numpy as np

from astm_fast.data.readers.arrays import as_numbers
from astm_fast.data.readers.json_poses import Pose, with_scores
from astm_fast.data.readers.keys import as_id
from astm_fast.data.readers.raw_clip import RawClip, Rows

# A label line starts with the class and the box.
_LEADING = 5


def is_person(content: dict[str, Any]) -> bool:
    keypoints = content.get("keypoints")
    return isinstance(keypoints, dict) and isinstance(keypoints.get("x"), list)


def read_person(person: dict[str, Any]) -> Pose | None:
    """`keypoints` has a list for each channel."""
    keypoints = person["keypoints"]
    values = as_numbers([keypoints.get(axis) for axis in "xyz" if axis in keypoints], "the keypoints")
    if not values.size:
        return None
    pose = Pose(values.reshape(len(values), -1).T, scored=False)
    score = next(
        (key for key in ("visible", "visibility", "score", "confidence", "conf") if key in keypoints), ""
    )
    return with_scores(pose, keypoints[score], score) if score else pose


def are_labels(rows: list[list[float]]) -> bool:
    """Whether each line starts with a class number and a box in fractions of the picture."""
    return all(
        len(row) >= _LEADING + 4 and row[0].is_integer() and all(0 <= it <= 1 for it in row[1:_LEADING])
        for row in rows
    )


def read_labels(rows: list[list[float]]) -> RawClip:
    """A line a person: class, box, x y confidence for each joint, the box's confidence, and a track's id.

    The last two are there with `save_conf` and with `track`. A model without confidences writes x y.
    """
    poses, ids = [], []
    for number, row in enumerate(rows, 1):
        values = row[_LEADING:]
        extras = values[len(values) - len(values) % 3 :]
        poses.append(np.reshape(values[: len(values) - len(extras)], (-1, 3)))
        tracked = bool(extras) and extras[-1].is_integer() and extras[-1] >= 1
        ids.append(as_id(extras[-1]) if tracked else "")
        if poses[-1].shape != poses[0].shape:
            raise ValueError(f"line {number} has {len(row)} numbers, but line 1 has {len(rows[0])}")
    scored = True
    points = np.stack(poses)
    # 17 joints without confidences come to 34 numbers, and up to two more.
    if all(len(row) - _LEADING in (34, 35) for row in rows):
        points, scored = np.array([row[_LEADING : _LEADING + 34] for row in rows]).reshape(-1, 17, 2), False
        ids = [as_id(row[-1]) if len(row) > _LEADING + 34 and row[-1].is_integer() else "" for row in rows]
    return RawClip(points, scored, rows=Rows(np.zeros(len(rows), np.int64), ids=ids), single_frame=True)
