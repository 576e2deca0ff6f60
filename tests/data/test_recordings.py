from pathlib import Path

import numpy as np
import pytest

from astm_fast.data import Clip, ClipStore, load_clips, open_dataset, prepare
from astm_fast.data.loading.annotating import Row, subjects_of_rows
from astm_fast.data.readers.annotations import Annotation, read_annotations
from astm_fast.data.splits import hold_out

HEADER, IN_FRAMES = "file,start,end,label", "file,start_frame,end_frame,label"
PLAIN = f"{HEADER}\na.npy,10,20,wave\na.npy,1200,1250,sit down\nb.npy,0,5,wave\n"
EXPECTED = {"a": [(10, 20, "wave"), (1200, 1250, "sit down")], "b": [(0, 5, "wave")]}
# Synthetic recordings, written by store format 2. Never write it again: it stands for users' stores.
STORE_V2 = Path(__file__).with_name("store_v2")


def points(frames, people=1, seed=0):
    return np.random.default_rng(seed).random((people, frames, 4, 3), np.float32) + 1


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "layout.yaml").write_text("parents: [-1, 0, 1, 1]")
    return folder


def load(folder, annotations=None, files=("a", "b"), **options):
    for seed, name in enumerate(files):
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        np.save(folder / f"{name}.npy", points(1300, seed=seed)[0])
    if annotations is not None:
        (folder / "annotations.csv").write_bytes(annotations.encode())
    return load_clips(folder, scored=False, **options)


def actions(store):
    return {name: list(it.actions) for name, it in zip(store.ids, store.annotations, strict=True)}


def write_table(path, rows, columns="frame"):
    """`rows` has the cells of `columns` for each row."""
    names = ",".join(f"{axis}{joint}" for joint in range(4) for axis in "xyz")
    values = points(len(rows), seed=len(rows))[0].reshape(len(rows), -1)
    lines = [",".join(map(str, [*row, *own])) for row, own in zip(rows, values, strict=True)]
    path.write_text("\n".join([f"{columns},{names}", *lines]))


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.replace("5,wave", "5,wave."),
        "\ufeffsep=;\r\n" + PLAIN.replace(",", ";").replace("\n", ";;\r\n") + ";;;\r\n",
        "Session 3\n\n" + PLAIN.replace(",", "\t") + "Total\t\t65\n",
        PLAIN.replace(HEADER, " File Name ,Start Frame,END (frames),Action").replace(",w", ", w"),
        PLAIN.replace("1200,1250", '"1,200","1,250"'),
        PLAIN.replace("1200,1250", "1.200,1.250").replace(",", ";"),
        PLAIN.replace("1200,1250", "1\u202f200,1'250").replace("10,20", "10.0,20.00"),
        PLAIN.replace("a.npy", "A.mp4").replace("b.npy", "C:\\takes\\b"),
        PLAIN.replace("b.npy,0,5,wave", "b.npy,0,5,Wave\u00a0") + f"{HEADER}\n./a.npy,10,20,wave\n",
        PLAIN.replace("10,20,wave", "10,16,wave\na.npy,14,20,wave\na.npy,20,999,background"),
        'notes,label,end,start,file\n"x,\ny",wave,5,0,b\n,sit down,1250,1200,a\n,wave,20,10,a\n',
    ],
)
def test_a_spreadsheets_forms_give_the_same_actions(text, folder):
    store = load(folder, text)
    assert (actions(store), store.classes) == (EXPECTED, ["sit down", "wave"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("c.npy,1,2,wave", "line 5: there is no recording 'c.npy'"),
        (",1,2,wave", "line 5 names no file"),
        ("a,7,7,wave", "line 5: end 7 is not after start 7"),
        ("a,7,9,wa\x1bve", "line 5: .* holds a control character"),
        ("a,7,,wave", "line 5 has no end"),
        ("a,7,9,", "line 5 has no label"),
        ("a,-1,9,wave", "line 5: start is '-1'"),
        ("a,1,inf,wave", "line 5: end is 'inf'"),
        ("a,1,9,wave,left", "line 5 has 5 columns"),
        ('a,1,9,"wave\nb,7,9,wave', "line 5 opens a quotation mark"),
        ("a,1300,1310,wave", "line 5: the action lies outside its recording, which has frames 0 to 1299"),
        ("a,10,20,kick", "line 2: line 5 gives the same frames another label"),
        ("a,0.5,2,wave", "line 2: the times are in seconds, .* give --fps"),
    ],
)
def test_a_bad_row_is_named_by_its_line(row, message, folder):
    with pytest.raises(ValueError, match=rf"annotations\.csv: {message}"):
        load(folder, PLAIN + row)


