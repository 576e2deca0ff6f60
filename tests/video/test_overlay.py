import warnings

import numpy as np
import pytest

from astm_fast.cli.predict_video import draw_overlay
from astm_fast.inference.segments import Segment
from astm_fast.video import painting, read_video, write_overlay
from astm_fast.video.decoding import Video
from tests.video.films import DOTS, draw, figure, film, set_display_matrix, spoil, walk


def test_bones_and_labels_are_drawn_upright_and_at_the_videos_times(tmp_path):
    times = [0, 0.04, 0.08, 0.2, 0.24, 0.28]
    poses = [2 * figure(30 + 100 * t, 40) for t in times]
    path = film(tmp_path / "a.mp4", [np.rot90(draw([it], (192, 128))) for it in poses], times=times)
    set_display_matrix(path, 0, 1, -1, 0)
    write_overlay(path, read_video(path, DOTS), [Segment(2, 4, "Größe", 0.9)], tmp_path / "out/a.mp4")

    shown, pictures = zip(*Video.probe(tmp_path / "out/a.mp4").pictures(), strict=True)
    assert shown == pytest.approx(times) and pictures[0].shape == (128, 192, 3)
    for picture, pose in zip(pictures, poses, strict=True):
        x, y = np.rint(pose[:2].mean(0)).astype(int)
        assert picture[y - 1 : y + 2, x, 2].max() > 120
    assert [picture[1, 1].min() > 200 for picture in pictures] == [False, False, True, True, False, False]


def test_only_an_earlier_overlay_is_replaced(tmp_path):
    path, other = walk(tmp_path / "a.mp4"), walk(tmp_path / "b.mp4", 3)
    clip, before = read_video(path, DOTS), other.read_bytes()
    for _ in range(2):
        write_overlay(path, clip, [Segment(0, 12, "wave", person=0)], tmp_path / "out.mkv")
    for out, message in [
        (path, "the video itself"),
        (other, "not an earlier overlay"),
        ("a.gif", "end in .mp4"),
    ]:
        with pytest.raises(ValueError, match=message):
            write_overlay(path, clip, [], out)
    assert other.read_bytes() == before


def test_labels_keep_their_frames_after_a_damaged_one(tmp_path):
    path = spoil(walk(tmp_path / "a.mp4", 20), [9])
    write_overlay(path, read_video(path, DOTS), [Segment(12, 14, "wave", 0.9)], tmp_path / "out.mp4")
    shown = [time for time, picture in Video.probe(tmp_path / "out.mp4").pictures() if picture[1, 1, 0] > 200]
    assert shown == pytest.approx([12 / 25, 13 / 25])


def drawn(tmp_path, label, confidence=0.99, **row):
    path, out = film(tmp_path / "a.mp4", [draw([4 * figure(40)], (384, 256))] * 2), tmp_path / "out.mp4"
    draw_overlay(path, DOTS, [{"label": label, "confidence": confidence} | row], out)
    return next(Video.probe(out).pictures())[1]


def test_a_rejected_clip_is_captioned_without_another_classes_probability(tmp_path):
    def same(**row):
        return np.array_equal(*(drawn(tmp_path, "unknown", share, **row) for share in (0.99, 0.5)))

    assert same(known=False) and not same(known=True)


def test_a_label_is_drawn_in_a_font_that_has_its_characters(tmp_path, monkeypatch):
    """Of Matplotlib's fonts, STIX has these two, and DejaVu Sans does not."""
    monkeypatch.setattr(painting, "_FONT_FOLDERS", [])
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert not np.array_equal(drawn(tmp_path, "\U0001d504"), drawn(tmp_path, "\U0001d505"))


@pytest.mark.parametrize(
    "labels", [("挥手", "跌倒"), ("あるく", "すわる"), ("걷기", "앉기"), ("चलन", "बठन"), ("ि", "ी")]
)
def test_labels_that_no_font_has_are_told_apart_with_a_warning(tmp_path, monkeypatch, labels):
    monkeypatch.setattr(painting, "_FONT_FOLDERS", [])
    with pytest.warns(UserWarning, match="no installed font has the characters of") as warned:
        assert not np.array_equal(*(drawn(tmp_path, label) for label in labels))
    assert labels[1] in str(warned[-1].message)


def test_an_overlay_needs_no_installed_font(tmp_path, monkeypatch):
    monkeypatch.setattr(painting, "_FONT_FOLDERS", [])
    monkeypatch.setattr(painting, "find_spec", lambda name: None)
    assert not np.array_equal(drawn(tmp_path, "run"), drawn(tmp_path, "sit"))
