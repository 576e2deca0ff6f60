import os
import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from astm_fast.data import ClipStore, load_clips, open_dataset, prepare
from astm_fast.data.loading import workers
from tests.data.samples import class_folders, long_csv, metres, pose_frames, skeleton, wide_csv, write


@pytest.fixture
def data(tmp_path):
    return class_folders(tmp_path / "data")


def folder_of(root, *names):
    for seed, name in enumerate(names):
        write(root / f"{name}.npy", metres(seed=seed))
    return root


@pytest.mark.parametrize(
    ("names", "classes", "splits"),
    [
        ("train/a/1 train/b/1 val/a/1 test/b/1", "a b", {"train": 2, "val": 1, "test": 1}),
        ("Training/a/1 Training/b/1 Valid/b/1", "a b", {"train": 2, "test": 1}),
        ("unzipped/set/train/a/1 unzipped/set/test/b/1", "a b", {"train": 1, "test": 1}),
        ("test/a/1 test/a/2", "a", {"train": 0, "test": 2}),
        ("train/a/1 train/a/2", "a", {"train": 1, "test": 1}),
        ("a/monday/1 a/tuesday/1 b/1", "a b", {"train": 2, "test": 1}),
        ("bus/1 train/1", "bus train", {"train": 2, "test": 0}),
        ("TrainSet/a/1 TestSet/b/1", "a b", {"train": 1, "test": 1}),
        ("hip_test/ana/1 knee_test/ana/1", "hip_test knee_test", {"train": 2, "test": 0}),
        ("10/1 2/1", "2 10", {"train": 2, "test": 0}),
        ("train/café/1 train/café/2 test/Cafe\u0301/1", "café", {"train": 2, "test": 1}),
    ],
)
def test_folders_name_splits_and_classes(tmp_path, names, classes, splits):
    store = load_clips(folder_of(tmp_path, *names.split()))
    assert store.classes == classes.split()
    assert sorted(store.ids) == sorted(names.split())
    assert {name: len(clips) for name, clips in store.splits.items()} == splits


def test_a_folder_beside_the_splits_is_ambiguous(tmp_path):
    with pytest.raises(ValueError, match="extra/ lies beside test/"):
        load_clips(folder_of(tmp_path, "train/a/1", "test/a/1", "extra/a/1"))


def test_strays_and_outputs_are_passed_over(data):
    for name in (
        ".DS_Store",
        "sit/._a.npy",
        "README.md",
        "sit/README.txt",
        "sit/a.mp4",
        "index.csv",
        "run/metrics.csv",
    ):
        write(data / name, "not, a, clip")
    write(data / "run/run.json", "{}")
    write(data / "run/settings.yaml", "epochs: 1")
    (data / "sit/loop").symlink_to(data)
    prepare(data, data / "store")
    assert len(load_clips(data)) == 10
    write(data / "sit/a.xlsx", "x")
    with pytest.warns(UserWarning, match=r"no known format .* sit/a.xlsx"):
        load_clips(data)


def test_every_bad_file_is_listed_and_nothing_is_written(data, tmp_path):
    bad = {
        "sit/0_first.npy": metres(joints=17),
        "sit/cut.npy": b"\x93NUMPY",
        "wave/blank.npy": metres() * 0,
        "wave/flat.npy": metres()[..., :2],
        "wave/text.csv": "hello",
        "stray.npy": metres(),
    }
    for name, content in bad.items():
        write(data / name, content)
    with pytest.raises(ValueError, match="6 of 16 clips") as raised:
        prepare(data, tmp_path / "store")
    assert {line.split(": ")[0].strip() for line in str(raised.value).splitlines()[1:7]} == {
        str(data / it) for it in bad
    }
    assert not (tmp_path / "store").exists()
    for _ in range(2):  # the second time from the cache
        with pytest.warns(UserWarning, match="6 clips are left out"):
            assert len(load_clips(data, skip_bad=True)) == 10
    with pytest.raises(ValueError, match="6 of 16 clips"):
        load_clips(data)


def test_the_layout_is_asked_for_once_or_found_in_the_folder(tmp_path):
    for name in ("a/1", "a/2", "b/1"):
        write(tmp_path / f"{name}.npy", metres(joints=25))
    with pytest.raises(
        ValueError, match=r"ntu25 or body25; say which with --layout \(and so for all 3 clips\)$"
    ):
        load_clips(tmp_path)
    write(tmp_path / "parents", " ".join(["0"] * 25))
    assert load_clips(tmp_path).layout.parents == (0,) * 25
    assert load_clips(tmp_path, layout="body25").layout.name == "body25"


def test_the_cache_follows_the_source(data):
    calls = []
    first = load_clips(data, progress=lambda *counts: calls.append(counts))
    load_clips(data, seed=1, progress=lambda *counts: calls.append(counts))
    assert calls == [(done, 10) for done in range(1, 11)]
    path = data / "sit/p0_take.npy"
    before = path.stat()
    write(path, metres(4, seed=999))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_array_equal(load_clips(data)[0].points[0], metres(4, seed=999))
    assert_array_equal(first[0].points[0], metres(4))
    path.unlink()
    assert len(load_clips(data)) == 9