def test_a_dataset_of_clips_refuses_recordings(folder):
    with pytest.raises(ValueError, match="holds uncut recordings"):
        open_dataset(load(folder, PLAIN))


def test_a_missing_column_is_named(folder):
    with pytest.raises(ValueError, match="line 1 has no end"):
        load(folder, PLAIN.replace("end", "length"))


def test_an_action_past_the_end_is_cut_and_a_file_without_rows_is_left_out(folder):
    text = PLAIN + "b,1290,1400,wave\nc,,,\n"
    for files in ("abcd", ""):  # the second time from the cache
        with pytest.warns(UserWarning, match="(?s)1 files have no annotations.*such as d.*line 5: .* is cut"):
            store = load(folder, text if files else None, files)
    assert actions(store) == EXPECTED | {"b": [(0, 5, "wave"), (1290, 1300, "wave")], "c": []}


def test_skip_bad_leaves_out_the_whole_recording_of_a_bad_row(folder):
    with pytest.warns(UserWarning, match="line 5"):
        assert load(folder, PLAIN + "b,5000,5001,wave", skip_bad=True).ids == ["a"]


def test_a_name_must_tell_recordings_apart(folder):
    with pytest.raises(ValueError, match="line 2: 'a' could be test/a or train/a"):
        load(folder, f"{IN_FRAMES}\na,1,5,wave", ["train/a", "test/a"])
    (folder / "annotations.csv").unlink()
    (folder / "train/annotations.csv").write_text(f"{IN_FRAMES}\na,1,5,wave")
    (folder / "test/annotations.csv").write_text(f"{IN_FRAMES}\na,2,6,wave")
    store = load(folder, files=())
    assert actions(store) == {"test/a": [(2, 6, "wave")], "train/a": [(1, 5, "wave")]}
    assert store.splits["test"].tolist() == [0]


def test_each_named_person_is_a_recording_of_their_own(folder):
    both = points(60, people=2)
    both[0, :20] = np.nan
    both[1] *= 5  # who moves most comes first in a scene
    np.save(folder / "a.npy", both)
    text = f"{HEADER},person\na,30,40,wave,0\na,35,50,sit,1.0\na,55,60,bow,\n"
    store = load(folder, text, ())
    assert actions(store) == {
        "a#0": [(10, 20, "wave"), (35, 40, "bow")],
        "a#1": [(35, 50, "sit"), (55, 60, "bow")],
    }
    np.testing.assert_array_equal(store[0].points, both[:1, 20:])
    assert store[0].frame_number(10) == 30 and not len(store.splits["test"])
    with pytest.raises(ValueError, match="line 5: its recording has no person '2', only 0, 1"):
        load(folder, text + "a,1,5,sit,2", ())


def test_splits_keep_recordings_and_groups_whole_and_every_class_in_training(folder):
    names = [f"p{person}_{take}" for person in range(5) for take in range(2)]
    text = "\n".join([IN_FRAMES, *(f"{name},{t},{t + 9},wave" for name in names for t in (0, 50))])
    store = load(folder, text + "\np3_0,20,30,rare", names, group=r"p\d")
    assert len({store.ids[i][:2] for i in store.splits["test"]}) == 1 and len(store.splits["test"]) == 2
    for seed in range(8):
        kept, held = hold_out(store, range(10), 0.4, seed=seed)
        assert sorted([*kept, *held]) == list(range(10)) and len(held) == 4 and {6, 7} <= set(kept)


def test_a_prepared_store_keeps_the_actions_and_can_leave_recordings_out(folder, tmp_path):
    load(folder, PLAIN)
    prepare(folder, tmp_path / "store", scored=False)
    assert actions(load_clips(tmp_path / "store")) == EXPECTED
    (tmp_path / "ignore.txt").write_text("a")
    store = load_clips(tmp_path / "store", ignore=tmp_path / "ignore.txt")
    assert (actions(store), store.classes) == ({"b": EXPECTED["b"]}, ["wave"])


