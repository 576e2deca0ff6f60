"""Decoding frames into actions."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from astm_fast.inference.segments import Rules, Segmenter
from tests.inference.tiny import decode

CLASSES = ["a", "b"]
RULES = Rules(shortest=3, bridge=2)


def frames(text):
    """A letter a frame, and a dot for the background. The likeliest class has 0.8."""
    return (0.1 + 0.7 * np.eye(3))[["ab.".index(letter) for letter in text]]


def spans(text):
    return [(it.start, it.end, it.label) for it in decode(frames(text), CLASSES, RULES)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", []),
        ("......", []),
        ("..aaa..", [(2, 5, "a")]),
        ("..aa..bb", []),
        ("aaabbb", [(0, 3, "a"), (3, 6, "b")]),
        ("aaa.ba...", [(0, 6, "a")]),
        ("aaa.b.aaa", [(0, 3, "a"), (6, 9, "a")]),
        ("aaa..bbb.", [(0, 3, "a"), (5, 8, "b")]),
    ],
)
def test_brief_runs_are_dropped_and_brief_interruptions_bridged(text, expected):
    assert spans(text) == expected


def test_confidence_is_the_mean_over_the_whole_action():
    (action,) = decode(frames(".aaa.a."), CLASSES, RULES)
    assert action.confidence == pytest.approx((4 * 0.8 + 0.1) / 5)


@pytest.mark.parametrize("piece", [1, 2, 9])
@pytest.mark.parametrize(("peak", "expected"), [(0.8, []), (0.9, [(0, 9)])])
def test_an_action_needs_a_mean_that_is_high_enough_at_some_time(piece, peak, expected):
    own = np.array([0.51, 0.51, 0.51, peak, 0.51, 0.51, 0.51, 0.51, 0.51])
    probabilities, segmenter = np.c_[own, 0 * own, 1 - own], Segmenter(CLASSES, Rules(3, 2, 0.6))
    for start in range(0, 9, piece):
        segmenter.push(probabilities[start : start + piece])
    assert [(it.start, it.end) for it in segmenter.close()] == expected


def test_probabilities_without_a_background_are_refused():
    with pytest.raises(ValueError, match="background last"):
        decode(np.ones((5, 2)), CLASSES, RULES)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from("ab."), st.integers(1, 5))), st.sets(st.integers(0, 40)))
def test_pieces_of_any_size_give_the_same_actions(runs, cuts):
    text = "".join(letter * count for letter, count in runs)
    segmenter = Segmenter(CLASSES, RULES)
    events = [event for piece in np.split(frames(text), sorted(cuts)) for event in segmenter.push(piece)]
    events += segmenter.close()
    started, ended = events[::2], events[1::2]
    assert [(it.kind, it.start, it.label) for it in started] == [("started", s, c) for s, _, c in spans(text)]
    assert [(it.start, it.end, it.label) for it in ended] == spans(text)
    assert [it.confidence for it in ended] == pytest.approx(
        [it.confidence for it in decode(frames(text), CLASSES, RULES)]
    )
    assert all(first.end <= second.start for first, second in pairwise(ended))
