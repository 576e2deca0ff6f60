import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from astm_fast.data import read_clip
from astm_fast.layouts import LAYOUTS
from tests.data.samples import COCO, long_csv, metres, pixels, table, walkers, wide_csv, write

POINTS = pixels()
WIDE = wide_csv(POINTS)


@pytest.fixture
def read(tmp_path):
    return lambda text, *layout: read_clip(write(tmp_path / "a.csv", text), *layout)


def semicolons(text):
    return text.replace(",", ";").replace(".", ",")


def below_header(text, line):
    return text.replace("\n", f"\n{line}\n", 1)


SAVED = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(",", "\t"),
    "decimal commas": semicolons,
    "thousands": lambda text: re.sub(r";1(\d{3}),", r";1.\1,", semicolons(text)),
    "quoted thousands": lambda text: re.sub(r",1(\d{3}\.\d+)", r',"1,\1"', text),
    "upper case": str.upper,
    "spaces": lambda text: text.replace(",", " , "),
    "title": lambda text: "Session 4, x and y in pixels\n\n" + text,
    "empty rows": lambda text: below_header(text, ",,,\n") + "\n \n",
    "trailing commas": lambda text: text.replace("\n", ",\n"),
    "units": lambda text: below_header(text, "," + ",".join(["px"] * text.split("\n")[0].count(","))),
    "rows reversed": lambda text: "\n".join([text.split("\n")[0], *text.split("\n")[:0:-1]]),
    "columns reversed": lambda text: "\n".join(",".join(it.split(",")[::-1]) for it in text.splitlines()),
}


@pytest.mark.parametrize("text", [WIDE, long_csv(POINTS)], ids=["wide", "long"])
@pytest.mark.parametrize("saved", SAVED)
def test_files_as_people_save_them(read, text, saved):
    clip = read(SAVED[saved](text))
    assert (clip.layout.name, clip.scored) == ("coco17", True)
    assert_array_equal(clip.points[0], POINTS)


KINECT = ["HipCenter", "Spine", "ShoulderCenter", "Head"] + [
    part + side
    for parts in ("Shoulder Elbow Wrist Hand", "Hip Knee Ankle Foot")
    for side in ("Left", "Right")
    for part in parts.split()
]


@pytest.mark.parametrize(
    ("before", "columns", "after", "layout", "label"),
    [
        (
            {"frame": 0},
            [f"L{j}_{c}" for j in range(33) for c in ("x", "y", "z", "visibility")],
            {},
            "mediapipe33",
            None,
        ),
        ({"class": "run"}, [f"{c}{j}" for j in range(1, 18) for c in "xy"], {}, "coco17", "run"),
        ({"class": "run"}, [f"{c}{j}" for j in range(1, 34) for c in "xyzv"], {}, "mediapipe33", "run"),
        (
            {"image_name": "a.jpg", "label": "sit"},
            [f"{j}_{c}" for j in COCO for c in "xy"],
            {},
            "coco17",
            "sit",
        ),
        (
            {"Timestamp": "10:01"},
            [j + c for j in KINECT for c in "XYZ"],
            {"User-ID": 1, "Action": 7, "": ""},
            "kinect20",
            "7",
        ),
        ({"bbox_x": 5, "bbox_y": 6}, [f"{j} {c} (px)" for j in COCO for c in "XY"], {}, "coco17", None),
    ],
)
def test_real_headers(read, before, columns, after, layout, label):
    values = np.arange(1, len(columns) + 1)
    clip = read(table([*before, *columns, *after], [[*before.values(), *values, *after.values()]]))
    assert (clip.layout, clip.label) == (LAYOUTS[layout], label)
    assert_array_equal(clip.points.ravel(), values)


def test_wide_gaps(read):
    lines = WIDE.splitlines()
    lines[2] = "1"
    lines[3] = re.sub(r"^2,[^,]*,[^,]*", "2,0,0", lines[3])
    lines[4] = re.sub(r"^3,[^,]*", "3,n/a", lines[4])
    del lines[5]
    expected = POINTS.copy()
    expected[1] = expected[2, 0] = expected[3, 0] = expected[4] = np.nan
    assert_array_equal(read("\n".join(lines)).points[0], expected)


def test_an_empty_row_is_a_frame_where_rows_are_not_numbered(read):
    points = read("x1,y1,x2,y2\n1,2,3,4\n,,,\n\n5,6,7,8\n").points
    assert_array_equal(points[0, :, 0, 0], [1, np.nan, 5])


def test_every_fifth_frame_has_no_gaps(read):
    clip = read(re.sub(r"(?m)^\d+", lambda match: str(101 + 5 * int(match[0])), WIDE))
    assert clip.frame_numbers.tolist() == list(range(101, 131, 5))
    assert_array_equal(clip.points[0], POINTS)


@pytest.mark.parametrize(
    ("first_joint", "unseen", "layout"), [(0, 3, None), (1, 3, None), (0, 0, None), (0, 16, "coco17")]
)
def test_long_gaps(read, first_joint, unseen, layout):
    points = POINTS.copy()
    points[2] = points[:, unseen] = points[4, 8] = np.nan
    assert_array_equal(read(long_csv(points, first_joint=first_joint), layout).points[0], points)


def test_long_with_names_and_people(read):
    people = np.stack([metres(seed=1), metres(seed=2)])
    rows = [
        [t, KINECT[j], *people[m, t, j], "ab"[m]] for t in range(6) for j in range(19, -1, -1) for m in (0, 1)
    ]
    assert_array_equal(read(table(["Frame", "Joint", "X", "Y", "Z", "person"], rows)).points, people)


