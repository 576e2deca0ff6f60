"""What a data set or a single clip holds, in numbers."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from astm_fast.data.detect import Hints
from astm_fast.data.loading.sampling import read_alone, stored_reading
from astm_fast.data.pipeline.measures import find_up
from astm_fast.data.splits import split_caveat
from astm_fast.data.store import ClipStore
from astm_fast.layouts import Layout, draw_tree

_SAMPLE = 300
_UNITS = {
    1.0: "seconds",
    1e-3: "milliseconds",
    1e-6: "microseconds",
    1e-7: "100 ns ticks",
    1e-9: "nanoseconds",
}


def summarise(store: ClipStore) -> dict[str, Any]:
    """The facts that `astm-fast inspect` prints, in JSON's types. Shares are fractions."""
    missing, poses, empty_frames = np.zeros(store.layout.num_joints), 0, 0
    for start, people, frames in zip(store.offsets, store.people, store.frames, strict=True):
        absent = np.isnan(store.points[start : start + people * frames, :, 0])
        seen = ~absent.all(axis=1)
        missing += absent[seen].sum(axis=0)
        poses += int(seen.sum())
        empty_frames += int(frames - seen.reshape(people, frames).any(axis=0).sum())

    sample = range(0, len(store), len(store) // _SAMPLE + 1)
    up = find_up([store[i].points[0, ..., : store.dims] for i in sample], store.layout)

    same: dict[int, list[str]] = {}
    for digest, name in zip(store.digests.tolist(), store.ids, strict=True):
        same.setdefault(digest, []).append(name)
    counts = {
        name: np.bincount(store.occurrences(clips)[1], minlength=len(store.classes)).tolist()
        for name, clips in store.splits.items()
    }
    return {
        "clips": len(store),
        "recordings": store.annotations is not None,
        "splits": {name: len(clips) for name, clips in store.splits.items()},
        "split_by": store.split_by,
        "split_caveat": split_caveat(store),
        "classes": {
            name: {split: counts[split][i] for split in counts} for i, name in enumerate(store.classes)
        },
        "layout": store.layout.name,
        "joints": store.layout.num_joints,
        "dims": store.dims,
        "scored": store.scored,
        "reading": _decisions(store.origin.get("reading", {})),
        "tree": _tree(store.layout),
        "fps": store.frame_rate(range(len(store))),
        "up": None if up is None else "xyz"[up],
        "frames": {
            "min": int(store.frames.min()),
            "median": float(np.median(store.frames)),
            "max": int(store.frames.max()),
        },
        "people": {str(count): int(clips) for count, clips in enumerate(np.bincount(store.people)) if clips},
        "empty_frames": empty_frames / int(store.frames.sum()),
        "missing_joints": float(missing.mean() / poses),
        "missing_by_joint": dict(zip(store.layout.joints, (missing / poses).tolist(), strict=True)),
        "duplicates": [names for names in same.values() if len(names) > 1],
        "test_duplicates": [store.ids[i] for i in store.duplicates("train", "test")],
        "skipped": store.origin.get("skipped", []),
        "strays": store.origin.get("strays", []),
    }


def summarise_clip(path: Path, hints: Hints) -> dict[str, Any]:
    """The same for one file, or one folder of frames. It need not have a class or a known layout."""
    clip, hints = read_alone(path, hints)
    people, frames, joints, _ = clip.points.shape
    absent = np.isnan(clip.points[..., 0])
    seen = ~absent.all(axis=2)
    names = clip.layout.joints if clip.layout else clip.joints or [f"joint {i}" for i in range(joints)]
    up = find_up(list(clip.points[..., : clip.dims]), clip.layout) if clip.layout else None
    try:
        layout, problem = clip.require_layout().name, None
    except ValueError as error:
        layout, problem = None, str(error)
    labels = Counter(() if clip.frame_labels is None else filter(None, clip.frame_labels.flat))
    return {
        "label": clip.label,
        "row_labels": dict(labels),
        "layout": layout,
        "layout_problem": problem,
        "joints": joints,
        "dims": clip.dims,
        "scored": clip.scored,
        "reading": _decisions(stored_reading(hints)),
        "tree": clip.layout and _tree(clip.layout),
        "fps": clip.fps,
        "up": None if up is None else "xyz"[up],
        "frames": frames,
        "frame_numbers": [clip.frame_number(0), clip.frame_number(frames - 1)],
        "people": people,
        "person_ids": []
        if clip.person_ids is None
        else list(dict.fromkeys(filter(None, clip.person_ids.flat))),
        "empty_frames": float(1 - seen.any(axis=0).mean()),
        "missing_joints": float(absent[seen].mean()),
        "missing_by_joint": dict(zip(names, absent[seen].mean(axis=0).tolist(), strict=True)),
    }


def _tree(layout: Layout) -> str | None:
    return draw_tree(layout) if layout.name.startswith("derived") else None


def _decisions(reading: Mapping[str, Any]) -> dict[str, str]:
    """Each decision in words, with what it rests on."""
    reasons, channels = reading.get("reasons", {}), reading.get("channels")
    last = "a confidence" if reading.get("scored") else "z" if channels == 3 else "passed over"
    unrated, unit = len(reading.get("unrated", ())), reading.get("time_unit")
    decisions = {
        "format": reading.get("format") and f"{reading['format']}: as given",
        "axes": reading.get("axes") and f"({reading['axes']}): {reasons.get('axes')}",
        "joint numbers": reading.get("first_joint") is not None and f"from {reading['first_joint']}",
        "layout": reading.get("layout") and f"{reading['layout']['name']}: {reasons.get('layout')}",
        "last channel": channels and channels > 2 and f"{last}: {reasons.get('scored')}",
        "confidence": unrated and f"always 0 for {unrated} joints that have places, so those are believed",
        "time stamps": unit and f"{_UNITS.get(unit, unit)}: this gives a camera's rate",
        "left out": reading.get("left_out"),
        "estimator": reading.get("estimator"),
    }
    return {name: text for name, text in decisions.items() if text}
