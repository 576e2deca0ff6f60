import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from astm_fast.data import read_clip
from astm_fast.data.pipeline.preprocessing import Preprocessing, repair_clip
from astm_fast.data.readers.timing import frame_rate, frame_times, index_frames, index_times, parse_times
from tests.data.samples import COCO, pixels, table, write

# 30 frames a second, kept at 20.
KEPT = np.arange(0, 31, 1.5).astype(int)
POINTS = pixels(1)[..., :2] + np.float32(range(31))[:, None, None] * pixels(1, seed=1)[..., :2] / 100
STAMPS = {
    "number": ("frame", lambda t: 100 + t),
    "seconds": ("time", lambda t: round(t / 30, 3)),
    "milliseconds": ("timestamp_ms", lambda t: 1_700_000_000_000 + t * 100 // 3),
    "clock": ("timestamp", lambda t: f"10:{59.5 + t / 30:06.3f}" if t < 15 else f"11:{t / 30 - 0.5:06.3f}"),
    "date": ("timestamp", lambda t: f"2024-05-01T10:00:{t / 30:06.3f}Z"),
    "day first": ("timestamp", lambda t: f"14/03/2024 10:00:{t / 30:06.3f}"),
    "dotted": ("timestamp", lambda t: f"14.03.24 10.00.{t / 30:06.3f}"),
    "month name": ("timestamp", lambda t: f"Mar 14 2024 9:00:{t / 30:06.3f} PM"),
}


@pytest.mark.parametrize("stamp", STAMPS)
@pytest.mark.parametrize("form", ["csv", "json"])
def test_dropped_frames_are_interpolated_where_they_were(tmp_path, stamp, form):
    key, value = STAMPS[stamp]
    header = [key, *(f"{joint}_{axis}" for joint in COCO for axis in "xy")]
    text = {
        "csv": table(header, ([value(t), *POINTS[t].ravel()] for t in KEPT.tolist())),
        "json": json.dumps([{key: value(t), "keypoints": POINTS[t].tolist()} for t in KEPT.tolist()]),
    }
    clip = read_clip(write(tmp_path / f"a.{form}", text[form]))
    repaired = repair_clip(clip, clip.layout, Preprocessing(dims=2, repair="gaps"))
    assert_allclose(repaired.points[0], POINTS, atol=1e-3)


@pytest.mark.parametrize(
    ("numbers", "frames"),
    [
        ([0, 2, 5, 7, 10], [0, 2, 5, 7, 10]),
        ([5, 10, 15, 25], [0, 1, 2, 4]),
        ([0, 33, 67, 133], [0, 1, 2, 4]),
        ([4, *range(5, 205, 5)], list(range(41))),
    ],
    ids=["12 of 30 frames", "every fifth", "milliseconds", "one short step"],
)
def test_frame_numbers(numbers, frames):
    assert index_frames(np.array(numbers, float)).tolist() == frames


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.sampled_from([1e-3, 1, 1e7]), st.floats(0, 0.3))
def test_jitter_is_no_gap_but_a_dropped_frame_is(seed, unit, dropped):
    random = np.random.default_rng(seed)
    frames = np.flatnonzero(random.random(100) >= dropped)
    times = unit * (frames + random.uniform(-0.1, 0.1, len(frames)))
    assert index_times(times).tolist() == (frames - frames[0]).tolist()


@pytest.mark.parametrize("fps", [15, 24, 25, 30])
def test_the_ticks_of_the_windows_clock_are_no_dropped_frames(fps):
    frames = np.r_[:500, 800:1000]
    assert index_times(np.floor(frames / fps * 64) / 64).tolist() == frames.tolist()


@pytest.mark.parametrize(("jitter", "added"), [(0.003, 0), (0.005, 0), (0.008, 5)])
def test_stamps_that_come_late_at_random_add_hardly_any_frames(jitter, added):
    seconds = np.arange(500) / 30 + np.random.default_rng(0).normal(0, jitter, 500)
    assert index_times(seconds)[-1] <= 499 + added


@pytest.mark.parametrize("key", ["Time (s)", "time_s", "time [s]"])
@pytest.mark.parametrize("fps", [0.2, 1, 400])
def test_a_column_in_seconds_is_believed_at_any_rate(tmp_path, key, fps):
    header = [key, *(f"{joint}_{axis}" for joint in COCO for axis in "xy")]
    rows = ([t / fps, *POINTS[t].ravel()] for t in range(31))
    assert read_clip(write(tmp_path / "a.csv", table(header, rows))).fps == fps


def test_a_clock_that_was_set_leaves_no_gap():
    assert index_times(np.array([0, 1, 2, 9e9, 9e9 + 1, 4, 5])).tolist() == list(range(7))


