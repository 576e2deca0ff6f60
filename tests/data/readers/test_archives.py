import collections
import os
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from astm_fast.data import load_clips
from astm_fast.data.readers.pickles import load_pickle
from tests.data.samples import metres, pixels, write

ONE, TWO = metres(5, 25)[None], np.stack([metres(7, 25, 1), metres(7, 25, 2) / 10])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_ctr_gcn(tmp_path, save):
    centred = ONE - ONE[0, 0, 1]
    x = np.zeros((4, 12, 2, 25, 3), np.float32)
    x[0, :5, :1], x[1, :7], x[2, :5] = centred.swapaxes(0, 1), TWO.swapaxes(0, 1), ONE.swapaxes(0, 1)
    x, y = x.reshape(4, 12, 150), np.eye(11)[[10, 2, 2, 2]]
    save(tmp_path / "ntu.npz", x_train=x[:2], y_train=y[:2], x_test=x[2:], y_test=y[2:])
    for source in (tmp_path / "ntu.npz", tmp_path):
        with pytest.warns(UserWarning, match="test/000001: nobody"):
            store = load_clips(source)
        assert (store.layout.name, store.classes, store.labels.tolist()) == ("ntu25", ["2", "10"], [1, 0, 0])
        assert store.splits["test"].tolist() == [2]
        for clip, expected in zip(store, [centred, TWO, ONE], strict=True):
            assert_array_equal(clip.points, expected)


def test_2s_agcn(tmp_path):
    centred = ONE - ONE[:, :, 1:2]
    for split, people in (("train", centred), ("val", TWO)):
        looped = np.zeros((2, 16, 25, 3), np.float32)
        looped[: len(people)] = people[:, np.arange(16) % people.shape[1]]
        write(tmp_path / f"{split}_data_joint.npy", np.ascontiguousarray(looped.transpose(3, 1, 2, 0)[None]))
        write(tmp_path / f"{split}_data_bone.npy", np.zeros(3))
        write(tmp_path / f"{split}_label.pkl", pickle.dumps(([f"{split}.skeleton"], [np.int64(4)])))
    for source in (tmp_path, tmp_path / "val_data_joint.npy"):
        store = load_clips(source)
        assert (store.ids, store.classes, store.splits["test"].tolist()) == (["train", "val"], ["4"], [1])
        assert_array_equal(store[0].points, centred)
        assert_array_equal(store[1].points, TWO)


def annotations():
    clips = [pixels(4 + i, seed=i)[None].astype(np.float16) for i in range(4)]
    return clips, [
        {
            "frame_dir": f"v{i}",
            "label": i % 2,
            "keypoint": it[..., :2],
            "keypoint_score": it[..., 2],
            "img_shape": (9, 9),
        }
        for i, it in enumerate(clips)
    ]


def test_pyskl(tmp_path):
    clips, entries = annotations()
    split = {"xsub_train": ["v0", "v1"], "xsub_val": ["v2", "v3"], "xview_train": ["v3"], "xview_val": ["v0"]}
    path = write(tmp_path / "a.pkl", pickle.dumps({"split": split, "annotations": entries}))
    store = load_clips(path)
    assert (store.layout.name, store.scored, store.splits["test"].tolist()) == ("coco17", True, [2, 3])
    assert_array_equal(store[3].points, clips[3])
    assert load_clips(path, protocol="xview").splits["test"].tolist() == [0]
    with pytest.raises(ValueError, match="choose from xsub, xview"):
        load_clips(path, protocol="xfoo")


def test_pyskl_as_a_bare_list(tmp_path):
    entries = [*annotations()[1], {"frame_dir": "blank", "label": 0}]
    with pytest.warns(UserWarning, match="clip blank: it has no `keypoint`"):
        assert len(load_clips(write(tmp_path / "a.pkl", pickle.dumps(entries)))) == 4
    entries[1]["label"] = [1, 2]
    with pytest.raises(ValueError, match=r"a.pkl: clip v1: its label"):
        load_clips(write(tmp_path / "a.pkl", pickle.dumps(entries)))


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickled_arrays_are_read_exactly(tmp_path, protocol):
    arrays = [TWO, TWO.T, TWO.swapaxes(1, 2), TWO[..., :2], TWO.astype(">f2"), np.array(["ab", "c"]), TWO[:0]]
    arrays.append(np.array(["a", 1], object))
    content = collections.OrderedDict(arrays=arrays, scalar=np.float32(1.5))
    loaded = load_pickle(write(tmp_path / "a.pkl", pickle.dumps(content, protocol)))
    assert loaded["scalar"] == 1.5
    for actual, expected in zip(loaded["arrays"], arrays, strict=True):
        assert_array_equal(actual.array, expected)


def test_a_pickle_runs_nothing(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(ValueError, match=r"a.pkl: it asks for \w+.mkdir"):
        load_clips(write(tmp_path / "a.pkl", pickle.dumps([MakesAFolder()])))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        pickle.dumps(annotations()[1])[:-99],
        b"\x80\x04]r\xff\xff\xff\x7f.",
        b"\x80\x05\x96" + bytes([0] * 5 + [1, 0, 0]),
    ],
    ids=["cut short", "huge memo", "huge length"],
)
def test_a_pickle_cannot_claim_more_than_it_holds(tmp_path, content):
    with pytest.raises(ValueError, match=r"a.pkl: not a whole pickle"):
        load_clips(write(tmp_path / "a.pkl", content))


def test_2s_agcn_loops_each_person_before_it_centres_both(tmp_path):
    people = [metres(7, 25, 1), metres(5, 25, 2) / 10]
    looped = np.stack([person[np.arange(30) % len(person)] for person in people])
    looped -= looped[0, :, 1:2]
    write(tmp_path / "train_data_joint.npy", np.ascontiguousarray(looped.transpose(3, 1, 2, 0)[None]))
    write(tmp_path / "train_label.pkl", pickle.dumps((["a"], [0])))
    expected = looped[:, :7].copy()
    expected[1, 5:] = np.nan
    assert_array_equal(load_clips(tmp_path)[0].points, expected)
