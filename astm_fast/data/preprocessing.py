"""From raw points to model input. Training, prediction and export all come through here."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from astm_fast.data.clip import Clip, NobodyError
from astm_fast.data.people import rank_people
from astm_fast.data.store import ClipStore
from astm_fast.layouts import Layout
from astm_fast.ops.high_order_features import (
    HIP,
    MIRROR,
    PARENT,
    Streams,
    high_order_features_reference,
    joint_table,
    launch,
    native_module,
    stream_channels,
)

__all__ = ["Preprocessing", "preprocess", "preprocess_reference", "stream_channels"]

# The columns of a table of windows, one row a clip, as in `Window` in csrc/high_order_features.h.
OFFSET, STRIDE, PEOPLE, FRAMES, START, LENGTH, MIRRORED = range(7)
BONES_PER_UNIT = 4

# Crop number k of n.
Crop = tuple[int, int]


@dataclass(frozen=True)
class Preprocessing:
    """What a model's input is made of; it is stored with the model.

    At test time the middle `crop` of a clip is resized to `frames`. When several crops are averaged, each
    covers `multi_crop` of it. `smoothing` is a mean over three frames.
    """

    frames: int = 64
    num_person: int = 1
    dims: int = 3
    scored: bool = False
    smoothing: bool = False
    crop: float = 0.95
    multi_crop: float = 0.85

    def __post_init__(self) -> None:
        for name in ("frames", "num_person"):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 1:
                raise ValueError(f"{name} must be a whole number, at least 1, not {getattr(self, name)!r}")
        for name in ("crop", "multi_crop"):
            if not 0 < getattr(self, name) <= 1:
                raise ValueError(f"{name} must be above 0 and at most 1, not {getattr(self, name)!r}")
        if self.dims not in (2, 3):
            raise ValueError(f"dims must be 2 or 3, not {self.dims!r}")

    @classmethod
    def for_store(cls, store: ClipStore, train: np.ndarray, **settings: Any) -> "Preprocessing":
        """Suit the clips of `store` whose indices are `train`. `settings` override any field."""
        slots = _filled_slots(store.people[train], store.labels[train])
        return cls(**{"num_person": slots, "dims": int(store.dims), "scored": bool(store.scored), **settings})

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Preprocessing":
        return cls(**fields)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def channels(self) -> int:
        """Of a raw point."""
        return self.dims + self.scored

    def window(self, frames: int, crop: Crop = (0, 1)) -> tuple[int, int]:
        """The start and length of a test crop of a clip. Several are spread evenly from end to end."""
        number, count = crop
        if not 0 <= number < count:
            raise ValueError(f"crop must be (k, n) with 0 <= k < n, not {crop}")
        length = max(round(frames * (self.crop if count == 1 else self.multi_crop)), 1)
        spare = frames - length
        return spare // 2 if count == 1 else spare * number // (count - 1), length

    def check(self, what: str, dims: int, scored: bool) -> None:
        """Refuse points of another kind than the model's."""
        if (dims, scored) != (self.dims, self.scored):
            given, needed = (
                f"{axes}D points with{'' if has_score else 'out'} a confidence"
                for axes, has_score in ((dims, scored), (self.dims, self.scored))
            )
            raise ValueError(f"{what} has {given}, but the model takes {needed}")


def _filled_slots(people: np.ndarray, labels: np.ndarray) -> int:
    """A slot counts if one clip in twenty fills it, or most clips of some class do.

    The input norm of a slot that is almost always empty would blow up the one stray body that lands there.
    """
    classes = np.unique(labels, return_inverse=True)[1]
    slots = 1
    while (filled := people > slots).any():
        by_class = np.bincount(classes, filled)
        if filled.mean() < 0.05 and not ((by_class >= 3) & (by_class > np.bincount(classes) / 2)).any():
            break
        slots += 1
    return slots