def test_frames_keep_their_seconds_after_long_absences(tmp_path):
    frames = np.arange(120) + 1800 * (np.arange(120) // 30)
    header = ["time", *(f"{joint}_{axis}" for joint in COCO for axis in "xy")]
    rows = ([t / 30, *POINTS[t % 30].ravel()] for t in frames.tolist())
    clip = read_clip(write(tmp_path / "a.csv", table(header, rows)))
    assert np.flatnonzero(clip.believed().any(axis=(0, 2))).tolist() == frames.tolist()
    assert_allclose(clip.seconds(frames), frames / 30, atol=1e-3)
    assert clip.fps == 30


def test_pauses_that_add_up_to_too_many_frames_are_refused_in_a_file(tmp_path):
    with pytest.raises(ValueError, match="frames; the limit is"):
        stamped(tmp_path, ROWS / 30 + 3000 * (ROWS // 21), numbered=False)


def test_times_that_do_not_rise_are_no_clock():
    assert index_times(np.array([20.0, 21, 19, 29, 20, 21, 18])).tolist() == list(range(7))


def test_one_unreadable_time_spoils_no_other():
    assert index_times(parse_times(["0", "n/a", "2", "3", "4", "7", "8"])).tolist() == [0, 1, 2, 3, 4, 7, 8]
    assert parse_times(["a.jpg", "b.jpg", "3"]) is None


@pytest.mark.parametrize(
    ("stamps", "times"),
    [
        (["960", "1 000", "1\u202f040"], [960, 1000, 1040]),
        (["960", "1,000", "1,040"], [960, 1000, 1040]),
        (["999.960", "1.000.000"], [999_960, 1e6]),
        (["999,96", "1.000", "1.000,04"], [999.96, 1000, 1000.04]),
        (["1,000", "1,040"], [1, 1.04]),
        (["0", "1.1", "1.133"], [0, 1.1, 1.133]),
    ],
)
def test_stamps_as_spreadsheets_write_them(stamps, times):
    assert parse_times(stamps).tolist() == times


ROWS = np.arange(300)
BURSTS = {
    "pairs": ROWS // 2 / 15 + ROWS % 2 * 0.002,
    "buffered": np.where(np.random.default_rng(0).random(300) < 0.3, 0.003, 0.046).cumsum(),
    "stalls": np.where(ROWS % 20 > 16, ROWS // 20 * 20 + 19 + ROWS % 20 / 100, ROWS),
    "batches": ROWS // 25 * 25 / 30 + ROWS % 25 * 0.004,
}


@pytest.mark.parametrize("kind", BURSTS)
def test_frames_that_are_stamped_in_bursts_leave_no_gaps(kind):
    assert index_times(BURSTS[kind]).tolist() == ROWS.tolist()


def test_a_dropped_frame_shows_among_bursts():
    kept = np.delete(ROWS, [45, 46, 47])
    assert index_times(BURSTS["stalls"][kept]).tolist() == kept.tolist()


@pytest.mark.parametrize("key", ["time", "frame", "label"])
def test_rows_of_totals_are_no_frames(tmp_path, key):
    header = [key, *(f"{joint}_{axis}" for joint in COCO for axis in "xy")]
    rows = [["count" if key == "label" else t, *POINTS[t].ravel()] for t in range(31)]
    totals = [["Total", *POINTS.sum(0).ravel()], ["Mean:", *POINTS.mean(0).ravel()]]
    assert_allclose(read_clip(write(tmp_path / "a.csv", table(header, rows + totals))).points[0], POINTS)


SLOWING = np.r_[np.arange(180) / 30, 6 + np.arange(120) / 15]
PAUSED = ROWS / 30 + 20 * (ROWS >= 150)


def stamped(tmp_path, stamps, numbered):
    header = ["frame", "seconds", *(f"{joint}_{axis}" for joint in COCO for axis in "xy")][1 - numbered :]
    rows = ([t, stamp, *POINTS[t % 31].ravel()][1 - numbered :] for t, stamp in enumerate(stamps))
    clip = read_clip(write(tmp_path / "a.csv", table(header, rows)))
    return clip, np.flatnonzero(clip.believed().any(axis=(0, 2)))


@pytest.mark.parametrize("numbered", [True, False])
@pytest.mark.parametrize("times", [SLOWING, PAUSED], ids=["slowing", "paused"])
@pytest.mark.parametrize(
    ("row", "stamp"), [(0, ""), (100, ""), (299, ""), (1, 0), (100, 3.3), (100, 0), (100, 999), (0, 999)]
)
def test_one_bad_stamp_moves_no_other(tmp_path, numbered, times, row, stamp):
    stamps = times.round(4).tolist()
    stamps[row] = stamp
    clip, frames = stamped(tmp_path, stamps, numbered)
    assert_allclose(clip.seconds(frames), times, atol=0.04)


@pytest.mark.parametrize("numbered", [True, False])
def test_a_clock_of_whole_seconds_gives_the_rate_and_keeps_a_pause(tmp_path, numbered):
    clip, frames = stamped(tmp_path, ((ROWS + 20) // 30 + 20 * (ROWS >= 160)).tolist(), numbered)
    assert clip.fps == 30
    assert_allclose(clip.seconds(frames), (ROWS + 20) / 30 + 20 * (ROWS >= 160), atol=1e-6)


@pytest.mark.parametrize(
    "seconds",
    [PAUSED, KEPT / 30, BURSTS["pairs"], BURSTS["batches"], ROWS // 30, ROWS % 200 / 30],
    ids=["paused", "dropped frames", "pairs", "batches", "coarse", "set back"],
)
def test_the_frame_rate(seconds):
    assert frame_rate(seconds) == pytest.approx(30, rel=0.1)


@pytest.mark.parametrize("seconds", [[], [1], [1, 1, 1], [3, 2, 1], [np.nan, np.nan]])
def test_stamps_that_do_not_rise_have_no_rate(seconds):
    assert frame_rate(np.array(seconds, float)) is None


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([1, 1, 1, 1, 1, 0, 2, 0.01, 50, -1, -3, -70, np.nan]), max_size=14))
def test_any_stamps_give_rising_frames_and_times(steps):
    seconds = np.nancumsum(steps) + 0 * np.array(steps)
    assert (np.diff(index_times(seconds)) > 0).all()
    if fps := frame_rate(seconds, np.arange(len(seconds))):
        assert (np.diff(frame_times(seconds, fps)) > 0).all()
