"""Which clips seem to show one take: the same person in the same scene, converted, or cut into parts."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import pairwise

import numpy as np

from astm_fast.data.store import ClipStore

# Both are shares of the usual distance between clips of a class. In nine public data sets, an added error of
# 2% of a clip's spread moved 95% of them by under 0.09, and under 2% had an unrelated clip within 0.1.
_SAME_MOTION = 0.1
# Of the neighbours in a class, 77% were nearer in RepCount's cuts, and 16% to 24% in JHMDB and Penn Action.
_SAME_SCENE = 0.5
# Clips are compared at so many evenly spaced frames, and with so many others. Both only bound the time.
_FRAMES, _BLOCK = 8, 2000
# Names that agree up to their last number, as `ana_1` and `ana_2` do, are a series.
_LAST_NUMBER = re.compile(r"\d+[^\d/]*$")
# Before it may stand a cut's start and end, as in `ana_120_185` or `ana-00.04.5-00.06.1-seg2`.
_LAST_TIME = re.compile(r"(?<=[\W_])\d[\d.:]*[^\d/]*$")
_EXTENSION = re.compile(r"\.\d?[a-z]+\d?[a-z]*$", re.IGNORECASE)


def find_takes(store: ClipStore, indices: np.ndarray) -> list[int]:
    """A number for each of the clips at `indices`, which those of one take share.

    A take holds a clip's conversions, and the other cuts of its recording. Cuts are known by their series
    of names or, failing that, as neighbours in the order of names that show the same scene.
    """
    files = [store.annotations[i].file if store.annotations else store.ids[i] for i in indices]
    stems, labels = [_EXTENSION.sub("", file) for file in files], store.labels[indices].tolist()
    takes = _Takes(labels)
    conversions, alike = [], []
    neighbours: list[tuple[int, int]] = []
    for block in _blocks(stems, labels):
        poses = _sampled_poses(store, indices[block])
        conversions += block[_nearest_pairs(_in_usual_distances(poses))].tolist()
        neighbours += pairwise(block.tolist())
        scenes = _in_usual_distances(_mean(poses, axis=1))
        alike += (np.linalg.norm(np.diff(scenes, axis=0), axis=1) < _SAME_SCENE).tolist()
    for clips in [*_sharing(store.digests[indices].tolist()), *_sharing(stems), *conversions]:
        takes.join(clips)

    # A recording's cuts can lie in several class folders.
    names = (stem.replace(f"{store.classes[label]}/", "") for stem, label in zip(stems, labels, strict=True))
    in_series = set()
    for clips in _series(names):
        if takes.is_minority(clips):  # `clip_1` to `clip_50` only count a class's files
            takes.join(clips)
            in_series.update(clips)
    if 2 * sum(alike) > len(alike):  # else the few neighbours that are alike are so by chance
        for pair, is_alike in zip(neighbours, alike, strict=True):
            if is_alike and in_series.isdisjoint(pair):
                takes.join(pair)
    return list(map(takes.of, range(len(indices))))


class _Takes:
    """Disjoint sets of clips, each with its count of clips by class."""

    def __init__(self, labels: list[int]) -> None:
        self._parents = list(range(len(labels)))
        self._counts = [Counter([label]) for label in labels]
        self._sizes = Counter(labels)

    def of(self, clip: int) -> int:
        while (parent := self._parents[clip]) != clip:
            self._parents[clip] = clip = self._parents[parent]
        return clip

    def join(self, clips: Iterable[int]) -> None:
        first, *others = sorted(set(map(self.of, clips)))
        for take in others:
            self._parents[take] = first
            self._counts[first].update(self._counts[take])

    def is_minority(self, clips: Iterable[int]) -> bool:
        """Whether joining these would leave most of each class outside."""
        counts: Counter[int] = Counter()
        for take in set(map(self.of, clips)):
            counts.update(self._counts[take])
        return all(count == 1 or 2 * count < self._sizes[label] for label, count in counts.items())


def _series(names: Iterable[str]) -> list[list[int]]:
    """The positions of each series. Where most names would be alone in theirs, a start or end goes too."""
    stems = [_LAST_NUMBER.sub("", name) for name in names]
    series = [_sharing(stems)]
    for _ in ("end", "start"):
        stems = [_LAST_TIME.sub("", stem) for stem in stems]
        series.append(_sharing(stems))
    return next((found for found in series if 2 * sum(map(len, found)) > len(stems)), series[0])


def _sharing(keys: Iterable[Hashable]) -> list[list[int]]:
    """The positions of each key that occurs more than once, in an order that the keys alone decide."""
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        positions[key].append(position)
    return [positions[key] for key in sorted(positions, key=str) if len(positions[key]) > 1]


def with_9_before_10(name: str) -> str:
    """A key that sorts the numbers in names by their values."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def _blocks(names: list[str], labels: list[int]) -> Iterator[np.ndarray]:
    """The positions of each class's clips, in the order of their names."""
    padded = list(map(with_9_before_10, names))
    for clips in _sharing(labels):
        yield from np.array_split(sorted(clips, key=padded.__getitem__), len(clips) // _BLOCK + 1)


def _sampled_poses(store: ClipStore, indices: np.ndarray) -> np.ndarray:
    """The first person's points (N, frames, V, D), in a scale that no unit or size of picture changes."""
    frames = (np.arange(_FRAMES) + 0.5) / _FRAMES * store.frames[indices, None]
    poses = np.asarray(store.points)[store.offsets[indices, None] + frames.astype(int)][..., : store.dims]
    scale = _mean(np.abs(poses), axis=(1, 2))
    return poses / np.where(scale > 0, scale, 1)


def _in_usual_distances(poses: np.ndarray) -> np.ndarray:
    """A row for each clip, scaled so that two rows are about 1 apart. A missing point is the mean one."""
    rows = np.nan_to_num(poses - _mean(poses, axis=0)).reshape(len(poses), -1)
    return rows / (np.sqrt(2 * np.square(rows).sum(1).mean()) or 1)


def _nearest_pairs(rows: np.ndarray) -> np.ndarray:
    """Each row with the nearest other one, (pairs, 2), where that shows the same motion.

    The usual distance is here the median, since a few clips from another view would inflate a mean.
    """
    norms = np.square(rows).sum(1)
    squares = norms[:, None] + norms - 2 * rows @ rows.T
    usual = np.median(squares[np.triu_indices(len(rows), 1)])
    np.fill_diagonal(squares, np.inf)
    pairs = np.stack([np.arange(len(rows)), squares.argmin(1)], axis=1)
    return pairs[squares.min(1) < _SAME_MOTION**2 * usual]


def _mean(values: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """`np.nanmean`, without its warning where all values are missing."""
    with np.errstate(invalid="ignore"):
        present = np.isfinite(values).sum(axis, keepdims=True, dtype=np.float32)
        return np.nansum(values, axis, keepdims=True) / present