def preprocess(
    clips: Sequence[Clip],
    layout: Layout,
    preprocessing: Preprocessing,
    streams: Streams,
    crop: Crop = (0, 1),
    device: torch.device | str = "cpu",
) -> Tensor:
    """Model input (N, C, T, V, M) for clips whose joints are in `layout`'s order.

    People fill the slots in the order of `rank_people`, as in a store; those beyond the slots are left out.
    """
    point = (layout.num_joints, preprocessing.channels)
    rows, windows, offset = [np.empty((0, *point), np.float32)], [], 0
    for clip in clips:
        name, points = clip.name or "the clip", clip.points
        preprocessing.check(name, clip.dims, clip.scored)
        if points.shape[2:] != point:
            raise ValueError(f"{name}: expected points (M, T, {point[0]}, {point[1]}), not {points.shape}")
        points = points[rank_people(points, clip.dims)[: preprocessing.num_person]]
        if not len(points):
            raise NobodyError(f"{name}: nobody is in it")
        people, frames = points.shape[:2]
        rows.append(points.reshape(-1, *point))
        windows.append((offset, frames, people, frames, *preprocessing.window(frames, crop), 0))
        offset += people * frames
    ragged = torch.from_numpy(np.concatenate(rows, dtype=np.float32))
    table = torch.from_numpy(np.array(windows, np.int64).reshape(-1, 7))
    longest = max((window[FRAMES] for window in windows), default=1)
    return model_input(ragged, table, None, longest, layout, preprocessing, streams).to(device)


def preprocess_reference(
    points: Tensor, layout: Layout, preprocessing: Preprocessing, streams: Streams, crop: Crop = (0, 1)
) -> Tensor:
    """`preprocess` for clips of one length, (N, M, T, V, C), in operators that ONNX has."""
    frames = int(points.shape[2])
    points = _fill_slots(points, preprocessing)
    window = (0, frames, preprocessing.num_person, frames, *preprocessing.window(frames, crop), 0)
    windows = torch.tensor([window], device=points.device)
    x = _resample(points, windows, None, layout, preprocessing)
    return high_order_features_reference(x, layout, streams, scored=preprocessing.scored)


def model_input(
    points: Tensor,
    windows: Tensor,
    transforms: Tensor | None,
    longest: int,
    layout: Layout,
    preprocessing: Preprocessing,
    streams: Streams,
) -> Tensor:
    """Model input from ragged `points` (rows, V, C), through the kernel where it is built.

    `windows` (N, 7) must lie within `points` and have at most `longest` frames; `transforms` is (N, D, D).
    """
    p = preprocessing
    module = native_module(points)
    if module is None:
        x = _resample(padded(points, windows, p.num_person, longest), windows, transforms, layout, p)
        return high_order_features_reference(x, layout, streams, scored=p.scored)
    shape = (windows.shape[0], p.channels, p.frames, layout.num_joints, p.num_person)
    return launch(module, points, shape, layout, streams, p.scored, windows, transforms, p.smoothing)


def padded(points: Tensor, windows: Tensor, people: int, frames: int) -> Tensor:
    """The whole clips that `windows` name, as (N, people, frames, V, C) filled up with NaN."""
    column = windows[:, :, None, None].unbind(1)
    person = torch.arange(people, device=points.device)[:, None]
    frame = torch.arange(frames, device=points.device)
    inside = (person < column[PEOPLE]) & (frame < column[FRAMES])
    rows = (column[OFFSET] + person * column[STRIDE] + frame) * inside
    return torch.where(inside[..., None, None], points[rows], torch.nan)


def mean_bone_length(points: Tensor, layout: Layout) -> Tensor:
    """Of one person's coordinates (N, T, V, D), over the bones that are seen: (N, 1, 1, 1), or NaN."""
    parents = joint_table(layout, 1, points.device)[PARENT]
    roots = parents == torch.arange(layout.num_joints, device=points.device)
    bones = torch.where(roots[:, None], torch.nan, points - points.index_select(2, parents))
    return _mean(_norm(bones), (1, 2))


