import numpy as np
import pytest

from astm_fast.inference.segments import Segment
from astm_fast.video import read_video, write_overlay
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
