"""Synthetic clips and recordings for the demo and for tests: a `kinect20` puppet, animated by formulas."""

from collections.abc import Callable, Mapping

import numpy as np

from astm_fast.data.actions import Action
from astm_fast.data.clip import Clip
from astm_fast.data.store import ClipStore
from astm_fast.layouts import LAYOUTS

_LAYOUT = LAYOUTS["kinect20"]
_FRAME_RATE = 30
# In a recording, an action takes so long to set in, and to fade.
_EASING_FRAMES = 6

# The puppet stands with y up and faces +z. Each joint: the joint it hangs from, and its offset in metres.
_LEFT_SIDE = {
    "shoulder": ("shoulder_centre", (0.19, -0.04, 0)),
    "elbow": ("shoulder", (0, -0.29, 0)),
    "wrist": ("elbow", (0, -0.25, 0)),
    "hand": ("wrist", (0, -0.08, 0)),
    "hip": ("hip_centre", (0.09, -0.06, 0)),
    "knee": ("hip", (0, -0.43, 0)),
    "ankle": ("knee", (0, -0.41, 0)),
    "foot": ("ankle", (0, -0.05, 0.12)),
}
_RIG = {
    "spine": ("hip_centre", (0, 0.2, 0)),
    "shoulder_centre": ("spine", (0, 0.3, 0)),
    "head": ("shoulder_centre", (0, 0.2, 0)),
} | {
    f"{side}_{joint}": (f"{side}_{parent}" if parent in _LEFT_SIDE else parent, (sign * x, y, z))
    for side, sign in (("left", 1), ("right", -1))
    for joint, (parent, (x, y, z)) in _LEFT_SIDE.items()
}

# A pose turns joints by (forward, outward) angles in radians, which move everything that hangs from them.
Angle = np.ndarray | float
Pose = Mapping[str, tuple[Angle, Angle]]


def _both(**joints: tuple[Angle, Angle]) -> Pose:
    return {f"{side}_{joint}": turn for joint, turn in joints.items() for side in ("left", "right")}


def _walk(swing: np.ndarray, _: np.ndarray) -> Pose:
    return {
        "left_hip": (0.5 * swing, 0),
        "right_hip": (-0.5 * swing, 0),
        "left_knee": (-0.35 + 0.3 * swing, 0),
        "right_knee": (-0.35 - 0.3 * swing, 0),
        "left_shoulder": (-0.5 * swing, 0.1),
        "right_shoulder": (0.5 * swing, 0.1),
    }


# Each action maps two periodic signals, a swing from -1 to 1 and a pulse from 0 to 1, to a pose.
_ACTIONS: dict[str, Callable[[np.ndarray, np.ndarray], Pose]] = {
    "bow": lambda _, pulse: {"spine": (-1.2 * pulse, 0), **_both(shoulder=(0.8 * pulse, 0.1))},
    "clap": lambda swing, _: _both(shoulder=(1.0, 0.2 + 0.5 * swing), elbow=(0.7, -0.6)),
    "jumping jack": lambda _, pulse: _both(shoulder=(0, 0.2 + 2.6 * pulse), hip=(0, 0.4 * pulse)),
    "kick": lambda _, pulse: {
        "right_hip": (1.4 * pulse, 0),
        "right_knee": (-3 * pulse * (1 - pulse), 0),
        **_both(shoulder=(0.2, 0.4), elbow=(1.0, 0)),
    },
    "punch": lambda _, pulse: {
        "left_shoulder": (0.4 + 1.1 * pulse, 0),
        "left_elbow": (2.1 * (1 - pulse), 0),
        "right_shoulder": (1.5 - 1.1 * pulse, 0),
        "right_elbow": (2.1 * pulse, 0),
    },
    "squat": lambda _, pulse: {
        "spine": (-0.5 * pulse, 0),
        **_both(
            hip=(1.4 * pulse, 0.1), knee=(-2 * pulse, 0), ankle=(0.6 * pulse, 0), shoulder=(1.8 * pulse, 0)
        ),
    },
    "walk": _walk,
    "wave": lambda swing, _: {"right_shoulder": (0, 1.7), "right_elbow": (0, 1.2 + 0.6 * swing)},
}


def synthetic_clips(seed: int = 0, train: int = 32, test: int = 12) -> ClipStore:
    """A `ClipStore` of a 3D puppet who does eight actions. Build, pace, vigour and viewpoint vary.

    Args:
        seed: draws the clips.
        train, test: the clips of each action in those splits.

    Example:
        >>> synthetic_clips(train=2, test=1)
        <ClipStore: 24 clips, 8 classes, layout kinect20>
    """
    rng = np.random.default_rng(seed)
    clips = [
        Clip(_animate(action, rng)[None], _LAYOUT, name=f"synthetic/{action}/{take:03}", label=action)
        for take in range(train + test)
        for action in _ACTIONS
    ]
    cut = train * len(_ACTIONS)
    return ClipStore.from_clips(clips, splits={"train": range(cut), "test": range(cut, len(clips))})


