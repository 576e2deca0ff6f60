"""Dividing clips into the folds of a cross-validation."""

from dataclasses import replace
from typing import Literal

import numpy as np

from astm_fast.data.splits import draw_lot, grouped_by, is_drawn, kept_together
from astm_fast.data.store import ClipStore, Indices
from astm_fast.data.takes import with_9_before_10

# A number of folds, or one for each group.
Folds = int | Literal["group"]


def pooled(store: ClipStore, with_test: bool = False) -> ClipStore:
    """`store` with all its clips as training clips, but for a test split of the data's own.

    That one stays aside, unless `with_test`.
    """
    aside = np.zeros(0, np.int64)
    if not (with_test or is_drawn(store)):
        aside = store.splits.get("test", aside)
    train = np.setdiff1d(np.concatenate(list(store.splits.values())), aside)
    split_by = store.split_by if len(aside) else drawn_by(store)
    return replace(store, splits={"train": train, "test": aside}, split_by=split_by)


def drawn_by(store: ClipStore) -> str:
    """The `split_by` of its folds."""
    return "group" if grouped_by(store) else "random"


def draw_folds(
    store: ClipStore, clips: np.ndarray, folds: Folds, seed: int = 0, seen: Indices = ()
) -> dict[str, np.ndarray]:
    """Divide the `clips` of `store`, given as indices, into folds, by the folds' names.

    Each group stays whole or, without groups, each take. Within that, every fold gets about the same share
    of each class. The draw depends only on `seed` and the ids, not on their order. The clips that the
    starting weights have `seen` can test nothing, so their groups or takes are in no fold.
    """
    if folds == "group" and not grouped_by(store):
        raise ValueError(
            "--folds group leaves out one group at a time, so it needs --group, a pattern that finds the "
            f"person in a name such as {store.ids[0]!r}"
        )
    units: dict[str, list[int]] = {}
    for clip, name in zip(clips.tolist(), kept_together(store, clips), strict=True):
        units.setdefault(name, []).append(clip)
    least = 2 if folds == "group" else folds
    if len(units) < least:
        found = f"{grouped_by(store)} finds only {len(units)}"
        if not grouped_by(store):
            found = (
                f"by their names and points there are only {len(units)} takes, unless --group says otherwise"
            )
        raise ValueError(f"--folds {folds} keeps each group or take whole, and {found}")
    spent, count = set(seen), len(units)
    units = {name: own for name, own in units.items() if spent.isdisjoint(own)}
    if len(units) < least:
        raise ValueError(
            f"--folds {folds} needs {least} groups or takes to test, and clips of {count - len(units)} of "
            f"the {count} have trained the run that --init names; start from one that has seen other data"
        )
    if folds == "group":
        return {name: np.array(units[name]) for name in sorted(sorted(units), key=with_9_before_10)}

    labels = {name: store.occurrences(own)[1] for name, own in units.items()}
    sizes = np.bincount(np.concatenate(list(labels.values())))
    counts = np.zeros((folds, len(sizes)), np.int64)
    chosen: list[list[int]] = [[] for _ in range(folds)]
    for name in sorted(units, key=lambda name: (-len(labels[name]), draw_lot(seed, name))):
        classes, more = np.unique(labels[name], return_counts=True)
        # What it would add to the sum of the squares of each fold's shares of the classes.
        crowding = counts[:, classes] @ (more / sizes[classes] ** 2)
        fold = np.lexsort((counts.sum(1), crowding))[0]
        counts[fold, classes] += more
        chosen[fold] += units[name]
    return {str(number): np.sort(own) for number, own in enumerate(chosen, 1)}
