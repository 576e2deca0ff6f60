"""The clip store: ragged clips in one memory-mapped array.

On disk it is a folder with `points.f32` (little-endian float32, rows of joints by channels) and
`store.json` (everything else). `store.json` is written last, so a folder that has it is complete.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from astm_fast.data.actions import Action, Annotated
from astm_fast.data.clip import Clip, NobodyError, check_points_shape
from astm_fast.data.ranking import are_partial, rank_by_travel, rank_people
from astm_fast.layouts import Layout, LayoutLike

# Format 2 adds annotations. A store of cut clips needs none, so it stays at 1 and opens in any release.
FORMAT_VERSION = 2
INDEX_FILE = "store.json"
POINTS_FILE = "points.f32"

Indices = Sequence[int] | np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class ClipStore:
    """Labelled clips on one skeleton, as `load_clips` gives them and `train` takes them.

    `len(store)` counts them, and `store[i]` is a `Clip`.

    Attributes:
        ids: each clip's name.
        classes, labels: the classes' names, and (N,) each clip's index among them.
        splits: the clips' indices in "train", "test" and perhaps "val".
        split_by: where those came from: "data" (its folders or lists), "random", "group", or a protocol.
        annotations: in a store of uncut recordings, each one's actions. The `labels` are then all 0.
        rates, groups: each clip's frames a second, and its group, where the data states them.
        points: (rows, V, C). Clip `i` is the `people[i] * frames[i]` rows from `offsets[i]`, person by
            person, the main one first. Clips with equal points have equal `digests`.

    Methods:
        from_clips(clips, layout=None, classes=None, splits=None, actions=None): a store in memory, of
            labelled `Clip`s; or of recordings, whose `actions` are each one's list of (start, end, label).
        subset(keep): the clips for which the mask `keep` (N,) is true, with only their classes.
        duplicates(a, b): the clips of split `b` that are identical to a clip of split `a`.

    Example:
        >>> from astm_fast.data import Clip
        >>> clips = [Clip(np.random.rand(1, 30, 17, 2), label=label) for label in ("sit", "run", "sit")]
        >>> store = ClipStore.from_clips(clips, layout="coco17", splits={"train": [0, 1], "test": [2]})
        >>> store.classes, store.labels.tolist()
        (['run', 'sit'], [1, 0, 1])
    """

    points: np.ndarray
    offsets: np.ndarray
    people: np.ndarray
    frames: np.ndarray
    labels: np.ndarray
    digests: np.ndarray
    ids: list[str]
    classes: list[str]
    layout: Layout
    scored: bool
    splits: dict[str, np.ndarray]
    split_by: str = "data"
    protocol: str | None = None
    group: str | None = None
    # The source's path, its fingerprint, the options it was read with, and the files that were left out.
    origin: dict[str, Any] = field(default_factory=dict)
    path: Path | None = None
    annotations: list[Annotated] | None = None
    rates: list[float | None] | None = None
    groups: list[str] | None = None

    @property
    def dims(self) -> int:
        return int(self.points.shape[-1] - self.scored)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Clip:
        people, frames, start = self.people[index], self.frames[index], self.offsets[index]
        points = np.array(self.points[start : start + people * frames])
        points = points.reshape(people, frames, *self.points.shape[1:])
        clip = Clip(
            points, self.layout, self.scored, self.ids[index], fps=self.rates[index] if self.rates else None
        )
        if self.annotations:
            return self.annotations[index].timed(clip)
        return replace(clip, label=self.classes[self.labels[index]])

    def excerpt(self, index: int, start: int, end: int) -> np.ndarray:
        """A copy of some frames of a clip, (M, end - start, V, C), with NaN for those beyond its ends."""
        people, frames, offset = self.people[index], self.frames[index], self.offsets[index]
        whole = self.points[offset : offset + people * frames].reshape(people, frames, *self.points.shape[1:])
        points = np.full((people, end - start, *whole.shape[2:]), np.nan, np.float32)
        inside = whole[:, max(start, 0) : end]
        points[:, max(-start, 0) :][:, : inside.shape[1]] = inside
        return points

    def frame_rate(self, indices: Indices) -> float | None:
        """The median rate of those of these clips that state one."""
        rates = [rate for i in indices if self.rates and (rate := self.rates[i])]
        return statistics.median_low(rates) if rates else None

    def pace(self, frame_rate: float | None) -> np.ndarray:
        """For each clip, the frames at `frame_rate` that one of its own lasts; 1 if either is unknown."""
        rates = self.rates or [None] * len(self)
        return np.array([frame_rate / rate if frame_rate and rate else 1.0 for rate in rates])

    def __repr__(self) -> str:
        return f"<ClipStore: {len(self)} clips, {len(self.classes)} classes, layout {self.layout.name}>"

    def __getstate__(self) -> dict[str, Any]:
        """A pickle, as sent to a DataLoader's workers, names the mapped file and does not hold it."""
        return self.__dict__ | ({"points": self.points.shape} if self.path else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["path"]:
            state["points"] = map_points(state["path"], state["points"])
        self.__dict__.update(state)

    def duplicates(self, a: Indices | str, b: Indices | str) -> np.ndarray:
        """Those clips of `b` that are identical to a clip of `a`. Each is indices or a split's name."""
        first, second = (
            np.asarray(self.splits[split] if isinstance(split, str) else split, np.int64) for split in (a, b)
        )
        return second[np.isin(self.digests[second], self.digests[first])]

    def occurrences(self, indices: Indices) -> tuple[np.ndarray, np.ndarray]:
        """The clip and the class of each action at `indices`. A cut clip is one action.

        A recording with no action has one entry, of the class `len(classes)`.
        """
        indices = np.asarray(indices, np.int64)
        if not self.annotations:
            return indices, self.labels[indices]
        number = {name: i for i, name in enumerate(self.classes)}
        own = [
            [number[action.label] for action in self.annotations[i].actions] or [len(number)] for i in indices
        ]
        labels = np.array([label for labels in own for label in labels], np.int64)
        return np.repeat(indices, [len(labels) for labels in own]), labels

    def subset(self, keep: np.ndarray) -> ClipStore:
        """The clips for which `keep` (N,) is true, with only their classes. No points are copied."""
        used, labels = np.unique(self.labels[keep], return_inverse=True)
        position, kept = np.cumsum(keep) - 1, np.flatnonzero(keep)
        if self.annotations:
            used = np.setdiff1d(self.occurrences(kept)[1], len(self.classes))
        return replace(
            self,
            offsets=self.offsets[keep],
            people=self.people[keep],
            frames=self.frames[keep],
            labels=labels,
            digests=self.digests[keep],
            ids=[self.ids[i] for i in kept],
            annotations=self.annotations and [self.annotations[i] for i in kept],
            groups=self.groups and [self.groups[i] for i in kept],
            rates=self.rates and [self.rates[i] for i in kept],
            classes=[self.classes[label] for label in used],
            splits={name: position[clips[keep[clips]]] for name, clips in self.splits.items()},
        )

    @classmethod
    def from_clips(
        cls,
        clips: Iterable[Clip],
        *,
        layout: LayoutLike | None = None,
        classes: Sequence[str] | None = None,
        splits: Mapping[str, Indices] | None = None,
        actions: Sequence[Iterable[tuple[int, int, str]]] | None = None,
    ) -> ClipStore:
        """A store in memory. A clip with no label is in the class ""; without `splits`, every clip trains.

        With `actions`, the clips are uncut recordings, and it has each one's (start, end, label) as indices.
        """
        buffer = io.BytesIO()
        writer = StoreWriter(buffer)
        annotations = []
        for i, clip in enumerate(clips):
            packed = pack(clip if layout is None else clip.to_layout(layout))
            writer.add(clip.name or str(i), conform(packed, writer.first or packed.clip))
            if actions is not None:
                own = sorted(Action(int(start), int(end), str(label)) for start, end, label in actions[i])
                annotations.append(Annotated.of(clip, writer.ids[-1], None, own))
        splits = {"train": range(len(writer.ids)), "test": []} if splits is None else splits
        if actions is None:
            index = writer.index([label or "" for label in writer.labels], classes, splits)
        else:
            labels = sorted({action.label for own in annotations for action in own.actions})
            index = writer.recordings_index(annotations, classes or labels, splits)
        return cls._from_index(index, np.frombuffer(buffer.getbuffer(), "<f4").reshape(index["shape"]), None)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> ClipStore:
        """Open a prepared store with its source's splits. `load_clips` also draws those that it lacks."""
        path = Path(path).resolve()
        try:
            index = json.loads((path / INDEX_FILE).read_bytes())
            if index["format_version"] > FORMAT_VERSION:
                raise ValueError(f"its format version {index['format_version']} needs a newer astm-fast")
            return cls._from_index(index, map_points(path, tuple(index["shape"])), path)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, FileNotFoundError) as error:
            cause = f"{INDEX_FILE} has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path}: cannot open this clip store: {cause}") from None

    @classmethod
    def _from_index(cls, index: dict[str, Any], points: np.ndarray, path: Path | None) -> ClipStore:
        people, frames, labels = (np.array(index[key], np.int64) for key in ("people", "frames", "labels"))
        store = cls(
            points=points,
            offsets=np.cumsum(people * frames) - people * frames,
            people=people,
            frames=frames,
            labels=labels,
            digests=np.array(index["digests"], np.uint64),
            ids=index["ids"],
            classes=index["classes"],
            layout=Layout.from_dict(index["layout"]),
            scored=bool(index["scored"]),
            splits={name: np.array(clips, np.int64) for name, clips in index["splits"].items()},
            protocol=index["protocol"],
            group=index["group"],
            origin=index["origin"],
            path=path,
            annotations=list(map(Annotated.from_dict, index.get("annotations", ()))) or None,
            rates=index.get("rates"),
            groups=index.get("groups"),
        )
        store._check()
        return store

    def _check(self) -> None:
        """Native code reads `points` at these offsets, so an index that does not fit must stop here."""
        rows, joints, _ = self.points.shape

        def within(values: np.ndarray, low: int, high: int) -> bool:
            return bool(((values >= low) & (values <= high)).all())

        if not (
            all(
                column.shape == (len(self),)
                for column in (self.people, self.frames, self.labels, self.digests)
            )
            and within(self.people, 1, rows)
            and within(self.frames, 1, rows)
            and within(self.labels, 0, len(self.classes) - 1)
            and all(within(clips, 0, len(self) - 1) for clips in self.splits.values())
            and (self.people.astype(np.float64) * self.frames).sum() == rows
            and len(self.groups or self.ids) == len(self)
            and joints == self.layout.num_joints
            and self.dims in (2, 3)
        ):
            raise ValueError("its index does not fit its points")
        if self.rates and (len(self.rates) != len(self) or any(rate and not rate > 0 for rate in self.rates)):
            raise ValueError("its frame rates do not fit its clips")
        classes = set(self.classes)
        for name, frames, own in zip(
            self.ids, self.frames, self.annotations or (), strict=bool(self.annotations)
        ):
            for action in own.actions:
                if not (0 <= action.start < action.end <= frames and action.label in classes):
                    raise ValueError(f"{name}: {action} does not fit its {frames} frames, or the classes")


