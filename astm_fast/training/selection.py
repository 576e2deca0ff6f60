"""Which clips of some data a run is scored on. Those that trained it are never its test clips."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from astm_fast.data.store import ClipStore
from astm_fast.training.runs import Run
from astm_fast.training.seen import SeenClips


@dataclass(frozen=True)
class Selector:
    """`listed` is the run's splits, or empty for a checkpoint alone. Errors call the data `name`."""

    run: Run
    listed: dict[str, dict[str, Any]]
    seen: SeenClips
    store: ClipStore
    name: str

    def select(self, split: str, its_own: bool, by_protocol: bool) -> np.ndarray:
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
        return self._leave_out(indices, changed & self.seen.copies(store, indices))

    def _unseen(self, indices: np.ndarray) -> np.ndarray:
        """Those that have neither the points of a clip that the run has seen, nor its name."""
        copies = self.seen.copies(self.store, indices)
        namesakes = np.isin([self.store.ids[i] for i in indices], self._seen_ids())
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
        names = [_base_name(self.store.ids[i]) for i in indices]
        trained = np.isin(names, list(map(_base_name, self._seen_ids())))
        if self.store.split_by == "data":  # under a protocol, the name alone identifies a recording
            trained &= self.seen.copies(self.store, indices)
        return self._leave_out(indices, trained)

    def _leave_out(self, indices: np.ndarray, trained: np.ndarray) -> np.ndarray:
        if len(indices) and trained.all():
            raise ValueError(f"{self.name}: all of its test clips trained the run; --split all scores them")
        if trained.any():
            warnings.warn(
                f"{trained.sum()} of the test clips trained the run, and are left out", stacklevel=5
            )
        return indices[~trained]

    def _seen_ids(self) -> list[str]:
        return [clip for split in ("train", "val") for clip in self.listed.get(split, {})]


def _base_name(clip: str) -> str:
    return clip.rpartition("/")[2]