@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("start,end", "0.4,2"),
        ("start,end", "0:00.4,00:00:02"),
        ("start,end", '"0,4 s",2s'),
        ("Start (s),End (s)", "0.41,1.99"),
        ("start_ms,end_ms", '400,"2,000"'),
        ("start_ms,end_ms", "0:00.400,0:02.000"),
        ("start (mm:ss),end (mm:ss)", "0:00.4,0:02"),
        ("Begin Time - hh:mm:ss.ms,End Time - hh:mm:ss.ms", "00:00:00.400,00:00:02.000"),
        ("start (min),end (min)", "0.0067,0.0333"),
        ("start_seconds,end_seconds,start_frame,end_frame", "0,2,10,50"),
    ],
)
def test_seconds_become_the_nearest_frames(header, times, folder):
    store = load(folder, f"file,{header},label\na,{times},wave", "a", fps=25)
    assert actions(store) == {"a": [(10, 50, "wave")]} and store[0].fps == 25


@pytest.mark.parametrize("times", ["10,20", "10.0,20.0"])
def test_whole_numbers_under_the_name_of_a_time_are_seconds(times, folder):
    text = f"file,start_time,end_time,label\na,{times},wave"
    assert actions(load(folder, text, "a", fps=25)) == {"a": [(250, 500, "wave")]}
    with pytest.raises(ValueError, match="in seconds, and its recording states no frame rate; give --fps"):
        load(folder, text, "a")


@pytest.mark.parametrize(
    ("rows", "separator"),
    [('a,1.5,"1,200",wave', ","), ("a;1,5;1.200;wave", ";"), ("a;1,500;1.200,0;wave", ";")],
)
def test_a_table_has_one_decimal_mark(rows, separator, folder):
    header = separator.join(["file", "start_seconds", "end_seconds", "label"])
    (folder / "annotations.csv").write_text(f"{header}\n{rows}")
    assert read_annotations(folder / "annotations.csv")[0][2:4] == (1.5, 1200)


def test_a_mark_that_could_divide_thousands_of_seconds_is_refused(folder):
    with pytest.raises(
        ValueError, match=r"line 2: the mark in end '1\.200' is unclear; write 1200 or 1\.2000"
    ):
        load(folder, "file;start_seconds;end_seconds;label\na;1;1.200;wave", "a", fps=1)


def test_a_plain_number_under_the_form_of_a_clock_is_refused(folder):
    with pytest.raises(ValueError, match=r"line 2: end is '1\.30', but its column asks for a time such as"):
        load(folder, "file,start (mm:ss),end (mm:ss),label\na,0,1.30,wave", "a", fps=10)


@pytest.mark.parametrize(
    ("text", "fps"),
    [
        ("a,3,40,wave", 25),
        ("a,3,40,wave", None),
        ("a,3,9,wave\na,40,54,sit", 25),
        ("a,1,2,wave\na,3,4,wave\na,5,6,wave\na,7,8,wave\na,9,1000,sit", 25),
        ('a,"1,100","1,200",wave', None),
    ],
    ids=["with a rate", "without", "a late end", "one typo", "thousands"],
)
def test_numbers_that_could_be_frames_or_seconds_are_refused(text, fps, folder):
    with pytest.raises(ValueError, match="could be frames or seconds; name the columns"):
        load(folder, f"{HEADER}\n{text}", "a", fps=fps)


@pytest.mark.parametrize(
    "times",
    [np.r_[np.arange(200) / 30, 7 + np.arange(100) / 15], np.arange(300) / 30 + np.repeat([0, 20], 150)],
)
def test_uneven_times_move_neither_annotations_nor_the_stored_seconds(times, folder):
    stamps = ["", *times[1:100], times[99], *times[101:]]
    write_table(folder / "a.csv", list(enumerate(stamps)), "frame,time")
    store = load(folder, f"file,start_seconds,end_seconds,label\na,{times[250]},{times[280]},wave", ())
    assert actions(store) == {"a": [(250, 280, "wave")]}
    np.testing.assert_allclose(store[0].seconds(np.arange(300)), times, atol=0.04)


def test_frames_are_refused_where_they_could_mean_rows_or_the_videos(folder):
    write_table(folder / "a.csv", [(t / 10,) for t in (*range(20), *range(50, 70))], "seconds")
    with pytest.raises(ValueError, match=r"line 2: .* skip 30 frames"):
        load(folder, "file,start_frame,end_frame,label\na,25,30,wave", files=())