def test_wide_rows_of_one_frame_are_people_followed_by_position(read):
    people = np.stack([POINTS, POINTS + np.float32([5000, 0, 0])])
    rows = [[t, *people[(m + t) % 2, t].ravel()] for t in range(6) for m in (0, 1)]
    assert_array_equal(read(table(WIDE.split("\n")[0].split(","), rows)).points, people)


def test_named_joints_are_chosen_for_a_layout_or_contradict_it(read):
    points = pixels(joints=33)
    text = wide_csv(points, LAYOUTS["mediapipe33"].joints)
    assert_array_equal(
        read(text, "coco17").points[0], points[:, [0, 2, 5, 7, 8, *range(11, 17), *range(23, 29)]]
    )
    with pytest.raises(ValueError, match="joint 0 is hip_centre, but in layout body25"):
        read(wide_csv(pixels(joints=25), LAYOUTS["ntu25"].joints), "body25")
    assert read(wide_csv(POINTS, [f"paw_{letter}" for letter in "abcdefghijklmnopq"])).layout is None


def test_a_label_must_be_the_same_in_every_row(read):
    assert read("label,x1,y1,x2,y2\nSit,1,2,3,4\nsit ,1,2,3,5\nsit,1,2,3,6\n").label == "sit"
    assert read("label,x1,y1,x2,y2\nsit,1,2,3,4\nrun,1,2,3,5\n").label is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "f,x1,y1,z1,x2,y2,z2\n" + ",".join(["1"] * 87),
            "line 2 has 87 columns, but the header names only 7",
        ),
        (WIDE[:-40], "line 7 stops after"),
        (WIDE.replace(str(POINTS[1, 0, 0]), "oops"), "line 3: nose_x is 'oops'"),
        ('x1,y1,x2,y2\n"1,234",2,3,4\n', "line 2: .*decimals or thousands"),
        (WIDE + WIDE.split("\n", 1)[1], "line 8: repeats the frame of line 2"),
        (WIDE.replace("left_ear_y", "other"), "'left_ear_x' has no twin"),
        (WIDE.replace("left_ear_score", "other"), "'left_ear' has no confidence column"),
        (WIDE.replace("left_ear", "nose"), "two columns are named"),
        (WIDE.replace("\n5,", "\n99999999999,"), "frames; the limit"),
        (WIDE.split("\n")[0], "no rows"),
        (WIDE.split("\n", 1)[1], "which joints its rows of 52 numbers hold"),
        ("name,age\nana,3\n", "no header"),
        (WIDE.encode("utf-16"), "not UTF-8"),
        ("Frame,LandmarkID,X,Y\n0,0,1,2\n0,0,3,4\n", "line 3: repeats .* `person` column"),
        ("Frame,LandmarkID,X,Y\n0,99999999,1,2\n", "joints; the limit"),
        ("Frame,LandmarkID,X,Y\n0,0,1,2\n0,,3,4\n", "line 3: cannot tell which joint"),
        ("Frame,X,Y\n0,1,2\n", "names the joint"),
    ],
    ids=lambda value: re.sub(r"\W+", " ", str(value))[:24],
)
def test_bad_files(read, text, message):
    with pytest.raises(ValueError, match=f"a.csv: .*{message}"):
        read(text)


@pytest.mark.parametrize(
    ("column", "cell"), [("timestamp", "{}.5"), ("image_name", "img{}.jpg"), ("frame", "img{}.jpg")]
)
def test_rows_that_share_a_time_or_an_image_are_people(tmp_path, column, cell):
    points = walkers()
    header = [column, *(f"{joint}_{axis}" for joint in COCO for axis in "xy")]
    rows = [[cell.format(t), *points[m, t].ravel()] for t in range(12) for m in (0, 1)]
    assert_array_equal(read_clip(write(tmp_path / "a.csv", table(header, rows))).points, points)


@pytest.mark.parametrize(
    ("times", "order"),
    [
        (np.arange(12) // 4, range(12)),
        (np.arange(55, 67) % 60, range(12)),
        (np.arange(12) / 30, range(11, -1, -1)),
        (np.arange(12) / 30, np.random.default_rng(0).permutation(12)),
    ],
    ids=["coarse clock", "wrapping clock", "newest first", "sorted by another column"],
)
def test_one_person_by_time(tmp_path, times, order):
    points = walkers()[0]
    header = ["time", *(f"{axis}{joint}" for joint in range(17) for axis in "xy")]
    wide = table(header, ([times[t], *points[t].ravel()] for t in order))
    assert_array_equal(read_clip(write(tmp_path / "a.csv", wide)).points[0], points)
    if len(set(times)) == 12:
        long = table(
            ["time", "joint", "x", "y"], ([times[t], j, *points[t, j]] for t in order for j in range(17))
        )
        assert_array_equal(read_clip(write(tmp_path / "b.csv", long)).points[0], points)


@pytest.mark.parametrize("box", ["x1 y1 x2 y2", "xmin ymin xmax ymax"])
def test_a_box_is_no_joint(tmp_path, box):
    header = [*box.split(), *(f"kp{j}_{channel}" for j in range(17) for channel in ("x", "y", "conf"))]
    text = table(header, ([1, 2, 3, 4, *pose.ravel()] for pose in pixels()))
    assert_array_equal(read_clip(write(tmp_path / "a.csv", text)).points[0], pixels())
