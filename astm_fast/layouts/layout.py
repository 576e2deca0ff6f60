"""The `Layout` of a skeleton, and how one is built from a description."""

from __future__ import annotations

import difflib
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from astm_fast.layouts.names import joint_key

MAX_JOINTS = 1024
NUM_TIPS = 5
_HAND_PARTS = {"wrist", "hand", "thumb", "pinky", "finger"}

Pair = tuple[int, int]


@dataclass(frozen=True)
class Layout:
    """A skeleton. Get one from `get_layout` or `Layout.from_dict`; its name plays no part in equality.

    Attributes:
        joints, parents: each joint's name, and the index of the one that it hangs from. A root has its own.
        num_joints: V.
        centre, neck, hip: each the midpoint of two joints, which may be the same joint twice.
        upper: for each joint, whether it belongs to the neck (head and arms) or to the hip.
        pairs: the (left, right) joints that mirroring swaps.
        up: the vertical axis, of either sign, when it is known.
        tips: the joints that the `reach` stream measures from, or None to have them chosen.

    Methods:
        adjacency(): the graph (3, V, V), indexed [source, target]: self, parent to child, child to parent.
        from_dict(description): a layout from these keys, of which only `parents` is required. The rest
            follows from the joints' names. `to_dict` is the reverse.

    Example:
        >>> arms = Layout.from_dict({"joints": ["neck", "left_wrist", "right_wrist"], "parents": [0, 0, 0]})
        >>> arms.pairs, arms.adjacency().shape
        (((1, 2),), (3, 3, 3))
    """

    name: str = field(compare=False)
    joints: tuple[str, ...]
    parents: tuple[int, ...]
    centre: Pair
    neck: Pair
    hip: Pair
    upper: tuple[bool, ...]
    pairs: tuple[Pair, ...]
    hands: tuple[int, ...]
    up: int | None
    tips: tuple[int, ...] | None = None

    @property
    def num_joints(self) -> int:
        return len(self.parents)

    @property
    def named(self) -> bool:
        """Whether the joints have names of their own, rather than numbers."""
        return self.joints != _numbered(self.num_joints)

    @property
    def joint_keys(self) -> list[str]:
        """The joints' names in the form in which they are compared; see `joint_key`."""
        return [joint_key(name) for name in self.joints]

    def adjacency(self) -> np.ndarray:
        """The physical graph (3, V, V), indexed [source, target]: self, parent to child, child to parent."""
        size = self.num_joints
        outward = np.zeros((size, size))
        outward[self.parents, range(size)] = 1
        np.fill_diagonal(outward, 0)
        graph = np.stack([np.eye(size), outward, outward.T])
        return graph / np.maximum(graph.sum(axis=1, keepdims=True), 1)

    def to_dict(self) -> dict[str, Any]:
        """A description in JSON's types, which `from_dict` turns back into this layout."""
        description = {entry.name: _without_tuples(getattr(self, entry.name)) for entry in fields(self)}
        if self.tips is None:
            del description["tips"]
        return description

    @classmethod
    def from_dict(cls, description: Mapping[str, Any]) -> Layout:
        """Build a layout. Only `parents` is required; the rest follows from the joints' names, if any."""
        given = {"centre" if key == "center" else key: value for key, value in description.items()}
        known = [entry.name for entry in fields(cls)]
        for key in given:
            if key not in known:
                nearest = difflib.get_close_matches(str(key).lower(), known, n=1)
                hint = f"did you mean {nearest[0]!r}?" if nearest else f"the keys are {', '.join(known)}"
                raise ValueError(f"unknown layout key {key!r}; {hint}")
        given = {key: value for key, value in given.items() if value is not None}
        if "parents" not in given:
            raise ValueError("a layout needs `parents`: for each joint, the index of its parent")

        listed = as_list(given["parents"], "parents")
        if not 1 <= len(listed) <= MAX_JOINTS:
            raise ValueError(f"a layout has 1 to {MAX_JOINTS} joints, not {len(listed)}")
        joints = _Joints(as_list(given.get("joints", _numbered(len(listed))), "joints"), len(listed))
        parents = tuple(i if p in (-1, "-1") else joints.index(p, "parents") for i, p in enumerate(listed))
        root = _first_root(parents)

        def landmark(key: str, default: Pair) -> Pair:
            return joints.pair(given[key], key) if key in given else default

        hip = landmark("hip", joints.middle("hip_centre", sides="hip") or (root, root))
        neck = landmark("neck", joints.middle("shoulder_centre", "neck", sides="shoulder") or (root, root))
        upper = as_list(given["upper"], "upper") if "upper" in given else _upper_body(parents, neck, hip)
        if len(upper) != len(parents) or any(flag not in (True, False) for flag in upper):
            raise ValueError(f"`upper` needs true or false for each of the {len(parents)} joints")
        pairs = as_list(given.get("pairs", joints.mirrored()), "pairs")
        hands = as_list(given.get("hands", joints.hands(parents)), "hands")
        tips = tuple(joints.index(joint, "tips") for joint in as_list(given.get("tips", ()), "tips"))
        if len(tips) not in (0, NUM_TIPS):
            raise ValueError(f"`tips` needs {NUM_TIPS} joints, not {len(tips)}")
        return cls(
            name=str(given.get("name", f"custom{len(parents)}")),
            joints=joints.names,
            parents=parents,
            centre=landmark("centre", joints.middle("spine") or hip),
            neck=neck,
            hip=hip,
            upper=tuple(map(bool, upper)),
            pairs=tuple(joints.pair(pair, "pairs", single=False) for pair in pairs),
            hands=tuple(joints.index(joint, "hands") for joint in hands),
            up=_axis(given["up"]) if "up" in given else None,
            tips=tips or None,
        )


