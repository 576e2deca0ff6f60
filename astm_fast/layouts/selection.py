"""Choosing the joints that a model trains on: `--joints body,hands`."""

import difflib
import re
from collections.abc import Sequence
from typing import Any

from astm_fast.layouts.catalogue import LAYOUTS, is_built_in
from astm_fast.layouts.hands_and_face import FACE68, HAND_JOINTS, INDEX_TIPS, hand
from astm_fast.layouts.layout import NUM_TIPS, Layout, Pair
from astm_fast.layouts.names import joint_key

_MESH_POINT = re.compile(r"face_\d+")
# Stricter than difflib's default, since joints' names are much alike; a judgement.
_TYPO_LIKENESS = 0.75


def named_parts(layout: Layout) -> dict[str, list[int]]:
    """The joints of each part that `layout` has. A body's own nose, eyes and wrists belong to the body."""
    keys = layout.joint_keys

    def find(names: Sequence[str]) -> list[int]:
        return [joint for joint, key in enumerate(keys) if key in names]

    left, right = find(hand("left").joints), find(hand("right").joints)
    hands = find(HAND_JOINTS) if set(keys) == set(HAND_JOINTS) else left + right
    face = [joint for joint, key in enumerate(keys) if _MESH_POINT.fullmatch(key)]
    body = sorted(set(range(layout.num_joints)) - {*hands, *face})
    upper_body = [joint for joint in body if layout.upper[joint]]
    parts = {"body": body, "upper_body": upper_body, "hands": hands, "left_hand": left, "right_hand": right}
    return {name: joints for name, joints in (parts | {"face": face}).items() if joints}


def select_joints(layout: Layout, joints: str | None = None) -> Layout:
    """The part of `layout` that `joints` names, in the layout's own order.

    Args:
        joints: parts or single joints, joined by commas; "all"; or the name of a built-in layout.
            None leaves out a face mesh, whose points would outnumber the body's and say little of an action.
    """
    parts = named_parts(layout)
    every = range(layout.num_joints)
    if joints is None:
        mesh = parts.get("face", [])
        if not len(FACE68.joints) <= len(mesh) < layout.num_joints:
            return layout
        return _subset(layout, sorted(set(every) - set(mesh)), "+".join(_whole_parts(layout, "face")))
    if joints.lower() in LAYOUTS:
        return LAYOUTS[joints.lower()]

    words = [word.strip() for word in joints.split(",") if word.strip()]
    choices = {key: [joint] for joint, key in enumerate(layout.joint_keys)} | parts | {"all": [*every]}
    for word in words or [""]:
        if joint_key(word) not in choices:
            nearest = difflib.get_close_matches(joint_key(word), choices, n=1, cutoff=_TYPO_LIKENESS)
            hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
            raise ValueError(
                f"--joints: layout {layout.name} has no part or joint {word!r}{hint}; "
                f"its parts are {', '.join(parts)}"
            )
    kept = sorted({joint for word in words for joint in choices[joint_key(word)]})
    if len(kept) == layout.num_joints:
        return layout
    if len(kept) < 2:
        raise ValueError(f"--joints {joints} leaves one joint, and a skeleton needs two or more")
    only_parts = all(joint_key(word) in parts for word in words)
    return _subset(layout, kept, "+".join(map(joint_key, words)) if only_parts else f"{len(kept)} joints")


def left_out(layout: Layout, selected: Layout) -> str:
    """What `selected` lacks, such as "face (468 joints) of holistic543"; empty if it lacks nothing."""
    kept = set(selected.joint_keys)
    lost = {joint for joint, key in enumerate(layout.joint_keys) if key not in kept}
    parts = named_parts(layout)
    whole = [name for name in _whole_parts(layout) if lost.issuperset(parts[name])]
    phrases = [f"{name} ({len(parts[name])} joints)" for name in whole]
    if others := len(lost) - sum(len(parts[name]) for name in whole):
        phrases.append(f"{others} {'other ' if whole else ''}joint{'s' if others > 1 else ''}")
    return f"{' and '.join(phrases)} of {layout.name}" if phrases else ""


def _whole_parts(layout: Layout, but: str = "") -> list[str]:
    """Those parts that share no joint."""
    return [name for name in named_parts(layout) if name in ("body", "hands", "face") and name != but]


def _subset(layout: Layout, kept: list[int], title: str) -> Layout:
    """A joint whose parent is gone hangs from the nearest ancestor that is kept, or becomes a root."""
    names = tuple(layout.joints[joint] for joint in kept)
    if is_built_in(layout):
        for built_in in LAYOUTS.values():
            if built_in.joints == names:
                return built_in
    place = {joint: i for i, joint in enumerate(kept)}

    def parent_of(joint: int) -> int:
        ancestor = layout.parents[joint]
        while ancestor not in place and layout.parents[ancestor] != ancestor:
            ancestor = layout.parents[ancestor]
        return place.get(ancestor, place[joint])

    def moved(pair: Pair) -> Pair | None:
        return (place[pair[0]], place[pair[1]]) if pair[0] in place and pair[1] in place else None

    parents = [parent_of(joint) for joint in kept]
    roots = [joint for joint, parent in enumerate(parents) if joint == parent]
    neck = moved(layout.neck) or moved(layout.hip) or (roots[0], roots[-1])
    hip = moved(layout.hip) or neck
    description: dict[str, Any] = {
        "name": f"{layout.name}[{title}]",
        "joints": names,
        "parents": parents,
        "centre": moved(layout.centre) or hip,
        "neck": neck,
        "hip": hip,
        "upper": [layout.upper[joint] for joint in kept],
        "hands": [place[joint] for joint in layout.hands if joint in place],
        # A built-in layout's axis is only a fallback, for when no spine shows it.
        "up": None if is_built_in(layout) and neck != hip else layout.up,
    }
    if layout.tips and set(INDEX_TIPS) <= set(names):
        tips = [place[joint] for joint in layout.tips if joint in place]
        description["tips"] = (tips * NUM_TIPS)[:NUM_TIPS]
    mesh = named_parts(layout).get("face", [])
    if not mesh or any(joint in place for joint in mesh):  # else the names give the pairs that a mesh forbade
        description["pairs"] = [pair for pair in map(moved, layout.pairs) if pair]
    subset = Layout.from_dict(description)
    # A mirror would turn a joint that has lost its partner into a joint that is not there.
    paired = {joint for pair in subset.pairs for joint in pair}
    sided = {i for i, name in enumerate(names) if joint_key(name).startswith(("left_", "right_"))}
    return subset if sided <= paired else Layout.from_dict(description | {"pairs": []})
