import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from astm_fast.data import list_clips, load_clips, prepare, read_clip
from astm_fast.data.readers.annotation_formats import annotation_format
from astm_fast.data.splits import hold_out, require_separate_groups
from tests.cli.test_data_commands import run

CASES = Path(__file__).with_name("annotation_cases")
USUAL = [(10, 35, "wave"), (50, 70, "squat"), (75, 90, "wave")]
pytestmark = pytest.mark.filterwarnings("ignore:.*have no length or no label")


@pytest.fixture
def case(tmp_path):
    """Copies a case, with changes to the text of its file `name`."""

    def copy(folder, name=None, *changes):
        if folder == "elan_eaf":
            pytest.importorskip("pympi")
        data = shutil.copytree(CASES / folder, tmp_path / "data", ignore=shutil.ignore_patterns("expected.*"))
        for old, new in changes:
            text = (data / name).read_text()
            assert old in text
            (data / name).write_text(text.replace(old, new))
        return data

    return copy


def actions(data, **options):
    store = load_clips(data, **options)
    return {name: list(own.actions) for name, own in zip(store.ids, store.annotations, strict=True)}


@pytest.mark.parametrize("name", sorted(folder.name for folder in CASES.iterdir()))
def test_each_tools_file_gives_its_actions(name, case):
    rows, data = json.loads((CASES / name / "expected.json").read_text())["rows"], case(name)
    found = [
        (f"{own.file}.csv", own.person, *action)
        for own in load_clips(data).annotations
        for action in own.actions
    ]
    keys = "file", "person", "start_frame", "end_frame", "label"
    assert sorted(found) == sorted(tuple(map(row.get, keys)) for row in rows)
    assert set(list_clips(data)) == {data / row["file"] for row in rows}


@pytest.mark.parametrize(
    ("folder", "name", "old", "new", "message"),
    [
        ("boris_events_v7", "export.csv", "(s),0.0", "(s),2.5", "has a time offset"),
        ("boris_events_v7", "export.csv", "squat,,,STOP", "squat,,,START", "line 19: this START has no STOP"),
        ("boris_events_v7", "export.csv", "squat,,,START", "squat,,,STOP", "line 19: .* follows no START"),
        ("boris_events_v7", "export.csv", "4.000", "9.000", "lasts 9 s and its 1 recordings .* 4 s"),
        ("boris_aggregated", "export.tsv", "8.000", "12.000", "lasts 12 s and its 2 recordings .* 8 s"),
        ("audacity_labels", "take1.txt", "2.800000", "1.800000", "line 2: it starts at 2 and ends at 1.8"),
        ("activitynet_json", "gt.json", "2.8", "NaN", "action 2: it starts at 2 and ends at nan"),
        ("activitynet_json", "gt.json", "2.8", "null", "not laid out as ActivityNet"),
        ("activitynet_json", "gt.json", "v_take1", "v_other", "action 1: there is no recording 'other'"),
        ("mstcn_ground_truth", "groundTruth/take1.txt", "wave\n", "wave\nwave\n", "labels 140 frames"),
        ("one_hot_table", "labels-hand/take1.csv", "\n80,0,0,1", "\n80,0,0,2", "line 82: wave is neither"),
        ("one_hot_table", "labels-hand/take1.csv", "\n80,0,0,1", "", "line 82: frame 81 follows 79"),
        ("elan_eaf", "take1.eaf", ' TIME_VALUE="400"', "", "action 1 of tier 'movement' has no time"),
        ("elan_eaf", "take1.eaf", "?>", '?><!DOCTYPE a [<!ENTITY b "c">]>', "it has a DOCTYPE"),
        ("cvat_video_xml", "annotations.xml", "?>", '?><!DOCTYPE a [<!ENTITY b "c">]>', "it has a DOCTYPE"),
        ("cvat_video_xml", "annotations.xml", "</annotations>", "", "it is not XML"),
        (
            "label_studio_timeline",
            "project-1.json",
            '"annotations": [',
            '"annotations": [{},',
            "2 annotations",
        ),
    ],
)
def test_a_fault_is_named_with_its_file(folder, name, old, new, message, case):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        load_clips(case(folder, name, (old, new)))


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("one_hot_table", "labels-hand/take1.csv"),
        ("simba_targets", "cage1.csv"),
        ("boris_events_v8", "export.csv"),
    ],
)
def test_a_table_may_have_been_through_a_spreadsheet(folder, name, case):
    data = case(folder)
    before = actions(data)
    text = (data / name).read_text().replace(",", ";").replace(".", ",").replace(",mp4", ".mp4")
    (data / name).write_bytes(f"\ufeffDay 3;;\n\n{text} \n".replace("\n", ";\r\n").encode())
    assert actions(data) == before


