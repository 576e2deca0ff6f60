from dataclasses import replace

import numpy as np
import pytest

from astm_fast.data import ClipStore, as_clip, load_clips
from astm_fast.data.splits import hold_out
from tests.data.samples import metres


def store_of(names, label=lambda name: name[0], distinct=10**6):
    clips = [
        replace(as_clip(metres(1, seed=i % distinct)), name=it, label=label(it)) for i, it in enumerate(names)
    ]
    return ClipStore.from_clips(clips, splits={})


def sides(store):
    return {split: sorted(store.ids[i] for i in clips) for split, clips in store.splits.items()}


NAMES = [
    f"{name}/p{i % 10}_{i}" for name, size in zip("abcd", (50, 20, 2, 1), strict=True) for i in range(size)
]


def test_the_drawn_split_is_stratified_and_seeded():
    store = load_clips(store_of(NAMES))
    assert store.split_by == "random"
    assert np.bincount(store.labels[store.splits["test"]]).tolist() == [10, 4, 1]
    assert sorted(np.concatenate(list(store.splits.values()))) == list(range(73))
    assert (
        sides(load_clips(store_of(NAMES[::-1]))) == sides(store) != sides(load_clips(store_of(NAMES), seed=2))
    )


@pytest.mark.parametrize("seed", range(4))
def test_identical_clips_stay_on_one_side(seed):
    store = load_clips(store_of(NAMES[:50], distinct=25), seed=seed)
    assert len(store.splits["test"]) == 10 and not len(store.duplicates("train", "test"))


@pytest.mark.parametrize("group", [r"p\d", r"/p(\d)_\d+"])
def test_a_group_stays_on_one_side_in_validation_too(group):
    store = load_clips(store_of(NAMES[:70]), group=group)
    parts = [*hold_out(store, store.splits["train"], 0.1), store.splits["test"]]
    assert [len({store.ids[i][3] for i in part}) for part in parts] == [7, 1, 2]


@pytest.mark.parametrize(
    ("group", "message"), [("p[0-8]", "7 clips, such as 'a/p9_9'"), ("(", "not a regular")]
)
def test_a_bad_group(group, message):
    with pytest.raises(ValueError, match=message):
        load_clips(store_of(NAMES), group=group)


NTU = ["S001C001P001R001A001", "S002C002P003R001A060", "S003C003P002R001A001", "S018C001P045R001A061"]
UCLA = ["a01_s01_e00_v01", "a01_s01_e00_v02", "a01_s01_e00_v03"]
HOME = ["Walk_p03_r00_v01_c01", "Walk_p02_r00_v01_c02", "Walk_p25_r01_v01_c05", "Walk_p10_r01_v01_c07"]
HOME.append("Cook.Cut_p03_r00_v01_c01_pose3d")


@pytest.mark.parametrize(
    ("names", "protocol", "expected"),
    [
        (NTU, None, "train test train train"),
        (NTU, "X-Sub", "train test train train"),
        (NTU, "ntu60-xsub", "train test train -"),
        (NTU, "xview", "test train train -"),
        (NTU, "xset", "test train test train"),
        (UCLA, None, "train train test"),
        (UCLA, "xview", "train train test"),
        (HOME, None, "train test train test train"),
        (HOME, "cv1", "train test val - -"),
        (HOME, "cv2", "train test val train -"),
    ],
)
def test_protocols(names, protocol, expected):
    store = load_clips(store_of(names, label=lambda name: name), protocol=protocol)
    side = {name: split for split, members in sides(store).items() for name in members}
    assert [side.get(name, "-") for name in names] == expected.split()
    assert sorted(store.classes) == sorted(side)
    assert all(clip.label == clip.name for clip in store)


def test_a_protocol_that_does_not_fit():
    with pytest.raises(ValueError, match="protocol xset does not fit the names of 3 clips"):
        load_clips(store_of(UCLA), protocol="xset")