def test_a_subject_is_a_person_if_a_recording_has_several(folder):
    np.save(folder / "a.npy", points(60, people=2))
    text = "Subject,Behavior,Start (s),Stop (s),Media file name\n1,wave,1.5,2.5,a.mp4\n"
    assert actions(load(folder, text, (), fps=10)) == {"a": [(15, 25, "wave")]}
    text += "0,sit,1.6,3,a.mp4\nNo focal subject,bow,4,5,a.mp4"
    assert actions(load(folder, text, (), fps=10)) == {
        "a#0": [(16, 30, "sit"), (40, 50, "bow")],
        "a#1": [(15, 25, "wave"), (40, 50, "bow")],
    }


def test_labels_1_and_1_point_0_are_one_class(folder):
    assert load(folder, f"{IN_FRAMES}\na,1,5,1\na,7,9,1.0\na,11,15,1.5", "a").classes == ["1", "1.5"]


def test_a_visitor_costs_no_pass_over_the_whole_recording():
    class Counted(str):
        comparisons, __hash__ = 0, str.__hash__

        def __eq__(self, other):
            Counted.comparisons += 1
            return str.__eq__(self, other)

    ids = np.array([[Counted(t // 10) for t in range(1000)]], object)
    clip = Clip(points(1000), person_ids=ids)
    rows = [
        Row(Path(), Annotation(i, "a", 10 * i + 2, 10 * i + 5, "wave", str(i), "frames")) for i in range(100)
    ]
    subjects = subjects_of_rows(clip, rows, [])
    assert Counted.comparisons < 3 * 1000
    assert [subject.actions for subject in subjects] == [[(2, 5, "wave")]] * 100
    np.testing.assert_array_equal(
        np.concatenate([subject.clip.points for subject in subjects], 1), clip.points
    )


def test_annotations_count_in_the_files_own_frame_numbers(folder):
    numbers = [*range(100, 200, 5), *range(220, 300, 5)]
    write_table(folder / "a.csv", [[number] for number in numbers])
    store = load(folder, f"{HEADER}\na.csv,110,231,wave", ())
    assert actions(store) == {"a": [(2, 27, "wave")]}
    assert store[0].frame_number(np.arange(41)).tolist() == list(range(100, 305, 5))


def test_a_label_on_each_row_gives_actions_that_a_dropped_frame_does_not_divide(folder):
    labels = ["", "wave", "wave", "Wave", "wave", "none", "sit", "sit", "wave", ""]
    write_table(folder / "a.csv", [row for row in enumerate(labels) if row[0] != 2], "frame,label")
    for data in (folder, folder / "a.csv"):
        store = load_clips(data, scored=False, layout=folder / "layout.yaml")
        assert actions(store) == {"a": [(1, 5, "wave"), (6, 8, "sit"), (8, 9, "wave")]}


def test_rows_of_two_people_with_different_labels_are_two_recordings(folder):
    rows = [(t, who, label if t >= 4 else "") for t in range(9) for who, label in [(7, "wave"), (9, "sit")]]
    write_table(folder / "a.csv", rows, "frame,track_id,label")
    assert actions(load(folder, files=())) == {"a#7": [(4, 9, "wave")], "a#9": [(4, 9, "sit")]}


def test_tables_of_one_class_each_are_still_cut_clips(folder):
    write_table(folder / "a.csv", [(t, "wave") for t in range(8)], "frame,label")
    write_table(folder / "b.csv", [(t, "" if t else "sit") for t in range(9)], "frame,label")
    store = load(folder, files=())
    assert store.annotations is None and store.classes == ["sit", "wave"]


def test_a_version_2_store_opens_whole():
    store = ClipStore.open(STORE_V2)
    assert actions(store) == {"a#0": [(1, 3, "wave")], "a#1": [(2, 6, "走る")], "b": []}
    assert (store.classes, store.rates) == (["wave", "走る"], [25, 25, 25])
    assert (store[0].frame_number(0), store[0].seconds(0)) == (2, 0.08)
    np.testing.assert_array_equal(store[1].points[0], np.arange(72, 144).reshape(6, 4, 3) + 1)