def _fill_slots(points: Tensor, preprocessing: Preprocessing) -> Tensor:
    """(N, M, T, V, C) as (N, num_person, T, V, C), in the order of `rank_people`."""
    people, slots = int(points.shape[1]), preprocessing.num_person
    if people > 1:
        steps = _norm((points[:, :, 1:] - points[:, :, :-1])[..., : preprocessing.dims])
        travel = torch.where(steps.isnan(), 0, steps).sum((2, 3, 4))
        seen = (~points[..., 0].isnan()).to(points.dtype).sum((2, 3))
        merit = torch.where(travel > 0, travel, -1 / (1 + seen))
        # A stable sort, spelt out.
        person = torch.arange(people, device=points.device)
        mine, theirs = merit[:, :, None], merit[:, None, :]
        place = ((theirs > mine) | ((theirs == mine) & (person < person[:, None]))).long().sum(2)
        order = ((place[:, None, :] == person[:slots, None]).long() * person).sum(2)
        points = points.gather(1, order[:, :, None, None, None].expand(-1, -1, *points.shape[2:]))
    empty = [torch.full_like(points[:, :1], torch.nan) for _ in range(people, slots)]
    return torch.cat([points, *empty], 1) if empty else points


def _resample(
    points: Tensor, windows: Tensor, transforms: Tensor | None, layout: Layout, preprocessing: Preprocessing
) -> Tensor:
    """Smooth, centre, scale, crop, resize and turn (N, M, T, V, C) to (N, C, frames, V, M), keeping NaN."""
    dims, device = preprocessing.dims, points.device
    column = windows[:, :, None].unbind(1)
    points = torch.where(points.isfinite().all(-1, keepdim=True), points, torch.nan)
    if preprocessing.smoothing:
        t = torch.arange(points.shape[2], device=device)[None]
        before, after = (t - 1).clamp(min=0), torch.minimum(t + 1, column[FRAMES] - 1)
        points = (_frames(points, before) + points + _frames(points, after)) / 3

    main = points[:, 0, :, :, :dims]
    origin = _origin(main, layout)
    size = mean_bone_length(main, layout)
    size = torch.where(size > 0, size, _mean(_norm(main - origin), (1, 2)))
    size = torch.where(size > 0, size, 1)
    centred = (points[..., :dims] - origin[:, None]) / (BONES_PER_UNIT * size[:, None])
    points = torch.cat([centred, points[..., dims:]], -1) if preprocessing.scored else centred

    # In integers, so that a frame that is hit exactly never needs its neighbour, which may be missing.
    steps = max(preprocessing.frames - 1, 1)
    position = torch.arange(preprocessing.frames, device=device) * (column[LENGTH] - 1)
    t, rest = column[START] + position // steps, position % steps
    a, b = _frames(points, t), _frames(points, t + rest.clamp(max=1))
    points = a + (rest.to(a.dtype) / steps)[:, None, :, None, None] * (b - a)

    if transforms is not None:
        mirrored = points.index_select(3, joint_table(layout, 1, device)[MIRROR])
        points = torch.where(column[MIRRORED][..., None, None, None] > 0, mirrored, points)
        # Not a matrix product, which autocast and TF32 would round.
        turned = (transforms[:, None, None, None] * points[..., None, :dims]).sum(-1)
        points = torch.cat([turned, points[..., dims:]], -1)
    return points.permute(0, 4, 2, 3, 1)


def _origin(main: Tensor, layout: Layout) -> Tensor:
    """The hip in the first of the most complete frames of (N, T, V, D); without a hip, that frame's mean."""
    frames, joints = main.shape[1:3]
    ends = joint_table(layout, 1, main.device)[HIP : HIP + 2, 0]
    hip = main.index_select(2, ends).mean(2, keepdim=True)
    seen = (~main[..., 0].isnan()).long().sum(2) + joints * (~hip[:, :, 0, 0].isnan()).long()
    best = (seen * frames - torch.arange(frames, device=main.device)).argmax(1, keepdim=True)
    return _frames(torch.where(hip.isnan(), _mean(main, (2,)), hip)[:, None], best)[:, 0]


def _frames(points: Tensor, t: Tensor) -> Tensor:
    """Frames `t`, (N or 1, count), of (N, M, T, V, C)."""
    clips, people, _, joints, channels = points.shape
    return points.gather(2, t[:, None, :, None, None].expand(clips, people, -1, joints, channels))


def _norm(vectors: Tensor) -> Tensor:
    return (vectors * vectors).sum(-1, keepdim=True).sqrt()


def _mean(values: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`nanmean`, which ONNX lacks."""
    seen = ~values.isnan()
    return torch.where(seen, values, 0).sum(axes, keepdim=True) / seen.to(values.dtype).sum(
        axes, keepdim=True
    )