def test_a_point_event_is_left_out_with_a_warning(case):
    with pytest.warns(UserWarning, match="1 events have no length .*: line 5"):
        load_clips(case("boris_aggregated"))


def test_boris_divides_an_action_between_the_videos_of_a_playlist(case):
    source = "player #1:first.mp4;videos/take1.mp4;take2.mp4|player #2:side.mp4,10;4;4|18,25;25;25|25"
    data = case("boris_events_v8")
    shutil.copy(CASES / "boris_aggregated/take2.csv", data)
    header = (data / "export.csv").read_text().splitlines()[0]
    rows = [f"t,,,,,{source},,wave,,{event},x.mp4" for event in ("START,13", "STOP,15")]
    (data / "export.csv").write_text("\n".join([header, *rows]))
    assert actions(data) == {"take1": [(75, 100, "wave")], "take2": [(0, 25, "wave")]}


def test_one_of_several_tiers_must_be_named(case):
    note = '<REF_ANNOTATION ANNOTATION_ID="a4" ANNOTATION_REF="a2"><ANNOTATION_VALUE>deep</ANNOTATION_VALUE>'
    tier = (
        f'<TIER TIER_ID="form" PARENT_REF="movement"><ANNOTATION>{note}</REF_ANNOTATION></ANNOTATION></TIER>'
    )
    data = case("elan_eaf", "take1.eaf", ("<LINGUISTIC_TYPE ", f"{tier}<LINGUISTIC_TYPE "))
    with pytest.raises(ValueError, match=r"several tiers \('movement', 'form'\).* --tier"):
        load_clips(data)
    with pytest.raises(ValueError, match="no tier 'speech'"):
        load_clips(data, tier="speech")
    assert actions(data, tier="movement") == {"take1": USUAL}
    assert actions(data, tier="form") == {"take1": [(50, 70, "deep")]}


def test_elan_counts_from_the_videos_origin_and_follows_a_renaming(case):
    data = case("elan_eaf", "take1.eaf", ('take1.mp4" MIME', 'old.mp4" TIME_ORIGIN="200" MIME'))
    assert actions(data) == {"take1": [(start + 5, end + 5, label) for start, end, label in USUAL]}


def test_elan_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "pympi", None)
    with pytest.raises(ValueError, match=r"\[formats\]"):
        load_clips(CASES / "elan_eaf")


def test_a_cvat_track_has_steps_gaps_and_attributes(case):
    data = case("cvat_video_xml")
    shapes = [(3, 0, "sit"), (6, 0, "wave"), (9, 1, "wave"), (30, 0, "wave"), (33, 0, "wave")]
    box = '<box frame="{}" outside="{}"><attribute name="doing">{}</attribute></box>'
    (data / "annotations.xml").write_text(
        "<annotations><version>1.1</version><meta><task><frame_filter>step=3</frame_filter>"
        '<source>take1.mp4</source></task></meta><track id="0" label="person">'
        f"{''.join(box.format(*shape) for shape in shapes)}</track></annotations>"
    )
    with pytest.raises(ValueError, match="--tier"):
        load_clips(data)
    assert actions(data, tier="label") == {"take1": [(3, 9, "person"), (30, 36, "person")]}
    assert actions(data, tier="doing") == {"take1": [(3, 6, "sit"), (6, 9, "wave"), (30, 36, "wave")]}