class Packed(NamedTuple):
    """A clip as it is stored: only the people who appear, in their rank, and a digest of their points."""

    clip: Clip
    digest: int


def pack(clip: Clip) -> Packed:
    clip.require_layout()
    check_points_shape(clip.points.shape)
    present = np.flatnonzero(~np.isnan(clip.points[..., 0]).all(axis=(1, 2)))
    if not len(present):
        raise NobodyError
    order = digest_order = present
    if len(present) > 1:
        coordinates = np.moveaxis(clip.points[None, present, ..., : clip.dims], -1, 0)
        order = present[rank_people(coordinates, are_partial(coordinates))[0]]
        # Stored runs know their clips by digests that were taken in this order.
        digest_order = present[rank_by_travel(coordinates)[0]]
    digest = hashlib.sha256(str((len(present), *clip.points.shape[1:])).encode())
    for person in digest_order:
        digest.update(np.ascontiguousarray(clip.points[person], "<f4").data)
    if order.tolist() != list(range(len(clip.points))):
        clip = clip.take_people(order)
    points = np.ascontiguousarray(clip.points, "<f4")
    return Packed(replace(clip, points=points), int.from_bytes(digest.digest()[:8], "little"))


class StoreWriter:
    """Appends clips to a file of points, and keeps only their index in memory."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.first: Clip | None = None
        self.ids: list[str] = []
        self.labels: list[str | None] = []
        self._rates: list[float | None] = []
        self._columns: dict[str, list[int]] = {"people": [], "frames": [], "digests": []}

    def add(self, clip_id: str, packed: Packed) -> None:
        """Append a clip that has been made to `conform` to the others."""
        clip = packed.clip
        self.first = self.first or clip
        self._file.write(clip.points.data)
        self.ids.append(clip_id)
        self.labels.append(clip.label)
        self._rates.append(float(clip.fps) if clip.fps else None)
        people, frames = clip.points.shape[:2]
        self._columns["people"].append(people)
        self._columns["frames"].append(frames)
        self._columns["digests"].append(packed.digest)

    def index(
        self, labels: Sequence[str], classes: Sequence[str] | None, splits: Mapping[str, Iterable[int]]
    ) -> dict[str, Any]:
        """The content of `store.json`."""
        if self.first is None:
            raise ValueError("there are no clips")
        number = {name: i for i, name in enumerate(classes or sorted(set(labels)))}
        if unknown := set(labels) - number.keys():
            raise ValueError(f"labels {sorted(unknown)} are not among the classes")
        rows = int(np.dot(self._columns["people"], self._columns["frames"]))
        return {
            "format_version": 1,
            "shape": [rows, *self.first.points.shape[2:]],
            "scored": self.first.scored,
            "layout": self.first.require_layout().to_dict(),
            "classes": list(number),
            "protocol": None,
            "group": None,
            "origin": {},
            "ids": self.ids,
            "labels": [number[label] for label in labels],
            "splits": {name: [int(i) for i in clips] for name, clips in splits.items()},
            "rates": self._rates if any(self._rates) else None,
            **self._columns,
        }

    def recordings_index(
        self, annotations: Sequence[Annotated], classes: Sequence[str], splits: Mapping[str, Iterable[int]]
    ) -> dict[str, Any]:
        """The content of `store.json` for uncut recordings."""
        if not classes:
            raise ValueError("no recording has a labelled action")
        index = self.index([classes[0]] * len(self.ids), classes, splits)
        return index | {"format_version": FORMAT_VERSION, "annotations": list(map(asdict, annotations))}


def describe(clip: Clip) -> str:
    """What all the clips of a store have in common."""
    form = f"{clip.points.shape[2]} joints in {clip.dims}D"
    return f"{form} with a confidence" if clip.scored else form


def conform(packed: Packed, usual: Clip) -> Packed:
    """The clip with its joints in the order of `usual`, or an error if the two cannot share a store."""
    clip = packed.clip
    if describe(clip) != describe(usual):
        problem = f"it has {describe(clip)}, but {usual.name or 'another clip'} has {describe(usual)}"
        if clip.points.shape[2:] == usual.points.shape[2:]:
            problem += "; if they are alike, say what the third channel is with --scored or --no-scored"
        raise ValueError(problem)
    return packed if clip.layout == usual.layout else pack(clip.to_layout(usual.require_layout()))


def is_store(path: Path) -> bool:
    return (path / INDEX_FILE).is_file()


def map_points(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    size, expected = (path / POINTS_FILE).stat().st_size, 4 * np.prod(shape, dtype=np.float64)
    if size != expected:
        raise ValueError(f"{POINTS_FILE} has {size:,} bytes, not {expected:,.0f}; copy or prepare it again")
    return np.memmap(path / POINTS_FILE, "<f4", "r", shape=shape)
