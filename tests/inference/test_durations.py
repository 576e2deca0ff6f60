"""Decoding the phases of frames into whole actions, with a model that knows the truth."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from astm_fast.data.actions import Action, frame_labels
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.inference.finder import ActionFinder
from astm_fast.layouts import get_layout
from astm_fast.runs import FrameTask, Framing
from astm_fast.runs.windows import Vote

FPS = 30


def task(typical=30, **changes):
    window = 3 * min(typical, 5 * FPS)
    framing = replace(Framing(window, window // 12, 0, 1, 0.4, (typical, typical / 2), 0.3), **changes)
    return FrameTask(["a", "b"], get_layout("coco17"), Preprocessing(), typical, FPS, None, framing)


def truth(actions, frames, window=90, sure=0.9):
    labels = frame_labels([Action(*action) for action in actions], frames, "ab", window)
    return sure * np.eye(7)[labels] + (1 - sure) / 7


def follow(probabilities, sliding, piece):
    """The events, each with the frames that had been seen, when they come so many at a time."""
    finder, events, frames = ActionFinder("ab", sliding, 0), [], len(probabilities)
    for end in [*range(piece, frames, piece), frames]:
        for window in finder.due(end, end == frames):
            finder.add(window, Vote(probabilities[window.start : window.end], None))
        events += [replace(event, frame=end) for event in finder.settle(end == frames)]
        assert len(finder._votes) <= 4 * sliding.window + piece
    for started, ended in zip(events[::2], events[1::2], strict=True):
        assert (started.kind, ended.kind) == ("started", "ended")
        assert (started.label, started.start) == (ended.label, ended.start)
    return events


def spans(events):
    return [(event.start, event.end, event.label) for event in events[1::2]]


def assert_near(events, actions, frames):
    assert [label for *_, label in spans(events)] == [label for *_, label in actions]
    np.testing.assert_allclose([one[:2] for one in spans(events)], [one[:2] for one in actions], atol=frames)


@pytest.mark.parametrize(("live", "piece"), [(True, 1), (False, 45), (False, 10_000)])
def test_repetitions_that_touch_stay_apart_at_any_tempo(live, piece):
    edges = np.cumsum([0, *[30, 24, 12, 15, 70, 95, 33] * 3]).tolist()
    actions = [(start, end, "a") for start, end in pairwise(edges)] + [
        (edges[-1] + 200, edges[-1] + 216, "b")
    ]
    events = follow(truth(actions, actions[-1][1]), task().sliding(live=live), piece)
    assert_near(events, actions, 2)
    assert [event.confidence for event in events[1::2]] == pytest.approx([0.94] * len(actions), abs=0.08)


@pytest.mark.parametrize("live", [True, False])
def test_an_action_far_longer_than_any_taught_is_one(live):
    actions = [(50, 1250, "a")]
    assert_near(follow(truth(actions, 1400), task().sliding(live=live), 4 if live else 720), actions, 3)


@pytest.mark.parametrize("sure", [0.9, 0.4])
def test_the_start_of_an_action_of_a_minute_is_reported_within_seconds(sure):
    actions = [(300, 2100, "a"), (2100, 3900, "a")]
    events = follow(truth(actions, 4200, 450, sure), task(60 * FPS).sliding(live=True), 10)
    assert_near(events, actions, FPS)
    assert all(started.frame - started.start <= (4 if sure > 0.5 else 6) * FPS for started in events[::2])


def test_the_usual_length_decides_where_the_phases_hardly_do():
    probabilities = truth([(100, 160, "a")], 300)
    probabilities[100:160, :3] = 0.31
    counts = [
        len(spans(follow(probabilities, task(durations=(length, 9)).sliding(), 300))) for length in (20, 60)
    ]
    assert counts[0] >= 2 and counts[1] == 1


def test_a_few_wrong_frames_neither_end_an_action_nor_make_one():
    probabilities = truth([(100, 140, "a")], 300)
    probabilities[118:121], probabilities[200:202] = probabilities[0], probabilities[120 - 5]
    assert_near(follow(probabilities, task().sliding(), 300), [(100, 140, "a")], 1)


@pytest.mark.parametrize(("confidence", "found"), [(0.4, 1), (0.7, 0)])
def test_a_doubtful_action_needs_the_runs_confidence(confidence, found):
    probabilities = truth([(100, 130, "a")], 300, sure=0.4)
    assert len(spans(follow(probabilities, task(confidence=confidence).sliding(live=True), 4))) == found


def test_lengths_follow_the_frame_rate():
    durations = task().sliding(2 * FPS).durations
    assert (durations.typical, durations.spread, durations.window) == ((60, 30), 0.3, 180)


@pytest.mark.parametrize("changes", [{"durations": (0, 5)}, {"durations": (np.nan, 5)}, {"spread": 0}])
def test_impossible_durations_are_refused(changes):
    with pytest.raises(ValueError, match="durations and their spread"):
        task(**changes)
