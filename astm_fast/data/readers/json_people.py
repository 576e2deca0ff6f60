"""The people in one frame of JSON, under whichever keys an estimator or a script has put them."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from astm_fast.data.clip import HOW_TO_CONVERT
from astm_fast.data.readers import mediapipe, openpose, smarthome, ultralytics
from astm_fast.data.readers.arrays import as_numbers
from astm_fast.data.readers.json_poses import Pose, flat_joints, is_joint, read_joints, with_scores
from astm_fast.data.readers.keys import as_id, is_position, plain, with_role
from astm_fast.data.readers.raw_clip import drop_absent, trust_unrated

# Keys as `plain` gives them, the best first. Each may hold one person's joints, or a list of people.
_PEOPLE = ("people", "persons", "instances", "bodies", "poses", "players", "predictions", "detections")
_CONTAINERS = (
    *_PEOPLE,
    *("keypoints", "keypoint", "landmarks", "landmark", "joints", "kpts", "points", "keypoints2d"),
    "skeleton",  # beside the joints, it lists the bones
    *("hands", "handlandmarks", "multihandlandmarks", "poseworldlandmarks", "worldlandmarks", "keypoints3d"),
    *("person", "results", "objects"),
)
# These hold a whole person, so that a `pose` or a `face` beside them is something else.
_WHOLE = {*_PEOPLE, "skeleton", "keypoints"}
_SCORE_LISTS = (
    *("keypointscores", "keypointscore", "scores", "score", "confidences", "confidence", "conf"),
    *("kpscores", "keypointsconf", "keypointsconfidence", "keypointconfidences", "visibility"),
)
_HANDEDNESS = ("handedness", "multihandedness", "handednesses", "hand", "label", "side", "type", "handtype")
# A hand's joints, or its numbers in a flat list.
_HAND_LENGTHS = (21, 42, 63, 84)


def find_people(content: Any) -> list[Pose]:
    """The people in a frame, which is a person, a list of people, or an object that holds either."""
    if isinstance(content, dict):
        return _in_object(content)
    if content is None:
        return []
    if not isinstance(content, list):
        raise ValueError(f"expected people or joints, found {reprlib.repr(content)}")
    if any(isinstance(it, int | float) or is_joint(it) for it in content) and not _are_flat_people(content):
        return _listed(read_joints(content))
    return _join_hands([pose for it in content for pose in find_people(it)])


def is_detection(content: Any) -> bool:
    """Whether this is a person as Ultralytics and MMPose write each of those in one picture."""
    return isinstance(content, dict) and "keypoints" in content and ("box" in content or "bbox" in content)


def _are_flat_people(content: list[Any]) -> bool:
    """A joint has at most five numbers: x, y, z, MediaPipe's visibility and its presence."""
    return all(isinstance(it, list) and len(it) > 5 for it in content)


def _listed(pose: Pose | None) -> list[Pose]:
    return [] if pose is None else [pose]


def _in_object(content: dict[str, Any]) -> list[Pose]:
    people = _by_format(content)
    if len(people) != 1 or people[0].person_id:
        return people
    # An `id` on a frame with a list of people is the frame's own.
    holds_list = any(plain(key) in (*_PEOPLE, "skeleton") for key in content)
    for key in () if holds_list else with_role("person", content):
        if person_id := as_id(content[key]):
            return [people[0]._replace(person_id=person_id)]
    return people


def _by_format(content: dict[str, Any]) -> list[Pose]:
    if openpose.is_person(content):
        return _listed(openpose.read_person(content))
    if smarthome.is_person(content):
        return [smarthome.read_person(content)]
    if ultralytics.is_person(content):
        return _listed(ultralytics.read_person(content))
    keys = {plain(key): key for key in content}
    is_result = keys.keys() & {"imageid", "categoryid"} and not keys.keys() & {"kpscores", "keypointscores"}
    if is_result and isinstance(content.get("keypoints"), list) and is_joint(content["keypoints"]):
        values = flat_joints(content, "keypoints", 3)  # COCO's results, which AlphaPose writes too
        return [Pose(values, scored=True)]

    parts = {part: key for key in content if (part := mediapipe.part_of(key))}
    parts = {part: key for part, key in parts.items() if isinstance(content[key], list | dict | None)}
    if parts.keys() - {"pose"} and not keys.keys() & _WHOLE:
        return _listed(_from_parts({part: find_people(content[key]) for part, key in parts.items()}))
    held = [
        keys[it] for it in _CONTAINERS if it in keys and isinstance(content[keys[it]], list | dict | None)
    ]
    if "pose" in parts and (not keys.keys() & _WHOLE or _has_keypoints(content[parts["pose"]])):
        held.insert(0, parts["pose"])
    if held:
        people = find_people(content[held[0]])
        people = _with_listed_scores(people, content, keys)
        if len(people) == 1 and people[0].values.ndim == 2 and "presence" in content:
            presence = as_numbers(content["presence"], "`presence`")
            if presence.shape == people[0].values.shape[:1]:
                drop_absent(people[0].values, presence, bool(people[0].scored))
        people = _with_sides(people, content, keys)
        if len(held) > 1 and "pose" in parts and (hands := [it for it in held if "hand" in plain(it)]):
            sides = _with_sides(find_people(content[hands[0]]), content, keys)
            if any(hand.layout is None for hand in sides):
                raise ValueError(f"`{hands[0]}` does not say which hand is the left.{HOW_TO_CONVERT}")
            return _listed(_from_parts({"pose": people, "left": [], "right": []}, sides))
        return people

    joints = {name: it for name, it in content.items() if is_joint(it) and is_position(name)}
    if len(joints) > 1 and all(isinstance(it, dict) or len(it) <= 4 for it in joints.values()):
        return _listed(read_joints(joints))
    nested = {key: it for key, it in content.items() if isinstance(it, list | dict)}
    if not nested and (not content or with_role("frame", content) or with_role("time", content)):
        return []
    if nested and all(key[-1:].isdecimal() for key in nested):  # such as `person_0`
        return [
            it._replace(person_id=as_id(key)) for key, value in nested.items() for it in find_people(value)
        ]
    raise ValueError(f"expected `keypoints`, found {reprlib.repr(list(content))}.{HOW_TO_CONVERT}")


