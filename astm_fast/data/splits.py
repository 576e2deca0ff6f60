"""Which clips train and which test: by the data's own lists, by a protocol, or by a seeded draw."""

import hashlib
import re
import warnings
from dataclasses import replace
from itertools import combinations

import numpy as np

from astm_fast.data.protocols import PROTOCOLS, find_protocols
from astm_fast.data.store import ClipStore, Indices
from astm_fast.data.takes import find_takes

TEST_SHARE = 0.2
_SPLITS = ("train", "val", "test")
_TESTS_ON_VAL = "tests_on_val"


def split_store(
    store: ClipStore, protocol: str | None = None, group: str | None = None, seed: int = 0
) -> ClipStore:
    """Give `store` a "train" and a "test" split, and a "val" split where the data or protocol has one."""
    if store.split_by != "data" and not (protocol or group):
        return store
    store = replace(store, protocol=protocol or store.protocol, group=group or store.group)
    store = _split(store, seed)
    if shared := _shared_groups(store):
        warnings.warn(f"{shared}, so the test score does not hold for new ones", stacklevel=3)
    return store


def tests_on_val(store: ClipStore) -> bool:
    """Whether the test split is what the data calls its validation split, for want of another."""
    return bool(store.origin.get(_TESTS_ON_VAL))


def is_drawn(store: ClipStore) -> bool:
    """Whether its test clips were drawn, since neither the data nor a protocol names any."""
    return store.split_by in ("random", "group")


def split_caveat(store: ClipStore) -> str | None:
    """What to tell the user of a drawn split: points can show that clips are one take, but not whose."""
    if store.split_by != "random":
        return None
    return (
        "The split is drawn without knowing who is shown. If anyone appears more than once, the test score "
        "does not speak for new people; --group keeps each person on one side."
    )


def require_separate_groups(store: ClipStore, name: object) -> None:
    """Refuse data whose own folders or lists contradict its `group`. A protocol that was asked for stands."""
    if store.split_by == "data" and (shared := _shared_groups(store)):
        way = "put all class folders in one place for --group to divide, or leave --group out"
        raise ValueError(
            f"{name}: {shared}. Move each to one side, or {way if store.group else 'rename that column'}"
        )


def grouped_by(store: ClipStore) -> str | None:
    """What keeps its clips together, as a message names it. A pattern overrules a table's column."""
    if store.group:
        return f"--group {store.group!r}"
    return "the column `group`" if store.groups else None


def _shared_groups(store: ClipStore) -> str | None:
    if not grouped_by(store):
        return None
    groups = {name: set(_groups(store, clips, store.group)) for name, clips in store.splits.items()}
    for first, second in combinations(groups, 2):
        if shared := sorted(groups[first] & groups[second]):
            second = "val" if tests_on_val(store) else second
            return (
                f"{grouped_by(store)} finds {len(shared)} in both the {first} and the {second} split, "
                f"such as {shared[0]!r}"
            )
    return None


def _split(store: ClipStore, seed: int) -> ClipStore:
    everything = np.arange(len(store))
    if store.group:
        _groups(store, everything, store.group)
    listed = _listed_splits(store)
    if store.protocol:
        return _by_name(store, store.protocol, listed)
    if listed:
        choice = next((name for name in ("", "xsub") if name in listed), None)
        if choice is None and len(listed) > 1:
            raise ValueError(f"the data has several splits; choose with --protocol: {', '.join(listed)}")
        splits = listed[next(iter(listed)) if choice is None else choice]
        if splits.keys() != {"train"}:
            return _with_splits(store, splits, "data")
        everything = splits["train"]
    elif not grouped_by(store) and (standard := _by_default_protocol(store)):
        return standard
    train, test = hold_out(store, everything, TEST_SHARE, seed=seed)
    return _with_splits(store, {"train": train, "test": test}, "group" if grouped_by(store) else "random")