def test_a_name_that_fits_two_analysed_videos_is_refused(case):
    data = case("label_studio_timeline")
    for day in ("monday", "tuesday"):
        (data / day).mkdir()
        shutil.copy(data / "take1.csv", data / day / "take1DLC_resnet50_studyshuffle1_10.csv")
    (data / "take1.csv").unlink()
    with pytest.raises(ValueError, match=r"'take1.mp4' could be monday/.* or tuesday/"):
        load_clips(data)


def test_two_uploads_of_one_name_are_not_merged(case):
    data = case("label_studio_timeline")
    (task,) = json.loads((data / "project-1.json").read_text())
    other = task | {"id": 2, "data": {"video": "/data/upload/1/99999999-take1.mp4"}}
    (data / "project-1.json").write_text(json.dumps([task, other]))
    with pytest.raises(ValueError, match=r"tasks 1 and 2 both have a video 'take1.mp4'"):
        load_clips(data)


@pytest.mark.parametrize(
    ("folder", "name", "first"),
    [
        ("label_studio_timeline", "project-1.json", '"annotations"'),
        ("activitynet_json", "gt.json", '"v_take1"'),
        ("cvat_video_xml", "annotations.xml", "<meta>"),
    ],
)
def test_a_named_file_may_have_much_before_its_first_action(folder, name, first, case):
    data = case(folder, name, (first, " " * 70_000 + first))
    assert actions(data, annotations=data / name) == {"take1": USUAL}


def test_activitynets_subsets_are_splits(case):
    data = case("activitynet_json")
    video = json.loads((data / "gt.json").read_text())["v_take1"]
    shutil.copy(CASES / "boris_aggregated/take2.csv", data / "v_take2.csv")
    database = {"take1": video | {"subset": "validation"}, "take2": video | {"subset": "training"}}
    (data / "gt.json").write_text(json.dumps({"version": "1.3", "database": database}))
    store = load_clips(data)
    assert [store.ids[store.splits[name][0]] for name in ("train", "test")] == ["v_take2", "take1"]


