"""DeepLabCut's and SLEAP's `.h5` files run no code, reach no other file, and keep to the limits."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from astm_fast.data import read_clip

h5py = pytest.importorskip("h5py")
CASES = Path(__file__).with_name("cases")
SLEAP = CASES / "sleap_old.analysis.h5"


def test_the_pickled_names_run_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = shutil.copyfile(CASES / "deeplabcut_table.h5", tmp_path / "a.h5")
    with h5py.File(path, "r+") as file:
        file["df_with_missing/table"].attrs["values_block_0_kind"] = np.bytes_(
            pickle.dumps(MakesAFolder(), 0)
        )
    with pytest.raises(ValueError, match=r"a.h5: it asks for \w+.mkdir"):
        read_clip(path)
    assert not (tmp_path / "made").exists()


def external_link(file):
    file["tracks"] = h5py.ExternalLink(str(SLEAP), "tracks")


def soft_link(file):
    file["other"] = h5py.ExternalLink(str(SLEAP), "/")
    file["tracks"] = h5py.SoftLink("/other/tracks")


def external_storage(file):
    file.create_dataset("tracks", (2, 2, 5, 6), "f4", external=str(SLEAP))


def virtual(file):
    layout = h5py.VirtualLayout((2, 2, 5, 6), "f8")
    layout[:] = h5py.VirtualSource(str(SLEAP), "tracks", layout.shape)
    file.create_virtual_dataset("tracks", layout)


def huge(file):
    file.create_dataset("tracks", (2, 2, 5, 10**9), "f8", chunks=(2, 2, 5, 10))


def frames_first(file):
    file["tracks"] = np.ones((6, 2, 5, 2))


def anipose(file):
    del file["node_names"]
    file["tracks"] = np.ones((6, 2, 5, 3))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        *((change, "not followed") for change in (external_link, soft_link, external_storage, virtual)),
        (huge, "the limit is"),
        (frames_first, r"writes \(animals, 2, 5, frames\)"),
        (anipose, "sleap-anipose"),
    ],
)
def test_refused_with_the_cause(tmp_path, change, cause):
    path = shutil.copyfile(SLEAP, tmp_path / "a.h5")
    with h5py.File(path, "r+") as file:
        del file["tracks"]
        change(file)
    with pytest.raises(ValueError, match=f"a.h5: .*{cause}"):
        read_clip(path)


def test_a_tracks_fragments_are_one_animal_and_empty_frames_stay(tmp_path):
    path = shutil.copyfile(SLEAP, tmp_path / "a.h5")
    with h5py.File(path, "r+") as file:
        animal = file["tracks"][0]
        animal[..., 0] = np.nan
        file["tracks"][...] = np.nan
        file["tracks"][0, ..., :3], file["tracks"][1, ..., 3:] = animal[..., :3], animal[..., 3:]
    assert_allclose(read_clip(path).points, animal.T[None], rtol=1e-6)


def test_deeplabcuts_single_animal(tmp_path):
    values = np.random.default_rng(0).uniform(0.5, 1, (4, 2, 3))
    columns = [("net", part, axis) for part in ("snout", "tail") for axis in ("x", "y", "likelihood")]
    rows = np.array(list(enumerate(values.reshape(4, 6), 10)), [("index", "i8"), ("values_block_0", "f8", 6)])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["df/table"] = rows
        file["df"].attrs["pandas_type"] = "frame_table"
        file["df/table"].attrs["values_block_0_kind"] = np.bytes_(pickle.dumps(columns, 0))
    clip = read_clip(tmp_path / "a.h5")
    assert (clip.joints, clip.scored, clip.frame_number(0)) == (("snout", "tail"), True, 10)
    assert_allclose(clip.points[0], values, rtol=1e-6)


@pytest.mark.parametrize("name", ["deeplabcut_fixed.h5", "sleap.analysis.h5"])
def test_a_cut_file_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes((CASES / name).read_bytes()[:3000])
    with pytest.raises(ValueError, match=f"{name}: .*truncated"):
        read_clip(tmp_path / name)
