"""C3D, TRC and BVH files, and the text exports that are refused."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from astm_fast.data import load_clips, read_clip

CASES = Path(__file__).with_name("cases")
TRC, BVH = ((CASES / name).read_text() for name in ("opencap.trc", "mixed_rotation_orders.bvh"))
MARKERS = ["LFHD", "STRN", "SACR", "LKNE", "RKNE", "LTOE"]
STANDING = np.array([[0, 0, 17], [1, 0, 13], [-1, 0, 10], [0, 1, 5], [0, -1, 5], [1, 1, 0.3]]) * 100


def walk(seed=0, frames=12):
    steps = np.arange(frames)[:, None, None] * [150, 0, 0]
    return STANDING + steps + np.random.default_rng(seed).normal(0, 3, (frames, 6, 3))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def trc(path, labels, points):
    axes = [f"{axis}{i + 1}" for i in range(points.shape[1]) for axis in "XYZ"]
    rows = [[t + 1, t / 100, *pose.ravel()] for t, pose in enumerate(points)]
    lines = [["Frame#", "Time", "\t\t\t".join(labels)], ["", "", *axes], *rows]
    text = "\n".join("\t".join(map(str, line)).replace("nan", "").rstrip() for line in lines)
    return write(path, "\n".join([*TRC.splitlines()[:3], text]))


def c3d(path, labels, points):
    content = pytest.importorskip("ezc3d").c3d()
    content["parameters"]["POINT"]["RATE"]["value"] = [100]
    content["parameters"]["POINT"]["LABELS"]["value"] = labels
    content["data"]["points"] = np.concatenate([points.T, np.ones_like(points.T[:1])])
    path.parent.mkdir(parents=True, exist_ok=True)
    content.write(str(path))
    return path


@pytest.fixture(params=[trc, c3d])
def save(request, tmp_path):
    return lambda name, *content: request.param(tmp_path / f"{name}.{request.param.__name__}", *content)


def test_subjects_are_people_and_props_and_unlabelled_markers_are_passed_over(save):
    ana, ben = walk(0), walk(1) + 2000
    labels = [
        *(f"Ana:{name}" for name in MARKERS),
        *(f"Ben:{name}" for name in MARKERS[:0:-1]),
        "Bat:M1",
        "*13",
    ]
    clip = read_clip(save("a", labels, np.concatenate([ana, ben[:, :0:-1], ana[:, :2]], axis=1)))
    ben[:, 0] = np.nan
    assert (clip.joints, clip.fps, clip.frame_number(0), clip.seconds(0)) == (tuple(MARKERS), 100, 1, 0)
    assert len(clip.points) == 2
    assert_allclose(clip.person("Ana").points[0], ana, atol=1e-3)
    assert_allclose(clip.person("Ben").points[0], ben, atol=1e-3)


def test_the_last_marker_may_be_hidden(save):
    points = walk()
    points[3, -1] = np.nan
    assert_allclose(read_clip(save("a", MARKERS, points)).points[0], points, atol=1e-3)


@pytest.mark.parametrize("axes", [[0, 1, 2], [0, 2, 1]])
def test_a_marker_set_gets_a_tree_and_its_vertical_though_a_take_lacks_a_marker(save, tmp_path, axes):
    for i in range(6):
        kept = slice(None) if i else slice(None, 0, -1)
        save(f"{'walk' if i % 2 else 'run'}/take{i}", MARKERS[kept], walk(i)[:, kept][..., axes])
    store = load_clips(tmp_path)
    assert (len(store), store.layout.joints, store.layout.up) == (6, tuple(MARKERS), axes.index(2))
    lacking = store[store.ids.index("run/take0")].points[0]
    assert np.isnan(lacking[:, 0]).all()
    assert_allclose(lacking[:, 1:], walk(0)[:, 1:, axes], atol=1e-3)


@pytest.mark.parametrize("others", [["LMED"], ["LMED", "RMED"]])
def test_another_marker_does_not_stand_in_for_one_that_a_take_lacks(save, tmp_path, others):
    for i in range(4):
        save(f"data/{'walk' if i % 2 else 'run'}/take{i}", MARKERS, walk(i))
    reading = load_clips(tmp_path / "data").origin["reading"]
    points = np.concatenate([walk()[:, :-1], walk()[:, : len(others)] + 50], axis=1)
    clip = read_clip(save("new", MARKERS[:-1] + others, points), reading=reading)
    assert clip.layout.joints == tuple(MARKERS)
    assert_allclose(clip.points[0, :, :-1], walk()[:, :-1], atol=1e-3)
    assert np.isnan(clip.points[0, :, -1]).all()


def test_c3d_labels_go_on_after_255(tmp_path):
    labels = [f"M{i}a" for i in range(300)]
    points = np.random.default_rng(0).uniform(1, 2, (2, 300, 3))
    clip = read_clip(c3d(tmp_path / "a.c3d", labels, points))
    assert clip.joints == tuple(labels)
    assert_allclose(clip.points[0], points, atol=1e-6)


def test_a_damaged_c3d_parameter_is_refused(tmp_path):
    content = bytearray((CASES / "markers_and_angles.c3d").read_bytes())
    content[content.index(b"LABELS") + 9] = 200  # the number of its axes
    (tmp_path / "a.c3d").write_bytes(content)
    with pytest.raises(ValueError, match=r"a.c3d: its parameter 'LABELS' is damaged"):
        read_clip(tmp_path / "a.c3d")


def test_c3d_frames_beyond_the_headers_count_are_not_lost_without_a_word(tmp_path):
    points = np.ones((66_000, 1, 3))
    assert read_clip(c3d(tmp_path / "a.c3d", ["C7"], points[:65_535])).points.shape[1] == 65_535
    with pytest.raises(ValueError, match=r"a.c3d: .* only 65,535 can be read; export it as TRC"):
        read_clip(c3d(tmp_path / "a.c3d", ["C7"], points))


def test_c3d_keeps_the_files_frame_numbers():
    pytest.importorskip("ezc3d")
    clip = read_clip(CASES / "markers_and_angles.c3d")
    assert (clip.frame_number(0), clip.seconds(0)) == (41, pytest.approx(40 / 120))


@pytest.mark.parametrize(("length", "cause"), [(100, "not a C3D file"), (1600, "6 frames .* cut short")])
def test_a_cut_c3d_file_is_refused(tmp_path, length, cause):
    (tmp_path / "a.c3d").write_bytes((CASES / "markers_and_angles.c3d").read_bytes()[:length])
    with pytest.raises(ValueError, match=f"a.c3d: .*{cause}"):
        read_clip(tmp_path / "a.c3d")


@pytest.mark.parametrize(
    ("name", "module"), [("markers_and_angles.c3d", "ezc3d"), ("sleap.analysis.h5", "h5py")]
)
def test_without_the_extra_the_message_says_what_to_install(monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=rf'{name}: .*{module}.*pip install "\.\[formats\]"'):
        read_clip(CASES / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.TRC", TRC.replace("\n\n", "\n").replace("\n", "\r\n")),
        ("a.trc", TRC.replace("\t", ";").replace(".", ",")),
        ("a.csv", "\ufeff" + TRC.replace("\t", ",")),
        ("a.bvh", BVH.replace("\n{\n", " { ").replace("End Site", "End site").replace(".", ",")),
    ],
    ids=["crlf", "decimal commas", "as csv", "bvh"],
)
def test_other_spellings_give_the_same_clip(tmp_path, name, text):
    clean = read_clip(CASES / ("mixed_rotation_orders.bvh" if name.endswith("bvh") else "opencap.trc"))
    (tmp_path / name).write_bytes(text.encode())
    clip = read_clip(tmp_path / name)
    assert_allclose(clip.points, clean.points)
    assert clip.fps == clean.fps == 60


def test_bvh_gives_its_own_tree_without_the_characters_name(tmp_path):
    text = BVH.replace("ROOT ", "ROOT rig:").replace("JOINT ", "JOINT rig:")
    for i in range(6):
        write(tmp_path / f"{i % 2}/take{i}.bvh", (text if i else BVH).replace("94.8", f"9{i}"))
    layout = load_clips(tmp_path).layout
    assert (layout.joints, layout.parents) == (("Hips", "Chest", "LeftHip", "LeftKnee"), (0, 0, 0, 2))
    assert layout.up == 1


def test_bvh_positions_replace_the_offset_and_a_root_may_rest_at_the_origin(tmp_path):
    text = """HIERARCHY
    ROOT a { OFFSET 5 5 5
        CHANNELS 4 Xposition Yposition Zposition Zrotation
        JOINT b { OFFSET 1 2 0
            CHANNELS 1 Xposition } }
    MOTION
    Frames: 2
    Frame Time: 0.04
    0 0 0 0 3
    0 0 0 90 3"""
    clip = read_clip(write(tmp_path / "a.bvh", text))
    assert_allclose(clip.points[0], [[[0, 0, 0], [3, 2, 0]], [[0, 0, 0], [-2, 3, 0]]], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.bvh", BVH[:-20], "line 37: it has 1. numbers, and should have 15"),
        ("a.bvh", BVH.replace("}\nMOTION", "MOTION"), "line 29: 'MOTION' has no place here"),
        ("a.bvh", BVH.replace("Xposition", "Xscale"), "line 5: CHANNELS should"),
        ("a.bvh", BVH.partition("9 94.8")[0], "nobody is in it"),
        ("a.bvh", TRC, "not a BVH file"),
        ("a.trc", BVH, "not a TRC file"),
        ("a.trc", TRC.replace("Sacrum", "Crown"), "two markers are labelled 'Crown'"),
        ("a.trc", TRC.rstrip()[:-8], "line 12 stops after"),
        ("a.csv", "Devices\n200\nFrame,Sub Frame,Fx,Fy,Fz,Mx,My,Mz\n1,0,1,2,3,4,5,6", "Vicon's text exports"),
        ("a.tsv", "NO_OF_FRAMES\t1\nDATA_INCLUDED\t6D\nA X\tA Y\tB X\tB Y\n1\t2\t3\t4", "of Qualisys' TSV"),
        ("a.tsv", "NO_OF_FRAMES\t1\nDATA_INCLUDED\t3D\nMARKER_NAMES\tA\n1\t2\t3", "of Qualisys' TSV"),
    ],
    ids=lambda value: value[:12],
)
def test_refused_with_the_cause(tmp_path, name, text, cause):
    with pytest.raises(ValueError, match=f"{name}: {cause}"):
        read_clip(write(tmp_path / name, text))


def test_a_folder_of_a_refused_format_names_the_export(tmp_path):
    (tmp_path / "wave").mkdir()
    shutil.copy(CASES / "xsens.mvnx", tmp_path / "wave")
    with pytest.raises(ValueError, match="MVNX files are not read; export BVH or C3D"):
        load_clips(tmp_path)
