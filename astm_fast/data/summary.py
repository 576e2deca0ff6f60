"""What a data set holds, in numbers."""

from typing import Any

import numpy as np

from astm_fast.data.pipeline.measures import find_up
from astm_fast.data.store import ClipStore

_SAMPLE = 300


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
        name: np.bincount(store.labels[clips], minlength=len(store.classes)).tolist()
        for name, clips in store.splits.items()
    }
    return {
        "clips": len(store),
        "splits": {name: len(clips) for name, clips in store.splits.items()},
        "split_by": store.split_by,
        "classes": {
            name: {split: counts[split][i] for split in counts} for i, name in enumerate(store.classes)
        },
        "layout": store.layout.name,
        "joints": store.layout.num_joints,
        "dims": store.dims,
        "scored": store.scored,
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
