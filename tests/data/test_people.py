from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from astm_fast.data.assignment import cheapest_pairs
from astm_fast.data.people import Tracker, join_tracks, match_people, mend_swaps, track_people

BODY = np.array([[0, 0], [0, 1]], np.float32)


def bodies(*positions):
    return np.stack([BODY + np.float32([x, 0]) for x in positions])


def test_matching_is_best_overall_and_not_greedy():
    assert match_people(bodies(0, 1), bodies(1.7, 0.8), 2) == [(0, 1), (1, 0)]


def test_the_gate_leaves_far_bodies_unpaired():
    assert match_people(bodies(0, 50), bodies(9, 0.5, np.nan), 2, gate=1) == [(0, 1)]


def test_bodies_with_no_joint_in_common_match_by_their_centres():
    before, after = bodies(0, 50), bodies(51, 1)
    before[:, 0] = after[:, 1] = np.nan
    assert match_people(before, after, 2) == [(0, 1), (1, 0)]


def test_a_new_track_continues_the_nearest_person():
    tracks = [(np.array([0]), bodies(0)), (np.array([0]), bodies(50)), (np.array([1]), bodies(51))]
    assert_array_equal(join_tracks(tracks, 2, 2)[:, :, 0, 0], [[0, np.nan], [50, 51]])


WALK = np.random.default_rng(0).random((12, 2), np.float32) + np.float32(range(40))[:, None, None] / 20


def fragment(pose):
    return np.where(np.arange(12)[:, None] < 2, pose, np.nan)


def test_a_fragment_on_top_of_someone_does_not_take_their_place():
    assert match_people(WALK[:1], np.stack([fragment(WALK[0]), WALK[1]]), 2) == [(0, 1)]
    assert match_people(WALK[:1], fragment(WALK[1])[None], 2) == [(0, 0)]
    assert match_people(WALK[:1], fragment(WALK[1] + 9)[None], 2) == []


@pytest.mark.parametrize("stray", [WALK[0] + 30, fragment(WALK[0] + 30)], ids=["few frames", "few joints"])
def test_a_stray_that_appears_while_someone_is_missed_moves_them_to_no_other_slot(stray):
    expected = WALK.copy()
    expected[20:22] = np.nan
    frames = {t: WALK[t : t + 1] for t in range(40)}
    frames |= {20: stray[None], 21: stray[None], 22: np.stack([stray, WALK[22]])}
    tracks = [(np.arange(20), WALK[:20]), (np.arange(20, 23), np.stack([stray] * 3))]
    tracks.append((np.arange(22, 40), WALK[22:]))
    for points in (track_people(frames, 40, 2), join_tracks(tracks, 40, 2)):
        assert len(points) == 2
        assert_array_equal(points[0], expected)


def test_a_brief_track_continues_someone_who_is_close_by():
    tracks = [(np.arange(2), WALK[:2]), (np.arange(2, 38), WALK[2:38]), (np.arange(38, 40), WALK[38:])]
    assert_array_equal(join_tracks(tracks, 40, 2), WALK[None])


def test_people_who_cross_go_on_even_if_the_estimator_jumps_between_them():
    truth = np.stack([bodies(0.05 * t, 2.05 - 0.05 * t) for t in range(40)])
    frames = {
        t: pair[:1] if 15 <= t < 23 else pair[1:] if 23 <= t < 27 else pair for t, pair in enumerate(truth)
    }
    points = track_people(frames, 40, 2)
    assert_array_equal(points[:, 30:], truth[30:].swapaxes(0, 1))


def test_a_double_that_is_seen_once_does_not_take_over():
    frames = {t: bodies(0.02 * (t > 5)) for t in range(20)} | {4: bodies(0, 0.02)}
    assert not np.isnan(track_people(frames, 20, 2)[0]).any()


@pytest.mark.parametrize("seed", range(40))
def test_the_pairs_are_the_cheapest_of_all(seed):
    random = np.random.default_rng(seed)
    costs = random.integers(0, 3 + seed, random.integers(1, 7, 2))
    wide = costs if costs.shape[0] <= costs.shape[1] else costs.T
    least = min(
        wide[range(len(wide)), order].sum() for order in permutations(range(wide.shape[1]), len(wide))
    )
    rows, columns = zip(*cheapest_pairs(costs), strict=True)
    assert len(set(rows)) == len(set(columns)) == len(wide) and costs[rows, columns].sum() == least


def test_someone_who_stops_while_hidden_is_found_where_they_were():
    tracker = Tracker(2)
    for frame in range(10):
        tracker.see("Ann", bodies(0.3 * frame)[0], frame)
    assert tracker.match(bodies(50, 2.7), 25) == {1: "Ann"}
    tracker.forget(30)
    assert tracker.match(bodies(2.7), 30) == {}


def test_people_who_swap_slots_are_put_back():
    truth = np.stack([WALK, WALK + 5, WALK - 5])
    assert mend_swaps(truth, 2) is truth
    swapped = truth.copy()
    swapped[:2, 17:30] = truth[1::-1, 17:30]
    assert_array_equal(mend_swaps(swapped, 2), truth)
