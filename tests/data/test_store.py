import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from astm_fast.data import ClipStore, as_clip, load_clips
from astm_fast.data.synthetic import synthetic_clips
from tests.data.samples import metres

VERSION_1 = Path(__file__).parent / "store_v1"


def test_people_are_ranked_and_absent_ones_dropped():
    slow, fast = metres(seed=1) / 10, metres()
    clips = [as_clip(np.stack([slow, slow * 0, fast])), as_clip(metres(3)), as_clip(np.stack([fast, slow]))]
    store = ClipStore.from_clips(clips)
    assert (store.offsets.tolist(), store.people.tolist(), store.frames.tolist()) == (
        [0, 12, 15],
        [2, 1, 2],
        [6, 3, 6],
    )
    assert_array_equal(store[0].points, [fast, slow])
    assert store.duplicates([0], [1, 2]).tolist() == [2]


def test_a_version_1_store_opens_whole():
    store = load_clips(VERSION_1)
    assert (store.ids, store.classes) == (["train/nod/a", "train/wave/b", "test/wave/c"], ["nod", "wave"])
    assert (store.layout.joints, store.layout.parents, store.layout.up) == (("hip", "head"), (0, 0), 1)
    assert (store.dims, store.scored, store.labels.tolist(), store.group) == (2, True, [0, 1, 1], "[abc]$")
    assert {name: it.tolist() for name, it in store.splits.items()} == {"train": [0, 1], "test": [2]}
    assert_array_equal(store[0].points, [[[[1, 2, 0.5], [np.nan] * 3]]])
    assert_array_equal(store[1].points, np.arange(1, 25).reshape(2, 2, 2, 3))
    assert store.duplicates("train", "test").tolist() == [2]
    assert_array_equal(ClipStore.from_clips(store[i] for i in range(3)).digests, store.digests)


def test_a_pickle_maps_the_file_again():
    store = pickle.loads(pickle.dumps(ClipStore.open(VERSION_1)))
    assert isinstance(store.points, np.memmap)
    assert store[1].points.sum() == 300


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "newer astm-fast"),
        ({"frames": [1, 2, 3]}, "does not fit"),
        ({"labels": [0, 1, 2]}, "does not fit"),
        ({"splits": {"train": [3]}}, "does not fit"),
        ({"shape": [10, 2, 3]}, "216 bytes, not 240"),
    ],
)
def test_a_damaged_store_is_refused(tmp_path, change, message):
    index = Path(shutil.copytree(VERSION_1, tmp_path / "copy"), "store.json")
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    with pytest.raises(ValueError, match=f"copy: .*{message}"):
        load_clips(index.parent)


def test_synthetic_clips_repeat_and_have_rigid_bones():
    store = synthetic_clips(1, train=1, test=1)
    assert len(store.classes) == len(store.splits["train"]) == len(store.splits["test"]) == 8
    assert_array_equal(store.points, synthetic_clips(1, train=1, test=1).points)
    assert len(set(store.digests)) == 16
    for clip in store:
        forearm = np.linalg.norm(clip.points[0, :, 5] - clip.points[0, :, 6], axis=-1)
        assert 0.2 < forearm.mean() < 0.3 and forearm.std() < 0.02
