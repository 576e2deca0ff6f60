from fractions import Fraction

import numpy as np
import pytest

from astm_fast.data.readers.timing import frame_rate
from astm_fast.video import VideoError, decoding, read_video
from tests.video.films import DOTS, Dots, draw, figure, film, set_display_matrix, spoil, walk


def read(path):
    return read_video(path, DOTS, quiet=True)


def assert_at(points, expected, pixels=1.01):
    np.testing.assert_allclose(points[..., :2], expected, atol=pixels)


@pytest.mark.parametrize(
    ("name", "codec", "fps"),
    [("a.mp4", "libx264", 25), ("a: b.MKV", "libx264", Fraction(30000, 1001)), ("a.avi", "mpeg4", 10)],
)
def test_a_video_becomes_a_clip_in_pixels(tmp_path, name, codec, fps):
    clip = read(walk(tmp_path / name, codec=codec, fps=fps))
    assert_at(clip.points, [[figure(20 + t) for t in range(12)]])
    assert (clip.scored, clip.picture, clip.estimator) == (True, (96, 64), "dots")
    assert clip.fps == pytest.approx(float(fps)) and clip.frame_numbers.tolist() == list(range(12))


@pytest.mark.parametrize(
    ("stored", "matrix"),
    [
        (lambda it: np.rot90(it, 1), (0, 1, -1, 0)),  # a phone that is held upright
        (lambda it: np.rot90(it, 2), (-1, 0, 0, -1)),
        (lambda it: np.rot90(it, 3), (0, -1, 1, 0)),
        (lambda it: it[:, ::-1], (-1, 0, 0, 1)),
        (lambda it: it[::-1], (1, 0, 0, -1)),
        (lambda it: it.transpose(1, 0, 2), (0, 1, 1, 0)),
        (lambda it: it[::-1, ::-1].transpose(1, 0, 2), (0, -1, -1, 0)),
    ],
)
def test_a_phones_rotation(tmp_path, stored, matrix):
    set_display_matrix(film(tmp_path / "a.mp4", [stored(draw([figure(24, 20)]))] * 3), *matrix)
    clip = read(tmp_path / "a.mp4")
    assert clip.picture == (96, 64)
    assert_at(clip.points[0, 0], figure(24, 20))


def test_tags_that_are_not_utf8(tmp_path):
    path = walk(tmp_path / "a.mp4")
    assert b"VideoHandler" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert_at(read(path).points, [[figure(20 + t) for t in range(12)]])


def test_pixels_that_are_not_square(tmp_path):
    clip = read(film(tmp_path / "a.mp4", [draw([figure(24)])[:, ::2]] * 3, pixel_aspect=2))
    assert clip.picture == (96, 64)
    assert_at(clip.points[0, 0], figure(24))


def test_uneven_frames_are_resampled_by_their_times(tmp_path):
    times = np.cumsum([0, 40, 40, 40, 120, 40, 20, 20, 40, 80, 40, 40]) / 1000
    clip = read(film(tmp_path / "a.mp4", [draw([figure(20 + 100 * t)]) for t in times], times=times))
    assert clip.fps == pytest.approx(frame_rate(times), abs=0.001)
    seconds = np.arange(round(times[-1] * clip.fps) + 1) / clip.fps
    assert_at(clip.points, [[figure(20 + 100 * t) for t in seconds]])
    assert clip.frame_numbers.tolist() == np.abs(seconds[:, None] - times).argmin(axis=1).tolist()


def test_a_long_pause_is_left_empty(tmp_path):
    clip = read(walk(tmp_path / "a.mp4", 6, times=[0, 0.04, 0.08, 1.08, 1.12, 1.16]))
    assert np.flatnonzero(~np.isnan(clip.points[0, :, 0, 0])).tolist() == [0, 1, 2, 27, 28, 29]


