"""Ultralytics YOLO's pose results: `Results.to_json()`, and the label files of `save_txt`."""

from typing import Any

import numpy as np

from astm_fast.data.readers.arrays import as_numbers
from astm_fast.data.readers.json_poses import Pose, with_scores
from astm_fast.data.readers.keys import as_id
from astm_fast.data.readers.raw_clip import RawClip, Rows

# A label line starts with the class and the box.
_LEADING = 5
_COCO_JOINTS = 17
# A line is divided in the less usual way if that puts this share more of its joints in the box; a judgement.
_CLEAR_LEAD = 0.25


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
        len(row) >= _LEADING + 4 and row[0].is_integer() and all(0 <= value <= 1 for value in row[1:_LEADING])
        for row in rows
    )


def read_labels(rows: list[list[float]]) -> RawClip:
    """A line a person: class, box, x y confidence for each joint, the box's confidence, and a track's id.

    The last two are there with `save_conf` and with `track`. A model without confidences writes x y.
    The count of numbers can fit both. Confidences are then the usual reading, unless x y gives 17 joints.
    """
    scored, unscored = ([_split_line(row, channels) for row in rows] for channels in (3, 2))
    is_coco = all(len(pose) == _COCO_JOINTS for pose, _ in unscored)
    usual, other = (unscored, scored) if is_coco else (scored, unscored)
    people = other if _share_in_box(other, rows) > _share_in_box(usual, rows) + _CLEAR_LEAD else usual
    poses, ids = zip(*people, strict=True)
    for number, (pose, row) in enumerate(zip(poses, rows, strict=True), 1):
        if pose.shape != poses[0].shape:
            raise ValueError(f"line {number} has {len(row)} numbers, but line 1 has {len(rows[0])}")
    entries = np.zeros(len(rows), np.int64)
    return RawClip(np.stack(poses), people is scored, rows=Rows(entries, ids=ids), single_frame=True)


def _split_line(row: list[float], channels: int) -> tuple[np.ndarray, str]:
    """A line's pose (V, channels), and its track's id or "". Ids count from 1."""
    values = row[_LEADING:]
    tracked = values[-1].is_integer() and values[-1] >= 1
    extras = len(values) % channels
    # A confidence and an id are as long as a joint. A y of 1 is a joint at the picture's lower edge.
    if channels == 2 and not extras and tracked and len(values) != 2 * _COCO_JOINTS:
        extras = 2
    pose = np.reshape(values[: len(values) - extras], (-1, channels))
    return pose, as_id(values[-1]) if extras and tracked else ""


def _share_in_box(people: list[tuple[np.ndarray, str]], rows: list[list[float]]) -> float:
    """How many of the joints lie in their line's box, or are the 0, 0 of a missing one."""
    inside = [
        (np.abs(pose[:, :2] - row[1:3]) <= np.divide(row[3:_LEADING], 2)).all(axis=1)
        | ~pose[:, :2].any(axis=1)
        for (pose, _), row in zip(people, rows, strict=True)
    ]
    return float(np.concatenate(inside).mean())
