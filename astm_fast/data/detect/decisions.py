"""One reading for a sample of clips, and a clip arranged by it."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from astm_fast.data.clip import check_points_shape
from astm_fast.data.detect.axes import choose_axes, order_axes, refuse_counting_channel, split_flat
from astm_fast.data.detect.confidence import choose_scored, find_unrated
from astm_fast.data.detect.hints import HOLISTIC_ROWS, MOST_FRAMES, Hints, Reading
from astm_fast.data.detect.skeleton import choose_layout, choose_numbering
from astm_fast.data.readers.raw_clip import RawClip, scatter_joints
from astm_fast.data.readers.timing import choose_time_unit, parse_times
from astm_fast.layouts import LAYOUTS, joint_key


def decide(sample: Sequence[RawClip], hints: Hints) -> Reading:
    """Read `sample` in one way. The commonest form decides; clips of another show up when they are read."""
    reasons: dict[str, str] = {}
    axes, reasons["axes"] = choose_axes(sample, hints)
    # Numbers that may be mere names are places only in a layout that was given, now or for the run.
    given = hints.layout or hints.reading.first_joint is not None
    numbers = sorted(
        {number for raw in sample if given or not raw.joints for number in raw.joint_numbers or ()}
    )
    first_joint, count = choose_numbering(numbers, hints) if numbers else (None, None)
    reading = Reading(axes=axes, first_joint=first_joint, joints=count)
    alike = _commonest_form(sample, reading, hints)
    model = max(alike, key=lambda raw: raw.points.shape[-2])
    poses = _pool([raw for raw in alike if raw.points.shape[-2] == model.points.shape[-2]])
    refuse_counting_channel(poses)

    layout, reasons["layout"] = choose_layout(model, poses, hints)
    scored, reasons["scored"] = choose_scored(model, poses, layout, hints)
    if model.layout_in_3d and not scored and not hints.layout:
        layout, reasons["layout"] = model.layout_in_3d, "the format's usual one"
    return replace(
        reading,
        joints=poses.shape[1],
        channels=poses.shape[2],
        layout=layout,
        scored=scored,
        unrated=find_unrated(poses, hints) if scored else (),
        time_unit=_choose_time_unit(sample, hints),
        estimator=model.facts.get("estimator"),
        format=hints.format or hints.reading.format,
        reasons={decision: reason for decision, reason in reasons.items() if reason},
    )


def arrange(raw: RawClip, reading: Reading, hints: Hints) -> RawClip:
    """The clip with points (M, T, V, C), or (N, V, C) if it has rows, and numbered joints in their places."""
    raw = _expected_markers(raw, hints) if raw.markers else raw
    points = raw.points
    if raw.bare:
        points = order_axes(points, reading.axes)
    elif points.ndim == 2:
        raw = replace(raw, scored=False) if points.shape[1] in HOLISTIC_ROWS else raw
        points = split_flat(points, hints)
    if raw.joint_numbers and reading.joints and reading.first_joint is not None:
        if reading.joints != len(raw.joint_numbers):
            points = scatter_joints(
                points, np.subtract(raw.joint_numbers, reading.first_joint), reading.joints
            )
        raw = replace(raw, joints=None)
    check_points_shape(points.shape if raw.rows is None else (1, 1, *points.shape[1:]))
    return replace(raw, points=points, bare=False, joint_numbers=None)


def _expected_markers(raw: RawClip, hints: Hints) -> RawClip:
    """A take with over half of a known marker set loses its others, which could pass for those it lacks."""
    names = raw.joints or ()
    for layout in (layout for layout in hints.expected if layout.name not in LAYOUTS):
        wanted = set(layout.joint_keys)
        kept = [i for i, name in enumerate(names) if joint_key(name) in wanted]
        if 2 * len(kept) > len(wanted):
            return replace(raw, points=raw.points.take(kept, axis=-2), joints=[names[i] for i in kept])
    return raw


def _commonest_form(sample: Sequence[RawClip], reading: Reading, hints: Hints) -> list[RawClip]:
    arranged = []
    for raw in sample:
        with suppress(ValueError):
            arranged.append(arrange(raw, reading, hints))
    arranged = arranged or [arrange(sample[0], reading, hints)]
    forms = [(raw.points.shape[-1], raw.partial or raw.points.shape[-2]) for raw in arranged]
    usual = Counter(forms).most_common(1)[0][0]
    return [raw for raw, form in zip(arranged, forms, strict=True) if form == usual]


def _pool(sample: Sequence[RawClip]) -> np.ndarray:
    """Poses (N, V, C) of all clips, in their order, with NaN for what is infinite."""
    poses = [raw.points.reshape(-1, *raw.points.shape[-2:]) for raw in sample]
    pooled = np.concatenate([clip[:: len(clip) // MOST_FRAMES + 1] for clip in poses], dtype=np.float64)
    return np.where(np.abs(pooled) < np.finfo(np.float32).max, pooled, np.nan)


def _choose_time_unit(sample: Sequence[RawClip], hints: Hints) -> float | None:
    periods = []
    for rows in (raw.rows for raw in sample if raw.rows and raw.rows.stamps and not raw.rows.time_unit):
        times = parse_times(list(dict.fromkeys(rows.stamps or ()))[:MOST_FRAMES])
        if times is not None and (gaps := np.diff(times)[np.diff(times) > 0]).size:
            periods.append(np.median(gaps))
    return choose_time_unit(float(np.median(periods)), hints.reading.time_unit) if periods else None
