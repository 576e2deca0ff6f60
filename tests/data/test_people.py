import numpy as np
from numpy.testing import assert_array_equal

from astm_fast.data.people import join_tracks, match_people, rank_people

BODY = np.array([[0, 0], [0, 1]], np.float32)


def bodies(*positions):
    return np.stack([BODY + np.float32([x, 0]) for x in positions])


def test_ranking_is_by_travel_not_by_place_or_confidence():
    still, absent, moving = bodies(900, 900, 900), bodies(np.nan, np.nan, np.nan), bodies(0, 1, 2)
    confidence = np.zeros((3, 3, 2, 1))
    confidence[0, 1] = 99
    assert rank_people(np.concatenate([[still, absent, moving], confidence], -1), 2).tolist() == [2, 0]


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