def test_people_keep_their_identity_when_they_cross_or_vanish(tmp_path):
    truth = np.array([[figure(16 + 3 * t, 12), figure(80 - 3 * t, 42)] for t in range(20)])
    clip = read(
        film(tmp_path / "a.mp4", [draw(people[: 1 if t in (4, 5) else 2]) for t, people in enumerate(truth)])
    )
    truth[4:6, 1] = np.nan
    assert_at(clip.points, truth.swapaxes(0, 1))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_pieces_give_each_frame_once(tmp_path, monkeypatch, name):
    monkeypatch.setattr(decoding, "PIECE_FRAMES", 10)
    path = walk(tmp_path / name, 45)
    assert len(decoding.Video.probe(path).pieces) > 2
    assert_at(read(path).points, [[figure(20 + t) for t in range(45)]])
    assert len(Dots.pictures) == 45


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "the file is empty"),
        (lambda content: b"no video" * 99, "cannot read this video"),
        (lambda content: content[:-150], "cut short"),
        (lambda content: content[: content.index(b"mdat") + 4].ljust(len(content), b"\xff"), "damaged"),
    ],
)
def test_a_broken_file_is_named_with_the_cause(tmp_path, damage, message):
    path = walk(tmp_path / "a.mp4", 30, movflags="faststart")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(VideoError, match=rf"a\.mp4: .*{message}"):
        read(path)


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "libx264"), ("a.webm", "libvpx"), ("a.avi", "mpeg4")])
@pytest.mark.parametrize("share", [0.67, 0.93, 0.99])
def test_most_of_a_file_does_not_pass_for_the_whole(tmp_path, name, codec, share):
    path = walk(tmp_path / name, 50, codec=codec)
    assert decoding.Video.probe(path).pieces[0].frames == 50
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(VideoError, match="cut short"):
        read(path)


def test_a_recording_that_states_no_length_is_read(tmp_path):
    assert read(walk(tmp_path / "a.mkv", live="1")).points.shape[1] == 12


@pytest.mark.parametrize("burst", [[0, 1, 2], [0, 1], [0, 1, 2, 3, 4, 5]])
def test_frames_that_are_stamped_in_bursts_are_evenly_spaced(tmp_path, burst):
    times = (np.arange(0, 48, len(burst))[:, None] / 30 + np.array(burst) / 1000).ravel()
    clip = read(walk(tmp_path / "a.mkv", 48, times=times))
    assert clip.fps == pytest.approx(30, rel=0.01) and clip.frame_numbers.tolist() == list(range(48))
    assert_at(clip.points, [[figure(20 + t) for t in range(48)]])


@pytest.mark.parametrize("frames", [1, 2, 3])
def test_a_video_of_very_few_frames_keeps_its_rate(tmp_path, frames):
    clip = read(walk(tmp_path / "a.mp4", frames))
    assert (clip.fps, clip.points.shape[1]) == (25, frames)


@pytest.mark.parametrize("piece_frames", [10, 300])
def test_frames_keep_their_numbers_after_damaged_ones(tmp_path, monkeypatch, piece_frames):
    monkeypatch.setattr(decoding, "PIECE_FRAMES", piece_frames)
    clip = read(spoil(walk(tmp_path / "a.mp4", 40), [7, 19, 39]))
    x = clip.points[0, :, 0, 0]
    assert clip.frame_numbers.tolist() == list(range(40))
    assert np.flatnonzero(np.isnan(x)).tolist() == [7, 19, 39]
    assert x[20:36] == pytest.approx(range(40, 56), abs=1)


def test_damage_counts_in_every_piece(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "PIECE_FRAMES", 10)
    with pytest.raises(VideoError, match="8 of its 40 frames are damaged"):
        read(spoil(walk(tmp_path / "a.mp4", 40), range(2, 10)))


def test_a_video_whose_size_changes_keeps_its_first_size(tmp_path):
    small = film(tmp_path / "small.ts", [draw([figure(24)])] * 4)
    large = film(tmp_path / "large.ts", [draw([figure(24)]).repeat(2, 0).repeat(2, 1)] * 4)
    (tmp_path / "a.mts").write_bytes(small.read_bytes() + large.read_bytes())
    shapes = [picture.shape for _, picture in decoding.Video.probe(tmp_path / "a.mts").pictures()]
    assert shapes == [(64, 96, 3)] * 8
