"""Which clips of some data a run is scored on. Those that trained it are never its test clips.

Points decide what is a copy. A clip that was cut or resampled has other points, so it is known by its name.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from itertools import combinations
from posixpath import basename, dirname
from typing import Any

import numpy as np

from astm_fast.data.seen import SeenClips
from astm_fast.data.splits import is_drawn, parse_split
from astm_fast.data.store import ClipStore

# A run's splits, as `RunFolder.splits` gives them.
Listed = dict[str, dict[str, Any]]


class NothingUnseenError(ValueError):
    """Parts of every test recording have trained the run."""


def is_own_data(store: ClipStore, listed: Listed) -> bool:
    """Whether `store` has the names of the run's clips, and no others."""
    return {clip for clips in listed.values() for clip in clips} == set(store.ids)


def has_listed_names(store: ClipStore, listed: Listed, seen: SeenClips) -> bool:
    """Whether `store` is the run's own data, going by its names. A drawn split may have gained clips."""
    if not is_drawn(store):
        return is_own_data(store, listed)
    names = {clip for clips in listed.values() for clip in clips}
    has_all = bool(names) and names <= set(store.ids)
    if has_all and not seen.copies(store, np.arange(len(store))).any():
        warnings.warn(
            "the data has other points under the run's clip names, so it is split as the run's was; "
            "if they are new recordings, --split all scores every clip",
            stacklevel=3,
        )
    return has_all


def select(
    store: ClipStore, name: str, split: str, listed: Listed, seen: SeenClips, *, own: bool, of_cut_clips: bool
) -> np.ndarray:
    """The indices in `store` of the clips to score as its "test", "val" or "train" split.

    Args:
        name: what errors call the data.
        listed, seen: the run's splits and its clips. Both are empty for a checkpoint without its folder.
        own: go by the run's lists, since a drawn split changes when clips are added.
        of_cut_clips: the run was trained on those, and not on recordings.
    """
    everything, drawn = np.arange(len(store)), is_drawn(store)
    indices = _listed_clips(store, name, listed, split) if own else store.splits.get(split, everything[:0])
    if split != "test":
        return indices

    if own:
        digests = np.array([int(digest, 16) for _, digest in listed["test"].values()], np.uint64)
        copies = named_copies(store, indices, listed, seen, also=store.digests[indices] != digests)
        named = np.zeros_like(copies)
    elif not drawn:
        copies = named_copies(store, indices, listed, seen)
        named = _named_as_seen(store, listed, serial=False)[indices]
    elif listed:
        indices, named = everything, _named_as_seen(store, listed, serial=True)
        copies = seen.copies(store, indices)
    else:
        raise ValueError(
            f"{name} has no test split, and the checkpoint lacks its run's folder, so training clips cannot "
            "be left out; if it holds none, --split all scores every clip"
        )
    if len(indices) and (copies | named).all():
        raise ValueError(
            f"{name}: all of its test clips trained the run, going by points or names; "
            "--split all scores them"
        )
    if copies.any() and (own or not drawn):
        warnings.warn(f"{copies.sum()} of the test clips trained the run, and are left out", stacklevel=3)
    if altered := (named & ~copies).sum():
        warnings.warn(
            f"{altered} clips have the name of a training clip but other points, and are left out; "
            "if they are new recordings, --split all scores every clip",
            stacklevel=3,
        )
    indices = indices[~(copies | named)]

    sources = seen.cut_from(store, indices)
    if store.annotations and of_cut_clips:
        files = [recording.file for recording in store.annotations]
        sources |= np.isin(files, _named_sources(files, listed))[indices]
    if len(indices) and sources.all():
        raise NothingUnseenError(
            f"{name}: clips that trained the run were cut from each of its test recordings, "
            "going by their points or names; --split all scores every recording"
        )
    return without_sources(store, indices, sources)