def hold_out(
    store: ClipStore, indices: Indices, share: float, *, seed: int = 0, group: str | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Divide `indices` into (kept, held), holding about `share` of each class.

    Clips that seem to show one take stay on one side (see `find_takes`). With a `group` pattern (by default
    the store's), those do whose ids match it with the same text, and otherwise those of one of the store's
    `groups`. Every class keeps a clip, so `held` can be empty. The draw depends only on `seed` and the ids,
    not on their order or on NumPy's generators. An uncut recording stays whole, with all its people, and each
    of its actions counts as a clip.
    """
    clips = np.asarray(indices, np.int64)
    if not share:
        return clips, clips[:0]
    group = group or store.group
    grouped = bool(group or store.groups)
    keys = dict(zip(clips, kept_together(store, clips, group), strict=True))
    indices, labels = store.occurrences(clips)
    members: dict[str, list[int]] = {}
    for position, index in enumerate(indices):
        members.setdefault(keys[index], []).append(position)
    sizes = np.bincount(labels)
    wanted = np.round(sizes * share)

    def lot(key: str) -> tuple[bool, int, bytes]:
        """Takes with a rare class come first, to have it tested, and one that is most of a class last."""
        own, draw = members[key], draw_lot(seed, key)
        if grouped:
            return False, 0, draw
        of_classes = sizes[list(set(labels[own].tolist()))]
        return 2 * len(own) > of_classes.sum(), of_classes.min(), draw

    counts = np.zeros_like(sizes)
    held = np.zeros(len(indices), bool)
    for key in sorted(members, key=lot):
        classes, more = np.unique(labels[members[key]], return_counts=True)
        before = counts[classes]
        # Take a group if at least half of it is still wanted, or if it is the first of its classes.
        helps = 2 * np.clip(wanted[classes] - before, 0, more).sum() >= more.sum() or not before.any()
        if helps and (before + more < sizes[classes]).all():
            held[members[key]] = True
            counts[classes] += more
    is_held = np.isin(clips, indices[held])
    return clips[~is_held], clips[is_held]


def kept_together(store: ClipStore, clips: np.ndarray, group: str | None = None) -> list[str]:
    """For each of `clips`, the name of its group or, without groups, the first id in its take."""
    if (group := group or store.group) or store.groups:
        return _groups(store, clips, group)
    takes, first = find_takes(store, clips), {}
    for name, take in sorted(zip((store.ids[i] for i in clips), takes, strict=True), reverse=True):
        first[take] = name
    return [first[take] for take in takes]


def draw_lot(seed: int, name: str) -> bytes:
    """A key that sorts names at random, and alike everywhere."""
    return hashlib.sha256(f"{seed}/{name}".encode(errors="replace")).digest()


def parse_split(name: str) -> tuple[str | None, str]:
    """The split that a name mentions, and the rest of it: `xsub_train` gives ("train", "xsub")."""
    match = re.fullmatch("(.*?)(train|val|test)(?:ing|idation|id)?(.*)", name.lower())
    return (match[2], (match[1] + match[3]).strip("_- ")) if match else (None, name)


def _groups(store: ClipStore, indices: np.ndarray, group: str | None) -> list[str]:
    if not group:
        assert store.groups
        return [store.groups[i] for i in indices]
    try:
        pattern = re.compile(group)
    except re.error as error:
        raise ValueError(f"--group {group!r} is not a regular expression: {error}") from None
    matches = _match_all(store, indices, pattern, f"--group {group!r}")
    return ["/".join(filter(None, match.groups())) or match[0] for match in matches]


def _match_all(
    store: ClipStore, indices: np.ndarray, pattern: re.Pattern[str], what: str
) -> list[re.Match[str]]:
    names = [recording.file for recording in store.annotations] if store.annotations else store.ids
    matches = {store.ids[i]: pattern.search(names[i]) for i in indices}
    if odd := [name for name, match in matches.items() if not match]:
        raise ValueError(f"{what} does not fit the names of {len(odd)} clips, such as {odd[0]!r}")
    return [match for i in indices if (match := matches[store.ids[i]])]


def _listed_splits(store: ClipStore) -> dict[str, dict[str, np.ndarray]]:
    """The data's own lists, by protocol and split."""
    listed: dict[str, dict[str, np.ndarray]] = {}
    for name, clips in store.splits.items():
        split, protocol = parse_split(name)
        if split and len(clips):
            listed.setdefault(protocol, {})[split] = clips
    if store.splits and not listed:
        raise ValueError(f"none of its splits ({', '.join(store.splits)}) is a train, val or test split")
    return listed


def _with_splits(store: ClipStore, splits: dict[str, np.ndarray], split_by: str) -> ClipStore:
    none = np.zeros(0, np.int64)
    splits = {"train": none, **splits}
    if "test" not in splits:
        store = replace(store, origin=store.origin | {_TESTS_ON_VAL: "val" in splits})
        splits["test"] = splits.pop("val", none)
    return replace(
        store, splits={name: splits[name] for name in _SPLITS if name in splits}, split_by=split_by
    )


def _by_name(store: ClipStore, name: str, listed: dict[str, dict[str, np.ndarray]]) -> ClipStore:
    if name.lower() in listed:
        return _with_splits(store, listed[name.lower()], name.lower())
    candidates = find_protocols(name)
    if not candidates:
        known = [*filter(None, listed), *PROTOCOLS]
        raise ValueError(f"unknown protocol {name!r}; choose from {', '.join(known)}")
    fitting = [full for full in candidates if PROTOCOLS[full].names.search(store.ids[0])]
    split = _by_protocol(store, (fitting or candidates)[0], name)
    if not len(split):
        raise ValueError(f"protocol {name} takes none of its clips")
    return split


def _by_default_protocol(store: ClipStore) -> ClipStore | None:
    for name, protocol in PROTOCOLS.items():
        if all(map(protocol.names.search, store.ids)):
            split = _by_protocol(store, name, name.rpartition("-")[2])
            return split if all(map(len, split.splits.values())) else None
    return None


def _by_protocol(store: ClipStore, name: str, shown: str) -> ClipStore:
    protocol = PROTOCOLS[name]
    matches = _match_all(store, np.arange(len(store)), protocol.names, f"protocol {shown}")
    sides = np.array([protocol.rule(match) or "" for match in matches])
    splits = {side: np.flatnonzero(sides == side) for side in _SPLITS if side != "val" or side in sides}
    return _with_splits(store, splits, shown).subset(sides != "")
