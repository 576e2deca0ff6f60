"""Clips, and writers for the formats that hold them."""

import json

import numpy as np

from astm_fast.layouts import LAYOUTS

COCO = LAYOUTS["coco17"].joints
# A standing person on Human3.6M's 17 joints, in centimetres.
HUMAN36M = np.c_[
    [0, -10, -10, -10, 10, 10, 10, 0, 0, 0, 0, 18, 20, 20, -18, -20, -20],
    [0, 0, 45, 90, 0, 45, 90, -22, -45, -55, -65, -45, -20, 5, -45, -20, 5],
]


def metres(frames=6, joints=20, seed=0):
    return np.random.default_rng(seed).normal((0, 0, 3), 0.4, (frames, joints, 3)).round(4).astype(np.float32)


def pixels(frames=6, joints=17, seed=0):
    """x, y and a confidence."""
    values = np.random.default_rng(seed).uniform((100, 100, 0.1), (300, 1500, 1), (frames, joints, 3))
    return values.round(2).astype(np.float32)


def walkers():
    """Two people, apart, who drift for 12 frames: (2, 12, 17, 2)."""
    return (
        pixels(1)[..., :2] + np.float32([0, 900])[:, None, None, None] + np.float32(range(12))[:, None, None]
    )


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        np.save(path, content)
    elif isinstance(content, bytes):
        path.write_bytes(content)
    else:
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def table(header, rows):
    return "".join(",".join(map(str, row)) + "\n" for row in [header, *rows])


def wide_csv(points, joints=COCO, channels=("x", "y", "score")):
    header = ["frame", *(f"{joint}_{channel}" for joint in joints for channel in channels)]
    return table(header, ([t, *pose.ravel()] for t, pose in enumerate(points)))


def long_csv(points, channels=("X", "Y", "visibility"), first_joint=0):
    rows = [[t, j, *joint] for t, pose in enumerate(points) for j, joint in enumerate(pose, first_joint)]
    return table(["Frame", "LandmarkID", *channels], (row for row in rows if not np.isnan(row).any()))


def pose_frames(points, keys=("x", "y", "score")):
    return [{"keypoints": [dict(zip(keys, it, strict=True)) for it in pose]} for pose in points.tolist()]


def skeleton(frames):
    """NTU's text for frames that each map body ids to poses."""
    lines = [len(frames)]
    for bodies in frames:
        lines.append(len(bodies))
        for body, pose in bodies.items():
            lines += [f"{body} 0 1 1 1 1 0 0.02 -5.7E-05 2", 25]
            lines += [
                " ".join(map(str, joint)) + " 277.4 191.8 NaN NaN -0.2 0.05 0.96 -0.1 2" for joint in pose
            ]
    return "".join(f"{line}\r\n" for line in lines)


def class_folders(root, classes=("sit", "wave"), clips=5, seed=0):
    for c, name in enumerate(classes):
        for i in range(clips):
            write(root / name / f"p{i}_take.npy", metres(4 + i, seed=seed + 100 * c + i))
    return root
