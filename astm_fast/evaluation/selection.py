"""Which clips of some data a run is scored on. Those that trained it are never its test clips."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from astm_fast.data.seen import SeenClips
from astm_fast.data.splits import parse_split
from astm_fast.data.store import ClipStore
from astm_fast.runs.folder import RunFolder

# A run's splits, as `RunFolder.splits` gives them.
Listed = dict[str, dict[str, Any]]
_SEEN = ("train", "val")


class NothingUnseenError(ValueError):
    """Parts of every test recording have trained the run."""


@dataclass(frozen=True)
class Selector:
    """`listed` is the run's splits, or empty for a checkpoint alone. Errors call the data `name`.

    `of_cut_clips` says that the run was trained on those, and not on recordings.
    """

    run: RunFolder
    listed: Listed
    seen: SeenClips
    store: ClipStore
    name: str
    of_cut_clips: bool

    def select(self, split: str, its_own: bool, by_protocol: bool) -> np.ndarray:
        """The indices in `store` of the clips to score."""
        indices = self._select(split, its_own, by_protocol)
        if split != "test" or not self.store.annotations:
            return indices
        sources = self.seen.cut_from(self.store, indices)
        if self.of_cut_clips:
            files = [it.file for it in self.store.annotations]
            sources |= np.isin(files, _named_sources(files, self.listed))[indices]
        if len(indices) and sources.all():
            raise NothingUnseenError(
                f"{self.name}: clips that trained the run were cut from each of its test recordings, "
                "going by their points or names; --split all scores every recording"
            )
        return without_sources(self.store, indices, sources)

    def _select(self, split: str, its_own: bool, by_protocol: bool) -> np.ndarray:
        """A drawn split changes when clips are added, so the run's own goes by the ids that it listed."""
        store = self.store
        if split == "all":
            return np.arange(len(store))
        listed = {clip for clips in self.listed.values() for clip in clips}
        drawn = store.split_by in ("random", "group")
        same = bool(listed) and (listed <= set(store.ids) if drawn else listed == set(store.ids))
        if (its_own or same) and not by_protocol:
            return self._as_listed(split, warn=drawn and not its_own)
        if drawn and split == "test":
            if not listed:
                raise ValueError(
                    f"{self.run} is a checkpoint without its run's folder, and the data has no test split, "
                    "so training clips cannot be left out; if it holds none, --split all scores every clip"
                )
            return self._unseen(np.arange(len(store)))
        indices = store.splits.get(split, np.zeros(0, np.int64))
        return self._without_training_clips(indices) if split == "test" else indices

    def _as_listed(self, split: str, warn: bool) -> np.ndarray:
        """The clips with the names that the run listed, which may since have gone to other recordings."""
        store, wanted = self.store, self.listed.get(split, {})
        position = {clip: i for i, clip in enumerate(store.ids)}
        if gone := [clip for clip in wanted if clip not in position]:
            raise ValueError(
                f"{self.run}: {len(gone)} of its {split} clips have left its data, such as {gone[0]!r}; "
                "name the data to score what is there now"
            )
        indices = np.array([position[clip] for clip in wanted], np.int64)
        if warn and not self.seen.copies(store, np.arange(len(store))).any():
            warnings.warn(
                f"the data has other points under the run's clip names, so only those named as its "
                f"{split} clips are scored; if they are new recordings, --split all scores every clip",
                stacklevel=4,
            )
        if split != "test":
            return indices
        changed = store.digests[indices] != np.array(
            [int(digest, 16) for _, digest in wanted.values()], np.uint64
        )
        replaced = changed & self.seen.copies(store, indices)
        return self._leave_out(indices, replaced | named_copies(store, indices, self.listed, self.seen))

    def _unseen(self, indices: np.ndarray) -> np.ndarray:
        """Those that have neither the points of a clip that the run has seen, nor its name."""
        copies = self.seen.copies(self.store, indices)
        namesakes = self._namesakes(indices, serial=True)
        if altered := int((namesakes & ~copies).sum()):
            warnings.warn(
                f"{altered} clips have the name of a training clip but other points, and are left out; "
                "if they are new recordings, --split all scores every clip",
                stacklevel=4,
            )
        return indices[~(copies | namesakes)]

    def _without_training_clips(self, indices: np.ndarray) -> np.ndarray:
        """A test split that is not the run's own can hold its training clips, perhaps in another folder.

        A copy under another name is a fault of the data set: it stays in, and is counted as a duplicate.
        """
        if self.store.split_by != "data":  # under a protocol, the name alone identifies a recording
            return self._leave_out(indices, _share_a_file_name(self.store, indices, self.listed))
        # A new test folder may well number its files from 1 again.
        namesakes = self._namesakes(indices, serial=False)
        return self._leave_out(indices, namesakes | named_copies(self.store, indices, self.listed, self.seen))

    def _namesakes(self, indices: np.ndarray, serial: bool) -> np.ndarray:
        """Those with the class and name of a clip that the run has seen, which may have been cut or edited.

        Names that are mere serial numbers count only with `serial`. Where the run's own data gives one
        name to a training clip and to a different test clip, only the whole id counts.
        """
        seen = {clip: it for split in _SEEN for clip, it in self.listed.get(split, {}).items()}
        digests = {_in_split(clip): digest for clip, (_, digest) in seen.items()}
        tested = self.listed.get("test", {}).items()
        if any(digests.get(_in_split(clip), digest) != digest for clip, (_, digest) in tested):
            return np.isin([self.store.ids[i] for i in indices], _seen_ids(self.listed))
        names = list(digests) if serial else _without_serial_names(digests)
        return np.isin([_in_split(self.store.ids[i]) for i in indices], names)

    def _leave_out(self, indices: np.ndarray, trained: np.ndarray) -> np.ndarray:
        if len(indices) and trained.all():
            raise ValueError(f"{self.name}: all of its test clips trained the run; --split all scores them")
        if trained.any():
            warnings.warn(
                f"{trained.sum()} of the test clips trained the run, and are left out", stacklevel=5
            )
        return indices[~trained]


