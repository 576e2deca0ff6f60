from dataclasses import replace

import numpy as np
import pytest

from astm_fast.data import Clip, ClipStore
from astm_fast.data.folds import draw_folds
from astm_fast.layouts import get_layout


def store_of(names, group=None):
    rng, layout = np.random.default_rng(0), get_layout("coco17")
    clips = [
        Clip(rng.random((1, 9, 17, 2), np.float32), layout, False, name, label=name.split("/")[0])
        for name in names
    ]
    return replace(ClipStore.from_clips(clips), group=group)


def names_by_fold(store, folds, seed=0):
    drawn = draw_folds(store, np.arange(len(store)), folds, seed)
    return {name: sorted(store.ids[i] for i in clips) for name, clips in drawn.items()}


NUMBERED = [f"{label}/{i}" for label, count in (("a", 23), ("b", 11), ("c", 3)) for i in range(count)]


def test_each_clip_is_in_one_fold_and_each_class_is_spread_evenly():
    folds = names_by_fold(store_of(NUMBERED), 5)
    assert sorted(name for fold in folds.values() for name in fold) == sorted(NUMBERED)
    counts = np.array(
        [[sum(name[0] == label for name in fold) for label in "abc"] for fold in folds.values()]
    )
    assert np.ptp(counts, axis=0).max() == np.ptp(counts.sum(1)) == 1


def test_the_seed_decides_and_the_order_does_not():
    folds = names_by_fold(store_of(NUMBERED), 3)
    assert folds == names_by_fold(store_of(NUMBERED[::-1]), 3) != names_by_fold(store_of(NUMBERED), 3, seed=1)


@pytest.mark.parametrize("group", [None, "[a-z]+day"])
def test_takes_and_groups_stay_whole(group):
    days = ["monday", "tuesday", "wednesday", "thursday", "friday", "sunday"]
    store = store_of([f"{label}/{day}_{i}" for label in "ab" for day in days for i in range(3)], group)
    found = [{name[2:-2] for name in fold} for fold in names_by_fold(store, 3).values()]
    assert list(map(len, found)) == [2, 2, 2] and set.union(*found) == set(days)
    with pytest.raises(ValueError, match="only 6"):
        names_by_fold(store, 7)


def test_groups_of_one_class_each_are_stratified_too():
    store = store_of([f"{'ab'[person % 2]}/p{person}_{i}" for person in range(8) for i in range(2)], r"p\d+")
    assert all([name[0] for name in fold] == list("aabb") for fold in names_by_fold(store, 4).values())


def test_a_fold_for_each_group():
    names = [f"{label}/p{person}" for label in "ab" for person in (10, 9, 1)]
    folds = names_by_fold(store_of(names, r"p\d+"), "group")
    assert list(folds.items()) == [(name, [f"a/{name}", f"b/{name}"]) for name in ("p1", "p9", "p10")]
    with pytest.raises(ValueError, match="needs --group"):
        names_by_fold(store_of(names), "group")
