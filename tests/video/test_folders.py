import shutil

import numpy as np
import pytest

from astm_fast.data import load_clips, read_clip
from astm_fast.video import keypoints_of, list_videos, read_video, write_keypoints, write_overlay
from tests.video.films import DOTS, Dots, draw, film, walk


@pytest.fixture
def videos(tmp_path):
    for frames, name in enumerate(["sit/a.mp4", "sit/a.mov", "wave/b.v2.mp4", "wave/c.mp4"], 5):
        walk(tmp_path / "videos" / name, frames)
    return tmp_path / "videos"


def load(folder):
    with keypoints_of(folder, DOTS) as keypoints:
        return load_clips(keypoints)


def test_class_folders_of_videos_load_and_follow_changes(videos):
    (videos / "sit/._a.mp4").write_bytes(b"a Mac's notes")
    store = load(videos)
    assert dict(zip(store.ids, store.frames.tolist(), strict=True)) == {
        "sit/a.mov": 6,
        "sit/a.mp4": 5,
        "wave/b.v2": 7,
        "wave/c": 8,
    }
    assert store.origin["reading"]["estimator"] == "dots"
    assert load(videos).origin["fingerprint"] == store.origin["fingerprint"]

    shutil.move(videos / "wave/c.mp4", videos / "sit/c.mp4")
    assert load(videos).ids == ["sit/a.mov", "sit/a.mp4", "sit/c", "wave/b.v2"]
    assert len(Dots.pictures) == 26


def test_bad_videos_are_named_and_left_out(videos):
    (videos / "sit/broken.mp4").write_bytes(b"no video")
    film(videos / "wave/nobody.mp4", [draw([])] * 3)
    with pytest.warns(
        UserWarning, match=r"(?s)2 of 6 videos .*broken.mp4: cannot read.*nobody.mp4: dots finds"
    ):
        assert len(load(videos)) == 4


def test_annotations_name_videos_and_a_broken_one_stops_nothing(tmp_path):
    folder = tmp_path / "long"
    walk(folder / "a.mp4", 40), walk(folder / "b.mp4", 50, fps=10)
    (folder / "broken.mp4").write_bytes(b"no video")
    rows = "file,start,end,label\nbroken.mp4,0,1,sit\na.mp4,0.4,1.2,wave\nb.mp4,0.4,1.2,sit\n"
    (folder / "annotations.csv").write_text(rows)
    with pytest.warns(UserWarning, match="broken.mp4"):
        assert [it.actions[0] for it in load(folder).annotations] == [(10, 30, "wave"), (4, 12, "sit")]
        assert load(folder / "annotations.csv").ids == ["a", "b"]
        (folder / "annotations.csv").write_text(rows + "c.mp4,0,1,sit\n")
        with pytest.raises(
            ValueError, match=f"{folder}/annotations.csv: line 5: there is no recording 'c.mp4'"
        ):
            load(folder)


def test_a_tools_export_serves_videos_and_the_keypoints_made_from_them(tmp_path):
    folder = tmp_path / "long"
    walk(folder / "a.mp4", 40)
    (folder / "broken.mp4").write_bytes(b"no video")
    for name in ("a", "broken"):
        (folder / f"{name}.txt").write_text("0.400000\t1.200000\twave\n")
    (tmp_path / "other.csv").write_text("file,start,end,label\nbroken.mp4,0,1,sit\na.mp4,0,0.4,sit")
    with pytest.warns(UserWarning, match="broken.mp4"), keypoints_of(folder, DOTS) as keypoints:
        assert load_clips(keypoints).annotations[0].actions == ((10, 30, "wave"),)
        named = load_clips(keypoints, annotations=tmp_path / "other.csv")
        assert named.annotations[0].actions == ((0, 10, "sit"),)
    write_keypoints(folder, tmp_path / "out", DOTS)
    assert [own.actions for own in load_clips(tmp_path / "out").annotations] == [((10, 30, "wave"),)]


def test_keypoints_beside_their_videos_are_the_data(videos):
    assert len(list_videos(videos)) == 4
    write_keypoints(videos, videos, DOTS)
    assert list_videos(videos) == []
    (videos / "wave/c.mp4").rename(videos / "wave/d.mp4")
    with pytest.warns(UserWarning, match="1 videos are left out, such as .*d.mp4"):
        assert list_videos(videos) == []


def test_writing_keypoints_replaces_nothing_unasked(videos, tmp_path):
    out = tmp_path / "out"
    assert write_keypoints(videos, out, DOTS) == write_keypoints(videos, out, DOTS) == (4, [])
    np.savez(out / "wave/c.npz", points=np.ones((2, 17, 2)))
    with pytest.raises(ValueError, match=r"c\.npz: it exists with other content"):
        write_keypoints(videos, out, DOTS)
    assert read_clip(out / "wave/c.npz").points.shape == (1, 2, 17, 2)
    write_keypoints(videos / "wave/c.mp4", out / "wave", DOTS, overwrite=True)
    assert read_clip(out / "wave/c.npz").points.shape == (1, 8, 3, 3)


def test_a_video_with_the_name_of_a_note_is_a_clip(videos):
    walk(videos / "wave/info.mp4")
    assert "wave/info.mp4" in load(videos).ids


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv"])
def test_an_overlay_is_not_data(videos, tmp_path, suffix):
    video, before = walk(videos / "wave/long.mp4", 60), list_videos(videos)
    write_overlay(video, read_video(video, DOTS), [], videos / f"wave/drawn{suffix}")
    assert list_videos(videos) == before
    assert write_keypoints(videos, tmp_path / "out", DOTS) == (5, [])


def test_a_file_of_metadata_for_each_video_does_not_displace_them(videos):
    for video in list_videos(videos):
        video.with_name(f"{video.name}.supplemental-metadata.json").write_text('{"title": "a", "views": "3"}')
    with pytest.warns(UserWarning, match="metadata.json cannot be read as keypoints"):
        assert len(load(videos)) == 4


def test_a_broken_video_takes_along_its_rows_of_several_lines_and_a_table_of_its_own(tmp_path):
    folder, header = tmp_path / "long", "file,start,end,label,note\n"
    walk(folder / "monday/a.mp4", 40)
    (folder / "tuesday").mkdir()
    for name in ("monday/b.mp4", "tuesday/c.mp4"):
        (folder / name).write_bytes(b"no video")
    (folder / "monday/annotations.csv").write_text(header + 'b,0,1,sit,"two\nlines"\na,0.4,1.2,wave,\n')
    (folder / "tuesday/annotations.csv").write_text(header + "c,0.5,1,sit,\n")
    with pytest.warns(UserWarning, match="2 of 3 videos"):
        assert [list(it.actions) for it in load(folder).annotations] == [[(10, 30, "wave")]]
        (folder / "monday/annotations.csv").write_text(header + "b,0.5,1,sit,\n")
        with pytest.raises(ValueError, match="no annotated recordings"):
            load(folder)