def test_simba_has_two_animals_and_its_predictions_are_no_annotations(case):
    assert read_clip(CASES / "simba_targets/cage1.csv").points.shape == (2, 100, 5, 3)
    data = case("simba_targets", "cage1.csv", ("Attack", "Probability_Sniffing"))
    assert annotation_format(data / "cage1.csv") is None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "video,label,x0,y0,x1,y1\na,wave,1,2,3,4"),
        ("a.csv", "file,label,0,1,2,3,4,5,6,7\na,wave,1,2,3,4,5,6,7,8"),
        ("a.csv", "frame,nose_x,nose_y\n0,0,0\n1,1,1"),
        ("a.csv", ",nose_x,nose_y,nose_p,track_id\n0,5,5,1,1"),
        ("a.csv", "file,label,confidence\na,wave,0.9"),
        ("a.txt", "0.400000\t1.400000\t2.500000\n"),
        ("a.json", '{"annotations": [{"keypoints": [], "segmentation": [], "label": 1}]}'),
    ],
)
def test_clips_and_predictions_are_no_annotations(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    assert annotation_format(tmp_path / name) is None


def test_named_annotations_replace_those_beside_and_are_followed(case, tmp_path):
    data, named = case("audacity_labels"), tmp_path / "second.csv"
    for end in (20, 300):
        named.write_text(f"file,start_frame,end_frame,label\ntake1,5,{end // 10 + 10},bow")
        assert actions(data, annotations=named) == {"take1": [(5, end // 10 + 10, "bow")]}
    store = load_clips(data, annotations=named)
    assert actions(data) == {"take1": USUAL} and store.path.exists()
    prepare(data, tmp_path / "store", annotations=named)
    assert load_clips(tmp_path / "store").classes == ["bow"]
    with pytest.raises(ValueError, match="give --annotations to prepare"):
        load_clips(tmp_path / "store", annotations=data)
    with pytest.raises(ValueError, match="no annotations in a known format: BORIS"):
        load_clips(data, annotations=tmp_path / "store")


def test_inspect_takes_annotations_and_a_tier(case):
    data = case("label_studio_timeline")
    arguments = ["inspect", str(data / "take1.csv"), "--annotations", str(data / "project-1.json"), "--tier"]
    assert "with 3 actions in 2 classes" in run(*arguments, "videoLabels").output
    assert run(*arguments, "other").exit_code


def test_two_opinions_need_a_choice_unless_one_is_annotations_csv(case):
    data = case("audacity_labels")
    (data / "second").mkdir()
    (data / "second/take1.txt").write_text("0.0\t0.4\tbow")
    with pytest.raises(ValueError, match=r"take1 is annotated here and in .* --annotations"):
        load_clips(data)
    assert actions(data, annotations=data / "second") == {"take1": [(0, 10, "bow")]}
    shutil.copy(CASES / "activitynet_json/gt.json", data)
    with pytest.raises(ValueError, match=r"gt.json \(ActivityNet\) and .* choose with --annotations"):
        load_clips(data)
    assert actions(data / "gt.json") == {"take1": USUAL}
    (data / "annotations.csv").write_text("file,start_frame,end_frame,label\ntake1,1,2,nod")
    assert actions(data) == {"take1": [(1, 2, "nod")]}


def cut_clips(folder, names, table=None, table_name="labels.csv"):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        np.save(folder / name, np.random.default_rng(seed).random((12, 4, 3)) + 1)
    (folder / "layout.yaml").write_text("parents: [-1, 0, 1, 1]")
    if table:
        (folder / table_name).write_text(table)
    return load_clips(folder, scored=False)


@pytest.mark.parametrize("name", ["labels.csv", "annotations.csv", "My clips.csv"])
def test_a_table_labels_and_groups_cut_clips(name, tmp_path):
    rows = [f"c{i}.mp4;{['wave', 'sit', 'Wave', 'sit'][i % 4]};p{i // 4}" for i in range(20)]
    store = cut_clips(tmp_path, [f"c{i}" for i in range(20)], "\n".join(["File;Label;Group", *rows]), name)
    labels = {clip: store[i].label.lower() for i, clip in enumerate(store.ids)}
    assert labels == {f"c{i}": ["wave", "sit"][i % 2] for i in range(20)} and len(store.classes) == 2
    assert store.split_by == "group" and len(store.splits["test"]) == 4
    for held in (store.splits["test"], hold_out(store, store.splits["train"], 0.25)[1]):
        assert len({int(store.ids[i][1:]) // 4 for i in held}) == 1


def test_a_table_overrules_folders_and_may_state_the_split(tmp_path):
    table = "file,label,split,group\na,wave,train,1\nb,sit,train,2\nc,sit,test,2"
    with pytest.warns(UserWarning) as caught:
        store = cut_clips(tmp_path, ["s1/a", "s1/b", "s2/c", "s2/d"], table)
    assert "1 clips have no label" in str(caught[0].message)
    assert (store.classes, store.splits["test"].tolist()) == (["sit", "wave"], [2])
    with pytest.raises(ValueError, match="the column `group` finds 1 in both"):
        require_separate_groups(store, "data")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,label\na,wave\nb,sit\na,sit", "line 4: line 2 gives a another label"),
        ("file,label\na,wave\nc,sit", "line 3: there is no recording 'c'"),
        ("file,label,group\na,wave,1\nb,sit,", "line 3 has no group"),
        (None, "folder that is named after its class.*file,label.*--annotations"),
    ],
)
def test_clips_without_one_class_each_are_refused(table, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        cut_clips(tmp_path, "ab", table)


def test_class_folders_stand_beside_the_table_that_they_were_cut_by(tmp_path):
    store = cut_clips(tmp_path, ["wave/a", "sit/b"], "file,start,end,label\nday1,1,9,wave\nday1,9,20,sit")
    assert (store.annotations, store.classes) == (None, ["sit", "wave"])
