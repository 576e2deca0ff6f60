"""Properties that hold for every reader."""

import contextlib
import io
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from astm_fast.data import read_clip
from astm_fast.data.detect import Hints
from astm_fast.data.readers.archives import read_archive
from astm_fast.data.reading import make_clip
from tests.data.samples import long_csv, metres, pixels, pose_frames, skeleton, wide_csv, write

quick = settings(derandomize=True, max_examples=60, deadline=None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("clips")


@settings(quick, max_examples=25)
@given(
    st.integers(1, 9), st.integers(2, 30), st.sampled_from(["xy", "xyz", "xyc", "xyzc"]), st.integers(0, 99)
)
def test_formats_agree(folder, frames, joints, channels, seed):
    names = ["score" if letter == "c" else letter for letter in channels]
    points = pixels(frames, joints, seed)[
        ..., ["xyc".find(letter) if letter != "z" else 0 for letter in channels]
    ]
    points[1:-1][np.random.default_rng(seed).random(points[1:-1].shape[:2]) < 0.2] = np.nan
    contents = {
        "a.npy": np.nan_to_num(points),
        "wide.csv": wide_csv(points, [f"J{j}" for j in range(joints)], names),
        "long.csv": long_csv(points, names),
        "a.json": pose_frames(points, names),
    }
    for name, content in contents.items():
        clip = read_clip(write(folder / name, content))
        assert clip.scored == ("c" in channels)
        assert_array_equal(clip.points[0], points)


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


SMALL = pixels(3, 2)
BODY = {"pose": [0.1, 0.2, 0.3, 0.4], "score": [1, 1]}
FILES = {
    "a.npy": saved(np.save, SMALL),
    "a.npz": saved(np.savez_compressed, SMALL),
    "wide.csv": wide_csv(SMALL, "ab").encode(),
    "long.csv": long_csv(SMALL).encode(),
    "a.skeleton": skeleton([{1: metres(1, 25)[0]}]).encode(),
    "a.json": json.dumps(pose_frames(SMALL)).encode(),
    "b.json": json.dumps({"data": [{"frame_index": 1, "skeleton": [BODY, BODY]}], "label": "a"}).encode(),
    "a.pkl": pickle.dumps(
        {"split": {"train": ["a"]}, "annotations": [{"frame_dir": "a", "label": 0, "keypoint": SMALL[None]}]}
    ),
}


def read_or_refuse(path):
    try:
        if path.suffix == ".pkl":
            for member in read_archive(path):
                with contextlib.suppress(ValueError):
                    make_clip(member.read(), member.id, Hints())
        else:
            assert np.isfinite(read_clip(path).points).any()
    except ValueError as error:
        assert str(error).startswith(str(path))


@pytest.mark.parametrize("name", FILES)
@quick
@given(
    st.floats(0, 1),
    st.integers(0, 9),
    st.binary(max_size=3) | st.sampled_from([b"9e99", b"-", b",", b"\n", b'"']),
)
def test_a_damaged_file_is_read_or_refused_by_name(folder, name, where, removed, inserted):
    cut = int(where * len(FILES[name]))
    read_or_refuse(write(folder / name, FILES[name][:cut] + inserted + FILES[name][cut + removed :]))


KEYS = "keypoints x y z score name people pose_keypoints_2d data frame_index skeleton pose skeletons frames"
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.floats() | st.just("a"),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3)
    ),
    max_leaves=12,
)


@quick
@given(JSON)
def test_any_json_is_read_or_refused_by_name(folder, content):
    read_or_refuse(write(folder / "any.json", json.dumps(content)))