def synthetic_recordings(seed: int = 0, train: int = 8, test: int = 2) -> ClipStore:
    """A `ClipStore` of uncut recordings, in each of which the puppet does all eight actions, with pauses.

    Args:
        seed: draws the recordings.
        train, test: the recordings in those splits.

    Example:
        >>> store = synthetic_recordings(train=1, test=1)
        >>> len(store), store[0].fps, len(store.annotations[0].actions)
        (2, 30.0, 8)
    """
    rng = np.random.default_rng(seed)
    takes = [_record(rng) for _ in range(train + test)]
    clips = [
        Clip(points[None], _LAYOUT, name=f"synthetic/{take:03}", fps=_FRAME_RATE)
        for take, (points, _) in enumerate(takes)
    ]
    splits = {"train": range(train), "test": range(train, len(clips))}
    return ClipStore.from_clips(clips, splits=splits, actions=[actions for _, actions in takes])


def _record(rng: np.random.Generator) -> tuple[np.ndarray, list[Action]]:
    actions, end = [], 0
    for label in rng.permutation(list(_ACTIONS)).tolist():
        start = end + int(rng.integers(15, 50))
        end = start + int(rng.integers(40, 80))
        actions.append(Action(start, end, label))
    frames = np.arange(end + rng.integers(15, 50))
    seconds = frames / _FRAME_RATE

    angles = {joint: np.zeros((2, len(frames))) for joint in _RIG}
    speed = np.zeros(len(frames))
    for start, end, label in actions:
        eased = (np.minimum(frames - start + 1, end - frames) / _EASING_FRAMES).clip(0, 1)
        pose, rate = _perform(label, seconds, rng)
        for joint, (forward, outward) in pose.items():
            angles[joint] += [eased * forward, eased * outward]
        if label == "walk":
            speed = eased * rate
    pose = {joint: (forward, outward) for joint, (forward, outward) in angles.items()}
    return _move(pose, seconds, rng, speed.cumsum() / _FRAME_RATE, planted=True), actions


def _animate(action: str, rng: np.random.Generator) -> np.ndarray:
    seconds = np.arange(rng.integers(40, 80)) / _FRAME_RATE
    pose, rate = _perform(action, seconds, rng)
    walks = action == "walk"
    return _move(pose, seconds, rng, rate * seconds if walks else np.zeros_like(seconds), planted=not walks)


def _perform(action: str, seconds: np.ndarray, rng: np.random.Generator) -> tuple[Pose, float]:
    """The action's pose at these times, and its cycles a second."""
    rate = rng.uniform(1.4, 2.2) if action in ("clap", "wave") else rng.uniform(0.6, 1.1)
    swing = np.sin(2 * np.pi * (rate * seconds + rng.random()))
    return _ACTIONS[action](swing, (1 + swing) / 2), rate


def _move(
    pose: Pose, seconds: np.ndarray, rng: np.random.Generator, walked: np.ndarray, planted: bool
) -> np.ndarray:
    """The points (T, V, 3) of someone who has `walked` (T,) metres. `planted` feet carry the hips."""
    vigour, height = rng.uniform(0.75, 1.1), rng.uniform(0.85, 1.15)

    position = {"hip_centre": np.zeros((len(seconds), 3))}
    facing = _rotation(1, np.full(len(seconds), rng.uniform(-0.8, 0.8)))
    turn = {"hip_centre": facing}
    for joint, (parent, offset) in _RIG.items():
        position[joint] = position[parent] + turn[parent] @ offset * height
        sway = rng.normal(0, 0.05, (2, 1)) * (1 + np.sin(rng.uniform(1, 4) * seconds))
        forward, outward = (vigour * a + b for a, b in zip(pose.get(joint, (0, 0)), sway, strict=True))
        outward = -outward if joint.startswith("right") else outward
        turn[joint] = turn[parent] @ _rotation(0, -forward) @ _rotation(2, outward)

    points = np.stack([position[joint] for joint in _LAYOUT.joints], axis=1)
    points[..., 1] -= points[..., 1].min(axis=1, keepdims=True)  # the lowest joint is on the floor
    points += (walked[:, None] * facing[:, :, 2])[:, None]
    if planted:
        points[..., ::2] -= (
            position["left_ankle"][:, None, ::2] / 2 + position["right_ankle"][:, None, ::2] / 2
        )
    place = (rng.uniform(-1, 1), -1, rng.uniform(2, 4))
    return (points + place + rng.normal(0, 0.008, points.shape)).astype(np.float32)


def _rotation(axis: int, angles: np.ndarray) -> np.ndarray:
    i, j = (axis + 1) % 3, (axis + 2) % 3
    matrices = np.zeros((len(angles), 3, 3))
    matrices[:, axis, axis] = 1
    matrices[:, i, i] = matrices[:, j, j] = np.cos(angles)
    matrices[:, j, i] = np.sin(angles)
    matrices[:, i, j] = -np.sin(angles)
    return matrices