def _has_keypoints(pose: Any) -> bool:
    """ml5.js keeps PoseNet's joints under `pose`, beside a `skeleton` of the bones that it draws."""
    return isinstance(pose, dict) and "keypoints" in pose


def _with_listed_scores(people: list[Pose], content: dict[str, Any], keys: dict[str, str]) -> list[Pose]:
    """Confidences in a list beside the joints, as MMPose's `keypoint_scores`."""
    key = next((keys[it] for it in _SCORE_LISTS if isinstance(content.get(keys.get(it, "")), list)), None)
    if key is None or not people or people[0].scored or not content[key]:
        return people
    lists = content[key] if isinstance(content[key][0], list) and len(content[key]) == len(people) else None
    if lists is None and len(content[key]) == len(people):  # a score for each person
        return people
    if lists is None and len(people) > 1:
        raise ValueError(f"there are {len(people)} people, but `{key}` has {len(content[key])} entries")
    return [with_scores(pose, it, key) for pose, it in zip(people, lists or [content[key]], strict=True)]


def _with_sides(people: list[Pose], content: dict[str, Any], keys: dict[str, str]) -> list[Pose]:
    """Hands that the frame calls left and right, as one person."""
    if not people or any(len(it.values) not in _HAND_LENGTHS or it.layout for it in people):
        return people
    for key in (keys[it] for it in _HANDEDNESS if it in keys):
        sides = [side for text in _texts(content[key]) if (side := text.lower()) in ("left", "right")]
        sides = sides[:: max(len(sides) // len(people), 1)]  # a category has its name twice
        if len(sides) == len(people):
            hands = [_from_parts({side: [hand]}) for side, hand in zip(sides, people, strict=True)]
            return _join_hands([hand for hand in hands if hand])
    return people


def _texts(value: Any) -> list[str]:
    if isinstance(value, list | dict):
        return [text for it in (value.values() if isinstance(value, dict) else value) for text in _texts(it)]
    return [value] if isinstance(value, str) else []


def _join_hands(people: list[Pose]) -> list[Pose]:
    """A left and a right hand are one person. Two hands that are called alike stay two."""
    if len(people) != 2 or any(it.layout is None or it.layout.name != "hands42" for it in people):
        return people
    first, second = (it.values for it in people)
    if first.shape != second.shape or (~np.isnan(first) & ~np.isnan(second)).any():
        return people
    return [people[0]._replace(values=np.where(np.isnan(first), second, first), person_id="")]


def _from_parts(parts: dict[str, list[Pose]], hands: list[Pose] | None = None) -> Pose | None:
    """MediaPipe's parts as one person, on the smallest layout that has room for every listed part."""
    placed = [(list(map(str, hand.joints or ())), hand) for hand in hands or ()]
    for part, people in parts.items():
        if len(people) > 1:
            raise ValueError(f"there are {len(people)} of the {part} part, and nothing says whose they are")
        placed += [_name_landmarks(part, pose) for pose in people]
    if not placed:
        return None
    expected = [mediapipe.JOINTS[part][0] for part in parts]
    layout = mediapipe.smallest_layout([*expected, *(name for names, _ in placed for name in names)])
    scored = any(pose.scored for _, pose in placed)
    dims = min(pose.values.shape[1] - bool(pose.scored) for _, pose in placed)
    values = np.full((layout.num_joints, dims + scored), np.nan)
    place = {name: i for i, name in enumerate(layout.joints)}
    for names, pose in placed:
        rows = [place[name] for name in names]
        values[rows, :dims] = pose.values[:, :dims]
        if pose.scored:
            values[rows, -1] = pose.values[:, -1]
    return Pose(trust_unrated(values) if scored else values, scored, layout.joints, layout)


def _name_landmarks(part: str, pose: Pose) -> tuple[list[str], Pose]:
    """A part's joints by name. MediaPipe's channels are x, y, z, visibility and presence."""
    sizes = (468, 478) if part == "face" else (len(mediapipe.JOINTS[part]),)
    if pose.values.ndim == 1 and (fitting := [it for it in sizes if not len(pose.values) % it]):
        pose = pose._replace(values=pose.values.reshape(fitting[0], -1))
    landmarks: Sequence[int | str]
    if pose.joints:
        landmarks = pose.joints
    elif pose.values.ndim == 2 and len(pose.values) in sizes:
        landmarks = range(len(pose.values))
    else:
        raise ValueError(
            f"its {part} part has {len(pose.values)} entries, where MediaPipe's has {sizes[0]}."
            + HOW_TO_CONVERT
        )
    if pose.scored is None:
        if pose.values.shape[1] == 5:
            drop_absent(pose.values[:, :4], pose.values[:, 4], scored=True)
        pose = pose._replace(values=pose.values[:, :4], scored=pose.values.shape[1] > 3)
    return [mediapipe.joint_name(part, it) for it in landmarks], pose