class _Joints:
    """Finds joints by index or name, and the landmarks that their names imply."""

    def __init__(self, names: Sequence[Any], count: int) -> None:
        if len(names) != count:
            raise ValueError(f"`joints` has {len(names)} names, but `parents` has {count} entries")
        if not all(isinstance(name, str | int) for name in names):
            raise ValueError("`joints` must be a list of names")
        self.names = tuple(map(str, names))
        self.by_key = {joint_key(name): i for i, name in enumerate(self.names)}
        for i, name in enumerate(self.names):
            if (other := self.by_key[joint_key(name)]) != i:
                raise ValueError(f"`joints` names one joint twice: {name!r} and {self.names[other]!r}")

    def index(self, joint: Any, key: str) -> int:
        if isinstance(joint, str):
            joint = int(joint) if joint.isdecimal() else self.by_key.get(joint_key(joint), joint)
        if isinstance(joint, int | float | np.integer) and joint in range(len(self.names)):
            return int(joint)
        raise ValueError(
            f"`{key}` has {reprlib.repr(joint)}, which is neither a joint's name "
            f"nor an index from 0 to {len(self.names) - 1}"
        )

    def pair(self, value: Any, key: str, single: bool = True) -> Pair:
        ends = value if isinstance(value, list | tuple) else [value]
        if len(ends) not in ((1, 2) if single else (2,)):
            count = "one or two" if single else "two"
            raise ValueError(f"`{key}` needs {count} joints, not {reprlib.repr(value)}")
        return self.index(ends[0], key), self.index(ends[-1], key)

    def middle(self, *names: str, sides: str = "") -> Pair | None:
        """The first joint of `names` that exists, or else the left and right one of `sides`."""
        for first, second in [*((name, name) for name in names), (f"left_{sides}", f"right_{sides}")]:
            if first in self.by_key and second in self.by_key:
                return self.by_key[first], self.by_key[second]
        return None

    def mirrored(self) -> list[Pair]:
        rights = {i: "right" + key[4:] for key, i in self.by_key.items() if key.startswith("left_")}
        return [(i, self.by_key[key]) for i, key in rights.items() if key in self.by_key]

    def hands(self, parents: Sequence[int]) -> list[int]:
        named = {i for key, i in self.by_key.items() if _HAND_PARTS & set(key.split("_"))}
        return [i for i, parent in enumerate(parents) if i in named or parent in named]


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"joint_{i}" for i in range(count))


def _without_tuples(value: Any) -> Any:
    return [_without_tuples(item) for item in value] if isinstance(value, tuple) else value


def as_list(value: Any, key: str) -> list[Any]:
    if isinstance(value, str):
        return re.findall(r"[^\s,;]+", value)
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, Sequence):
        raise ValueError(f"`{key}` must be a list, not {reprlib.repr(value)}")
    return list(value)


def _axis(value: Any) -> int:
    axes = {"x": 0, "y": 1, "z": 2, "0": 0, "1": 1, "2": 2}
    name = str(value).lower().lstrip("+-") if isinstance(value, str | int) else ""
    if name not in axes:
        raise ValueError(f"`up` must be x, y or z, not {reprlib.repr(value)}")
    return axes[name]


def _first_root(parents: Sequence[int]) -> int:
    ancestors = np.array(parents)
    for _ in range(len(parents).bit_length()):
        ancestors = ancestors[ancestors]
    for ancestor in ancestors:
        if parents[ancestor] != ancestor:
            raise ValueError(
                f"`parents` has a cycle through joint {ancestor}; "
                "joints count from 0, and a root is its own parent, or -1"
            )
    return int(ancestors.min())


def _upper_body(parents: Sequence[int], neck: Pair, hip: Pair) -> list[bool]:
    """Hang the tree from the neck: the neck and every branch that ends before a hip are the upper body."""
    neighbours = [{parent} for parent in parents]
    for joint, parent in enumerate(parents):
        neighbours[parent].add(joint)
    order = [] if neck == hip else list(set(neck))
    seen, below = {*neck, *hip}, {}
    for joint in order:
        below[joint] = neighbours[joint] - seen
        seen |= below[joint]
        order.extend(below[joint])
    upper = [False] * len(parents)
    for joint in reversed(order):
        is_tip = not below[joint] and not neighbours[joint] & set(hip)
        upper[joint] = joint in neck or is_tip or any(upper[child] for child in below[joint])
    return upper
