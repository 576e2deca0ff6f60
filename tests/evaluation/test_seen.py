"""A clip that trained a run is never scored as a test clip, whatever has become of it since."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from astm_fast.data import Clip, ClipStore, load_clips
from astm_fast.data.seen import SeenClips
from astm_fast.training import Evaluator, evaluate
from tests.training.tiny import clips, train, write_folder

ALL, NONE = np.arange(48), np.arange(0)


def exported(change):
    return ClipStore.from_clips(
        replace(clip, points=change(clip.points)) for clip in map(clips().__getitem__, ALL)
    )


def scored(run, data, **options):
    evaluator = Evaluator(run, data, device="cpu", **options)
    return [evaluator.store.ids[i] for i in evaluator.indices]


def number(clip):
    return int(clip.rpartition("/")[2].removeprefix("x"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    store = ClipStore.from_clips(
        (replace(c, name=f"{c.label}/{i}") for i, c in enumerate(clips())), splits={}
    )
    return train(tmp_path_factory.mktemp("run"), store, epochs=1)


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 1000), st.integers(0, 5))
def test_a_copy_is_found_in_any_unit_and_axes_and_nothing_else_is(seed, padding):
    rng = np.random.default_rng(seed)
    matrix = Rotation.random(random_state=seed).as_matrix() * rng.uniform(500, 2000, 3)
    pad = [(0, 0), (padding, 9), (0, 0), (0, 0)]
    copies = exported(lambda it: np.pad((it @ matrix + 70).round(), pad, constant_values=np.nan))
    assert SeenClips.of(clips(), ALL[:30], NONE).copies(copies, ALL).tolist() == [True] * 30 + [False] * 18


@pytest.mark.filterwarnings("ignore:.*left out")
@pytest.mark.parametrize(
    ("change", "names"),
    [
        (lambda points: 1000 * points, str),
        (lambda points: points.round(3), lambda i: f"x{i}"),
        (lambda points: points[:, ::2], str),
    ],
    ids=["other unit", "rounded and renamed", "resampled"],
)
def test_a_re_export_that_lacks_a_file(change, names, run, tmp_path):
    data = write_folder(tmp_path, exported(change), names)
    test = set(map(number, run.splits()["test"]))
    next(data.glob(f"*/{names(min(set(ALL) - test))}.npy")).unlink()
    assert set(map(number, scored(run, data))) == test


def test_a_re_export_that_gives_the_test_names_to_training_clips(run, tmp_path):
    first = number(next(iter(run.splits()["test"])))
    data = write_folder(tmp_path)
    shutil.copy(*(next(data.glob(f"*/{i}.npy")) for i in ((first + 8) % 48, first)))
    with pytest.warns(UserWarning, match="1 of the test clips trained the run"):
        assert set(scored(run, data)) == set(list(run.splits()["test"])[1:])


def test_a_test_folder_made_of_all_the_clips(run, tmp_path):
    write_folder(tmp_path / "test", exported(lambda points: 1000 * points))
    with pytest.warns(UserWarning, match="40 of the test clips trained the run"):
        assert set(scored(run, tmp_path)) == {f"test/{clip}" for clip in run.splits()["test"]}
    write_folder(tmp_path / "test", clips(1))
    assert len(scored(run, tmp_path)) == 48  # new recordings, which only share the names


def test_another_protocols_test_split(tmp_path):
    names = [f"S001C00{1 + i // 16}P00{2 + i // 8 % 2}R001A00{1 + i % 8}" for i in ALL]
    store = ClipStore.from_clips((replace(clips()[i], name=names[i]) for i in ALL), splits={})
    run = train(tmp_path, store, epochs=1, protocol="xsub")
    with pytest.warns(UserWarning, match="8 of the test clips trained the run"):
        found = scored(run, load_clips(store, protocol="xview"), protocol="xview")
    assert found == names[8:16]


def test_fine_tuning_remembers_the_earlier_runs_clips_without_its_folder(run, tmp_path):
    earlier = shutil.copytree(run, tmp_path / "earlier")
    tuned = train(tmp_path / "tuned", clips(1), epochs=1, init=earlier)
    shutil.rmtree(earlier)
    assert set(scored(tuned, write_folder(tmp_path / "data"))) == set(run.splits()["test"])


def own_split(folder, people):
    for split, store in (("train", clips()), ("val", clips(1))):
        write_folder(folder / split, store, lambda i, split=split: f"{people[split][i // 8 % 2]}_{i}")
    return folder


@pytest.mark.filterwarnings("ignore:--group")
def test_folders_that_contradict_the_group_are_refused(tmp_path):
    data = own_split(tmp_path / "data", {"train": ("ana", "ben"), "val": ("ben", "cai")})
    with pytest.raises(ValueError, match="finds 1 in both the train and the val split, such as 'ben'"):
        train(tmp_path / "run", data, group="/([a-z]+)_")
    with pytest.warns(UserWarning, match="such as 'ben'"):
        load_clips(data, group="/([a-z]+)_")
    assert not (tmp_path / "run").exists()


def test_the_val_split_is_the_val_folder(tmp_path):
    data = own_split(tmp_path / "data", {"train": ("ana", "ben"), "val": ("cai", "dee")})
    run = train(tmp_path / "run", data, epochs=1, group="/([a-z]+)_", validation=0)
    assert {clip.partition("/")[0] for clip in scored(run, None, split="val")} == {"val"}
    assert evaluate(run, split="val") == evaluate(run) == run.scores()["test"]


def takes(i):
    return f"{('ana', 'ben')[i // 8 % 2]}_{i}"


@pytest.fixture(scope="module")
def folders_run(tmp_path_factory):
    """Its test folder holds new clips, and the first eight training files again."""
    data = tmp_path_factory.mktemp("folders")
    write_folder(data / "train", clips(), takes)
    write_folder(data / "test", clips(1), lambda i: f"cai_{i}")
    write_folder(data / "test", clips().subset(ALL < 8), takes)
    with pytest.warns(UserWarning, match="8 of the test clips trained the run"):
        return train(tmp_path_factory.mktemp("run"), data, epochs=1)


@pytest.mark.filterwarnings("ignore:.*left out")
def test_files_that_lie_in_train_and_in_test_are_in_no_score(folders_run):
    assert evaluate(folders_run) == folders_run.scores()["test"]
    assert (evaluate(folders_run)["clips"], evaluate(folders_run)["duplicates"]) == (48, 0)


@pytest.mark.parametrize("folder", ["", "test"])
def test_training_clips_that_were_cut_are_known_by_name_in_any_folder(folder, folders_run, tmp_path):
    write_folder(tmp_path / folder, exported(lambda points: points[:, 1:]), takes)
    write_folder(tmp_path / folder, clips(2), lambda i: f"dee_{i}")
    with pytest.warns(UserWarning, match="48 .*left out"):
        assert {clip.rpartition("/")[2][:3] for clip in scored(folders_run, tmp_path)} == {"dee"}


def test_folders_that_each_number_their_files_from_the_start(tmp_path):
    write_folder(tmp_path / "data/train", clips())
    write_folder(tmp_path / "data/test", clips(1))
    run = train(tmp_path / "run", tmp_path / "data", epochs=1)
    write_folder(tmp_path / "new/test", clips(2))
    for data in (None, tmp_path / "data/test", tmp_path / "new", tmp_path / "new/test"):
        assert len(scored(run, data)) == 48


def test_a_test_folder_that_only_copies_the_training_folder_is_refused(tmp_path):
    for split in ("train", "test"):
        write_folder(tmp_path / "data" / split)
    with pytest.raises(ValueError, match="every test clip is a copy"):
        train(tmp_path / "run", tmp_path / "data")


def held_poses(seed, noise, sway=0.0, frames=30):
    """Takes of two poses in pixels, which differ only in the estimator's noise. They are named by number."""
    rng, path = np.random.default_rng(seed), sway * np.sin(np.arange(frames) / 5)[:, None, None]
    points = (
        400 * clips()[i % 2].points[:, :1, :, :2] + path + rng.normal(0, noise, (1, frames, 20, 2))
        for i in range(40)
    )
    return ClipStore.from_clips(
        Clip(own.astype(np.float32), clips().layout, name=f"{'ab'[i % 2]}/{i}", label="ab"[i % 2])
        for i, own in enumerate(points)
    )