def _listed_clips(store: ClipStore, name: str, listed: Listed, split: str) -> np.ndarray:
    position = {clip: i for i, clip in enumerate(store.ids)}
    if gone := [clip for clip in listed[split] if clip not in position]:
        raise ValueError(
            f"{name}: {len(gone)} of its {split} clips have left its data, such as {gone[0]!r}; "
            "name the data to score what is there now"
        )
    return np.array([position[clip] for clip in listed[split]], np.int64)


def named_copies(
    store: ClipStore, indices: np.ndarray, listed: Listed, seen: SeenClips, also: np.ndarray | bool = False
) -> np.ndarray:
    """For each clip at `indices`, whether it copies a `seen` clip and has such a file's name, or `also`.

    Any other copy in a given test split is a fault of the data set. It stays in, and counts as a duplicate.
    """
    names = set(map(basename, _seen_clips(listed)))
    found = np.array([basename(store.ids[i]) in names for i in indices], bool) | also
    found[found] = seen.copies(store, indices[found])
    return found


def _named_as_seen(store: ClipStore, listed: Listed, serial: bool) -> np.ndarray:
    """For each clip, whether it has the class and name of one that the run has seen.

    A new test folder may well number its files from 1 again, so serial numbers count only with `serial`.
    """
    seen = _seen_clips(listed)
    digests = {_in_split(clip): digest for clip, (_, digest) in seen.items()}
    tested = listed.get("test", {}).items()
    name_of: Callable[[str], str]
    if store.split_by != "data" and not is_drawn(store):  # a protocol's file names identify recordings
        name_of, names = basename, set(map(basename, seen))
    elif any(digests.get(_in_split(clip), digest) != digest for clip, (_, digest) in tested):
        name_of, names = str, set(seen)  # the run's own splits reuse names, so the folder is part of them
    else:
        name_of, names = _in_split, set(digests) if serial else _without_serial_names(list(digests))
    return np.array([name_of(clip) in names for clip in store.ids], bool)


def without_sources(store: ClipStore, indices: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """The test recordings at `indices`, but for the `sources` of training clips."""
    if sources.any():
        warnings.warn(
            f"clips that trained the run were cut from {sources.sum()} of the {len(indices)} test "
            f"recordings, such as {store.ids[indices[sources][0]]}, so these are left out",
            stacklevel=4,
        )
    return indices[~sources]


def _named_sources(files: list[str], listed: Listed) -> list[str]:
    """The recordings after which a clip that the run has seen is named, as wave/monday_2 is after monday.

    The longest name that fits counts, unless it is no more than a class or a number. Recordings that share
    a name are told apart by their folders.
    """
    clips = _seen_clips(listed)
    of_classes = {word for label, _ in clips.values() for word in _words(label)}
    by_name = defaultdict(set)
    for file in files:
        name = _words(basename(file))
        if not all(word.isdecimal() or word in of_classes for word in name):
            by_name[name].add(file)
    sources = set()
    for clip in clips:
        words = _words(_in_split(clip))
        names = [words[i:j] for i, j in combinations(range(len(words) + 1), 2) if words[i:j] in by_name]
        fitting = by_name[max(names, key=len)] if names else set()
        sources |= {file for file in fitting if len(fitting) == 1 or set(_words(file)) <= set(_words(clip))}
    return list(sources)


def _words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", name.lower()))


def _seen_clips(listed: Listed) -> dict[str, Any]:
    return listed.get("train", {}) | listed.get("val", {})


def _in_split(clip: str) -> str:
    """A clip's id from below its split's folder, if it lies in one, in lower case."""
    parts = clip.lower().split("/")
    for depth, (split, rest) in enumerate(map(parse_split, parts[:-1]), 1):
        if split and not (rest and depth == len(parts) - 1):  # the last may be a class, such as "turn_valve"
            return "/".join(parts[depth:])
    return clip.lower()


def _without_serial_names(clips: list[str]) -> set[str]:
    """All but the clips of folders whose names differ by one number alone, as clip_1 and clip_2 do."""
    stems = defaultdict(set)
    for clip in clips:
        stems[dirname(clip)].add(re.sub(r"\d+(?=\D*$)", "", clip))
    return {clip for clip in clips if len(stems[dirname(clip)]) > 1}