def named_copies(store: ClipStore, indices: np.ndarray, listed: Listed, seen: SeenClips) -> np.ndarray:
    """For each clip at `indices`, whether it copies a `seen` clip, under the file name of a listed one."""
    found = _share_a_file_name(store, indices, listed)
    found[found] = seen.copies(store, indices[found])
    return found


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
    clips = {clip: label for split in _SEEN for clip, (label, _) in listed.get(split, {}).items()}
    of_classes = {word for label in clips.values() for word in _words(label)}
    by_name = defaultdict(set)
    for file in files:
        name = _words(_base_name(file))
        if not all(word.isdecimal() or word in of_classes for word in name):
            by_name[name].add(file)
    sources = set()
    for clip in clips:
        words = _words(_in_split(clip))
        names = [words[i:j] for i, j in combinations(range(len(words) + 1), 2) if words[i:j] in by_name]
        namesakes = by_name[max(names, key=len)] if names else set()
        sources |= {it for it in namesakes if len(namesakes) == 1 or set(_words(it)) <= set(_words(clip))}
    return list(sources)


def _words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", name.lower()))


def _share_a_file_name(store: ClipStore, indices: np.ndarray, listed: Listed) -> np.ndarray:
    return np.isin([_base_name(store.ids[i]) for i in indices], list(map(_base_name, _seen_ids(listed))))


def _seen_ids(listed: Listed) -> list[str]:
    return [clip for split in _SEEN for clip in listed.get(split, {})]


def _in_split(clip: str) -> str:
    """A clip's id from below its split's folder, if it lies in one, in lower case."""
    *folders, name = clip.lower().split("/")
    # The last folder may be a class, such as "turn_valve".
    splits = [i for i, it in enumerate(folders) if _is_split(it, bare=i == len(folders) - 1)]
    return "/".join([*folders[splits[0] + 1 if splits else 0 :], name])


def _is_split(folder: str, bare: bool) -> bool:
    split, rest = parse_split(folder)
    return split is not None and not (bare and rest)


def _without_serial_names(clips: Iterable[str]) -> list[str]:
    """All but the clips of folders whose names differ by one number alone, as clip_1 and clip_2 do."""
    folders = defaultdict(list)
    for clip in clips:
        folders[clip.rpartition("/")[0]].append(clip)
    stems = {folder: {re.sub(r"\d+(?=\D*$)", "", it) for it in own} for folder, own in folders.items()}
    return [clip for folder, own in folders.items() if len(stems[folder]) > 1 for clip in own]


def _base_name(clip: str) -> str:
    return clip.rpartition("/")[2]
