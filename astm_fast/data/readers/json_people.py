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
# No joint has more numbers than MediaPipe's: x, y, z, visibility and presence.
_LANDMARK_VALUES = 5


def find_people(content: Any) -> list[Pose]:
    """The people in a frame, which is a person, a list of people, or an object that holds either."""
    if isinstance(content, dict):
        return _in_object(content)
    if content is None:
        return []
    if not isinstance(content, list):
        raise ValueError(f"expected people or joints, found {reprlib.repr(content)}")
    are_flat_people = all(isinstance(entry, list) and len(entry) > _LANDMARK_VALUES for entry in content)
    if not are_flat_people and any(isinstance(entry, int | float) or is_joint(entry) for entry in content):
        return _listed(read_joints(content))
    return _join_hands([pose for entry in content for pose in find_people(entry)])


def is_detection(content: Any) -> bool:
    """Whether this is a person as Ultralytics and MMPose write each of those in one picture."""
    return isinstance(content, dict) and "keypoints" in content and ("box" in content or "bbox" in content)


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

    holders = {name: key for name, key in keys.items() if isinstance(content[key], list | dict | None)}
    parts = {part: key for key in holders.values() if (part := mediapipe.part_of(key))}
    if parts.keys() - {"pose"} and not keys.keys() & _WHOLE:
        return _listed(_from_parts({part: find_people(content[key]) for part, key in parts.items()}))
    held = [holders[name] for name in _CONTAINERS if name in holders]
    # ml5.js keeps PoseNet's `keypoints` under `pose`, beside a `skeleton` of the bones that it draws.
    if "pose" in parts and (not keys.keys() & _WHOLE or "keypoints" in (content[parts["pose"]] or ())):
        held.insert(0, parts["pose"])
    if held:
        lists = {name: content[key] for name, key in holders.items() if isinstance(content[key], list)}
        people = _with_sides(_with_ratings(find_people(content[held[0]]), lists, keys), content, keys)
        if "pose" in parts and (hands := [key for key in held[1:] if "hand" in plain(key)]):
            sides = _with_sides(find_people(content[hands[0]]), content, keys)
            if any(hand.layout is None for hand in sides):
                raise ValueError(f"`{hands[0]}` does not say which hand is the left.{HOW_TO_CONVERT}")
            return _listed(_from_parts({"pose": people, "left": [], "right": []}, sides))
        return people

    joints = {name: value for name, value in content.items() if is_joint(value) and is_position(name)}
    if len(joints) > 1 and all(isinstance(joint, dict) or len(joint) <= 4 for joint in joints.values()):
        return _listed(read_joints(joints))
    nested = {key: value for key, value in content.items() if isinstance(value, list | dict)}
    if not nested and (not content or with_role("frame", content) or with_role("time", content)):
        return []
    if nested and all(key[-1:].isdecimal() for key in nested):  # such as `person_0`
        return [pose._replace(person_id=as_id(key)) for key in nested for pose in find_people(nested[key])]
    raise ValueError(f"expected `keypoints`, found {reprlib.repr(list(content))}.{HOW_TO_CONVERT}")


def _with_ratings(people: list[Pose], lists: dict[str, list[Any]], keys: dict[str, str]) -> list[Pose]:
    """Confidences in a list beside the joints, as MMPose's `keypoint_scores`, and likewise `presence`."""
    name = next((name for name in _SCORE_LISTS if name in lists), "")
    if (scores := lists.get(name)) and people and not people[0].scored:
        if len(scores) != len(people) > 1:
            raise ValueError(f"there are {len(people)} people, but `{keys[name]}` has {len(scores)} entries")
        scores = scores if len(scores) == len(people) else [scores]
        if isinstance(scores[0], list):  # and not one score for each person
            people = [with_scores(pose, own, keys[name]) for pose, own in zip(people, scores, strict=True)]
    if "presence" in lists and len(people) == 1 and people[0].values.shape[:-1] == (len(lists["presence"]),):
        presence = as_numbers(lists["presence"], "`presence`").reshape(len(people[0].values))
        drop_absent(people[0].values, presence, bool(people[0].scored))
    return people


def _with_sides(people: list[Pose], content: dict[str, Any], keys: dict[str, str]) -> list[Pose]:
    """Hands that the frame calls left and right, as one person."""
    if not people or any(len(pose.values) not in _HAND_LENGTHS or pose.layout for pose in people):
        return people
    for key in (keys[name] for name in _HANDEDNESS if name in keys):
        sides = [side for text in _texts(content[key]) if (side := text.lower()) in ("left", "right")]
        sides = sides[:: max(len(sides) // len(people), 1)]  # a category has its name twice
        if len(sides) == len(people):
            hands = [_from_parts({side: [hand]}) for side, hand in zip(sides, people, strict=True)]
            return _join_hands([hand for hand in hands if hand])
    return people


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    return [text for item in value for text in _texts(item)] if isinstance(value, list) else [str(value)]


def _join_hands(people: list[Pose]) -> list[Pose]:
    """A left and a right hand are one person. Two hands that are called alike stay two."""
    if len(people) != 2 or any(pose.layout is None or pose.layout.name != "hands42" for pose in people):
        return people
    first, second = (pose.values for pose in people)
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
    if pose.values.ndim == 1 and (fitting := [size for size in sizes if not len(pose.values) % size]):
        pose = pose._replace(values=pose.values.reshape(fitting[0], -1))
    landmarks: Sequence[int | str]
    if pose.joints:
        landmarks = pose.joints
    elif pose.values.ndim == 2 and len(pose.values) in sizes:
        landmarks = range(len(pose.values))
    else:
        found = f"its {part} part has {len(pose.values)} entries"
        raise ValueError(f"{found}, where MediaPipe's has {sizes[0]}.{HOW_TO_CONVERT}")
    if pose.scored is None:
        if pose.values.shape[1] == _LANDMARK_VALUES:
            drop_absent(pose.values[:, :4], pose.values[:, 4], scored=True)
        pose = pose._replace(values=pose.values[:, :4], scored=pose.values.shape[1] > 3)
    return [mediapipe.joint_name(part, landmark) for landmark in landmarks], pose