def test_a_store_keeps_its_split_and_outlives_its_source(data, tmp_path):
    prepared = prepare(data, tmp_path / "store", group=r"p\d")
    write(data / "sit/p9_new.npy", metres())
    with pytest.warns(UserWarning, match="has changed since"):
        load_clips(tmp_path / "store")
    shutil.rmtree(data)
    store = load_clips((tmp_path / "store").rename(tmp_path / "moved"))
    assert store.split_by == "group" and isinstance(store.points, np.memmap)
    assert_array_equal(store.splits["test"], prepared.splits["test"])


def test_prepare_destroys_nothing(data, tmp_path):
    other, out = class_folders(tmp_path / "other", clips=2), tmp_path / "store"
    with pytest.raises(ValueError, match="not a clip store"):
        prepare(data, other, overwrite=True)
    prepare(data, out)
    with pytest.raises(ValueError, match="--overwrite"):
        prepare(other, out)
    write(data / "sit/bad.npy", "x")
    with pytest.raises(ValueError, match=r"bad.npy"):
        prepare(data, out)
    assert len(ClipStore.open(out)) == 10
    assert len(prepare(other, out, overwrite=True)) == 4


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_give_the_same_store(data, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_TASK_FILES", 1)
    for count in (1, 2):
        prepare(data, tmp_path / str(count), workers=count)
    for name in ("points.f32", "store.json"):
        assert (tmp_path / "1" / name).read_bytes() == (tmp_path / "2" / name).read_bytes()


def test_ntu_with_empty_files_and_an_ignore_list(tmp_path):
    for folder, action, person in [("", 1, 1), ("", 2, 3), ("120", 61, 1), ("120", 61, 2)]:
        frames = [{7: pose} for pose in metres(2, 25, action)] if person != 2 else [{}]
        write(
            tmp_path / f"ntu/nturgb+d_skeletons{folder}/S001C001P00{person}R001A{action:03}.skeleton",
            skeleton(frames),
        )
    with pytest.warns(UserWarning, match=r"P002R001A061.skeleton: nobody"):
        store = load_clips(tmp_path / "ntu")
    assert (store.classes, store.split_by, store.splits["test"].tolist()) == (
        ["A001", "A002", "A061"],
        "xsub",
        [1],
    )
    ignore = write(tmp_path / "ignore.txt", "These samples lack skeletons.\r\n\r\nS001C001P002R001A061\r\n")
    assert load_clips(tmp_path / "ntu", ignore=ignore).origin["skipped"] == []


def test_nw_ucla_inside_a_folder_keeps_its_classes_in_order(tmp_path):
    for label, view in [(10, 1), (1, 2), (5, 3)]:
        content = {"skeletons": metres(seed=label).tolist(), "label": label}
        write(tmp_path / f"all_sqe/a01_s01_e00_v0{view}.json", content)
    store = load_clips(tmp_path)
    assert (store.classes, store.labels.tolist()) == (
        ["pick up with one hand", "sit down", "carry"],
        [2, 0, 1],
    )
    assert store.splits["test"].tolist() == [2]


def test_formats_and_units_give_the_same_model_input(tmp_path):
    joints = [f"J{j}" for j in range(5)]
    writers = {
        "mm.npy": lambda points: points * 1000,
        "wide.csv": lambda points: wide_csv(points, joints, "xyz"),
        "long.csv": lambda points: long_csv(points, "XYZ"),
    }
    inputs = []
    for name, writer in writers.items():
        for i in range(4):
            points = metres(9 + i, 5, i)
            points[3] = points[5, 2] = np.nan
            write(tmp_path / name / "ab"[i % 2] / f"{i}.{name[-3:]}", writer(points))
        write(tmp_path / name / "layout.yaml", "parents: [0, 0, 1, 0, 3]")
        inputs.append(torch.stack([x for x, _ in open_dataset(tmp_path / name, "train", frames=16)]))
    assert inputs[0].shape == (2, 3, 16, 5, 1)
    for other in inputs[1:]:
        torch.testing.assert_close(other, inputs[0])


def test_open_dataset_feeds_a_data_loader(data):
    dataset = open_dataset(data, frames=8, streams="joint+bone")
    x, labels = next(iter(torch.utils.data.DataLoader(dataset, batch_size=10)))
    assert (x.shape, dataset.channels, labels.tolist()) == ((10, 6, 8, 20, 1), 6, [0] * 5 + [1] * 5)
    assert torch.equal(x[7], dataset[7][0])

    augmented = open_dataset(data, "train", augment=True)
    torch.manual_seed(0)
    first, second = augmented[0][0], augmented[0][0]
    torch.manual_seed(0)
    assert len(augmented) == 8 and torch.equal(first, augmented[0][0]) and not torch.equal(first, second)


def test_no_file_name_hides_a_class(data):
    write(data / "wave/store.json", pose_frames(metres(), "xyz"))
    write(data / "sit/features.safetensors", "x")
    assert len(load_clips(data)) == 11


def test_one_clip_in_two_formats_stays_on_one_side(data):
    for path in list(data.glob("*/*.npy")):
        write(path.with_suffix(".json"), pose_frames(np.load(path).round(2), "xyz"))
    for seed in range(3):
        store = load_clips(data, seed=seed)
        train, test = ({store.ids[i].split(".")[0] for i in clips} for clips in store.splits.values())
        assert (len(train), len(test)) == (8, 2)