@pytest.mark.parametrize(("noise", "sway", "frames"), [(0.01, 0, 30), (1, 0, 30), (0.5, 10, 30), (1, 0, 1)])
def test_takes_of_a_held_pose_are_no_copies_but_their_exports_are(noise, sway, frames):
    takes, everything = held_poses(0, noise, sway, frames), np.arange(40)
    seen = SeenClips.of(takes, everything, NONE)
    assert not seen.copies(held_poses(1, noise, sway, frames), everything).any()
    fractions = ClipStore.from_clips(replace(clip, points=clip.points / (640, 480)) for clip in takes)
    assert seen.copies(fractions, everything).all()


def test_held_poses_that_are_named_like_training_clips_are_all_scored(tmp_path):
    for seed, folder in enumerate(["data/train", "data/test", "new/test"]):
        write_folder(tmp_path / folder, held_poses(seed, 0.5))
    run = train(tmp_path / "run", tmp_path / "data", epochs=1, layout="kinect20")
    for summary in (run.scores()["test"], evaluate(run), evaluate(run, tmp_path / "new")):
        assert (summary["clips"], summary["duplicates"]) == (40, 0)


def test_a_run_that_stored_no_jitter_still_knows_its_clips():
    stored = SeenClips(**safetensors.numpy.load_file(Path(__file__).with_name("seen_v1.safetensors")))
    seen = stored + SeenClips.of(clips(), ALL[4:6], NONE)
    assert np.flatnonzero(seen.copies(exported(lambda points: points.round(3)), ALL)).tolist() == [*range(6)]
