import pytest

from astm_fast.evaluation.segment_metrics import Timelines, match, score_timelines
from astm_fast.inference.segments import Segment


def test_a_worked_case():
    true = [Segment(10, 20, "a"), Segment(30, 40, "a"), Segment(50, 60, "b")]
    found = [
        Segment(10, 20, "a", 0.7),
        Segment(22, 26, "a", 0.8),
        Segment(30, 33, "a", 0.9),
        Segment(50, 60, "c", 0.9),
    ]
    scores = score_timelines([Timelines("x", true, found, 0, 100)])
    assert scores["frame_accuracy"] == pytest.approx(1 - (4 + 7 + 10) / 100)
    assert scores["f1"] == pytest.approx({"0.1": 4 / 7, "0.25": 4 / 7, "0.5": 2 / 7})
    assert (scores["precision"]["0.5"], scores["recall"]["0.5"]) == pytest.approx((1 / 4, 1 / 3))
    assert (scores["count_error"], scores["counts_within_one"]) == (3 / 3, 0)
    assert scores["map"] == pytest.approx({"0.1": 5 / 12, "0.25": 5 / 12, "0.5": 1 / 12})
    assert [(it["actions"], it["found"], it["right"]) for it in scores["classes"].values()] == [
        (2, 3, 1),
        (1, 0, 0),
        (0, 1, 0),
    ]


def test_counts_that_are_too_high_and_too_low_do_not_cancel():
    squats = [Segment(start, start + 10, "squat") for start in range(0, 50, 10)]
    counts = [(5, 3), (2, 4), (3, 3), (0, 0)]
    scores = score_timelines([Timelines("x", squats[:true], squats[:found], 0, 50) for true, found in counts])
    assert (scores["count_error"], scores["counts_within_one"]) == (4 / 10, 2 / 4)


def test_a_recording_that_misses_one_action_of_each_class_is_not_within_one():
    true = [Segment(10 * i, 10 * i + 10, label) for i, label in enumerate("abcd")]
    scores = score_timelines([Timelines("x", true, true[:found], 0, 40) for found in (0, 1, 2, 3)])
    assert (scores["count_error"], scores["counts_within_one"]) == (10 / 16, 1 / 4)


def test_a_true_action_makes_only_the_surest_answer_right():
    found = [Segment(0, 5, "a", 0.6), Segment(5, 10, "a", 0.9)]
    assert match([Segment(0, 10, "a")], found, 0.5) == [None, 0]


def test_recordings_are_pooled_and_never_matched_with_each_other():
    action = [Segment(100, 110, "a")]
    scores = score_timelines([Timelines("x", action, [], 100, 120), Timelines("y", [], action, 100, 180)])
    assert (scores["f1"]["0.1"], scores["frame_accuracy"]) == (0, 0.8)
    assert score_timelines([Timelines("x", [], [], 0, 5)])["frame_accuracy"] == 1
