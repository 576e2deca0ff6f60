"""What counts as a repetition, in files and live."""

import pickle

import numpy as np
import pytest

from astm_fast import RepetitionCounter, find_repetitions
from astm_fast.data import Clip
from astm_fast.layouts import get_layout
from astm_fast.repetitions.finder import RepetitionFinder
from astm_fast.repetitions.postures import Postures, main_joints
from tests.repetitions.exercises import BODY, filmed, perform, pulse, workout

SQUATS = [("squat", 40)] * 6
HELD = np.concatenate([pulse(40)[:20], np.ones(40), pulse(40)[20:]])
UNEVEN = np.concatenate([pulse(30)[:15], pulse(120)[60:]])
WORKOUTS = {
    "one": [30, ("squat", 50), 60],
    "one and no rest": [("jack", 40)],
    "two": [10, ("jack", 30), ("jack", 36), 30],
    "no rests": SQUATS,
    "rests between": [20, *[("squat", 40), 70] * 4],
    "sets": [20, *SQUATS, 1500, *SQUATS, 40],
    "tiring": [20, *[("squat", frames) for frames in (20, 22, 26, 30, 40, 55, 70, 100)], 60],
    "a sudden change of tempo": [20, *[("jack", 70)] * 3, *[("jack", 22)] * 6, *[("jack", 60)] * 3, 40],
    "a change of exercise": [20, *SQUATS, *[("jack", 30)] * 5, 50, *SQUATS, 30],
    "slow": [50, *[("squat", 450)] * 3, 250],
    "quick": [20, *[("jack", 14)] * 12, 20],
    "alternating sides": [20, *[("left", 40), ("right", 40)] * 4, 30],
    "held at the bottom": [20, *[("squat", HELD), 10] * 4, 50],
    "quick down and slow up": [20, *[("squat", UNEVEN)] * 4, 50],
    "some shallow": [20, *[("squat", depth * pulse(40)) for depth in (1, 1, 0.5, 1, 0.6, 1)], 30],
    "hops": [20, *[("hop", 16)] * 8, 20],
}


def as_if_live(points, fps=None):
    """What a counter reports, without its cost for each frame: see `test_pieces_of_any_length_agree`."""
    finder = RepetitionFinder(get_layout("coco17"), fps, live=True)
    return finder.add(main_joints(Clip(points[None], get_layout("coco17")))[0]) + finder.close()


def in_a_file(points, fps=None):
    return find_repetitions(points, layout="coco17", scored=False, fps=fps)


both_ways = pytest.mark.parametrize("count", [in_a_file, as_if_live])


def assert_found(found, spans):
    assert [one.count for one in found] == list(range(1, len(spans) + 1))
    for one, (start, end) in zip(found, spans, strict=True):
        assert (one.start, one.end) == pytest.approx((start, end), abs=max((end - start) / 5, 3))


@both_ways
@pytest.mark.parametrize("name", WORKOUTS)
def test_each_repetition_is_found_where_it_is(name, count):
    points, spans = workout(*WORKOUTS[name])
    assert_found(count(filmed(points)), spans)


@pytest.mark.parametrize("name", WORKOUTS)
def test_each_is_reported_within_half_a_period(name):
    points, spans = workout(*WORKOUTS[name], 30)
    for one, (start, end) in zip(as_if_live(filmed(points)), spans, strict=True):
        assert one.end <= one.frame + 1 <= end + (end - start) / 2 + 2  # in whole frames, on a coarse grid


@both_ways
@pytest.mark.parametrize("fps", [8, 15, 60, 240])
def test_any_frame_rate(fps, count):
    points, spans = workout(fps, *[("jack", round(1.2 * fps))] * 5, fps)
    assert_found(count(filmed(points), fps), spans)


@both_ways
@pytest.mark.parametrize("slow", ["camera", "estimator"])
def test_quick_repetitions_at_ten_poses_a_second(slow, count):
    """An estimator that cannot keep up leaves frames empty."""
    points = filmed(workout(60, *[("left", 18)] * 8, 120)[0], jitter=8)
    points[np.arange(len(points)) % 3 > 0] = np.nan
    found = count(points[::3], 10) if slow == "camera" else count(points, 30)
    assert len(found) in (7, 8)


@both_ways
@pytest.mark.parametrize("fps", [4.9, 5, 5.1])
@pytest.mark.parametrize("frames", [24, 32, 40])
def test_quick_repetitions_at_five_frames_a_second(frames, fps, count):
    points, _ = workout(30, *[("squat", frames)] * 8, 30)
    assert len(count(filmed(points)[::6], fps)) == 8


def wandering(rng, shape, memory):
    """Noise with a variance of 1, which keeps this share of itself from frame to frame."""
    noise = rng.normal(size=shape)
    for frame in range(1, len(noise)):
        noise[frame] = memory * noise[frame - 1] + np.sqrt(1 - memory**2) * noise[frame]
    return noise


FRAMES = np.arange(900)[:, None, None]
NO_EXERCISE = {
    "stillness": lambda rng: 0 * FRAMES,
    "jitter": lambda rng: rng.normal(0, 0.04, (900, 17, 2)),
    "pure noise": lambda rng: rng.normal(0, 5, (900, 17, 2)),
    "smooth noise": lambda rng: 0.05 * wandering(rng, (900, 17, 2), 0.9),
    "one wild joint": lambda rng: rng.normal(0, 0.2, (900, 17, 2)) * (np.arange(17) == 9)[:, None],
    "a shaking camera": lambda rng: rng.normal(0, 0.04, (900, 1, 2)),
    "drift": lambda rng: rng.normal(0, 0.01, (900, 1, 2)).cumsum(axis=0),
    "to and fro": lambda rng: np.sin(FRAMES / 25) * [1, 0.2],
    "zooming": lambda rng: 0.3 * np.sin(FRAMES / 20) * BODY,
    "jumps of the tracker": lambda rng: (FRAMES // 12 % 2) * [1.0, 0.5],
    "breathing": lambda rng: perform("squat", 0.03 * np.sin(FRAMES.ravel() / 15)) - BODY,
    "sitting down": lambda rng: perform("squat", (FRAMES.ravel() / 40 - 9).clip(0, 1)) - BODY,
}


@both_ways
@pytest.mark.parametrize("name", NO_EXERCISE)
def test_what_is_no_exercise_counts_nothing(name, count):
    points = BODY + NO_EXERCISE[name](np.random.default_rng(1))
    assert count(filmed(points, jitter=0 if name == "stillness" else 0.5)) == []


@both_ways
@pytest.mark.parametrize("fps", [3, 5, 7.5, 10, 30])
def test_a_glitch_of_one_frame_is_no_repetition(fps, count):
    points = np.repeat(BODY[None], 150, axis=0)
    points[10::20, 9, 1] -= 0.4
    assert count(filmed(points, jitter=0.5), fps) == []


@pytest.mark.parametrize("fps", [5, 10, 15, 30])
def test_a_wild_joint_is_seldom_smooth_enough_to_count(fps):
    noises = (NO_EXERCISE["one wild joint"](np.random.default_rng(seed)) for seed in range(100, 120))
    counts = [len(in_a_file(filmed(BODY + noise[: 30 * fps], jitter=0.5), fps)) for noise in noises]
    assert np.count_nonzero(counts) <= 3


@both_ways
def test_sets_are_not_taken_for_repetitions(count):
    """Small movements while crouching, and standing up between the sets, which repeats too."""
    down, wave = pulse(60)[:30], np.tile(pulse(24), 12)
    crouch = perform("squat", np.concatenate([down, np.ones(len(wave)), down[::-1], np.zeros(200)]))
    crouch[30 : 30 + len(wave)] += perform("left", 0.7 * wave) - BODY
    assert len(count(filmed(np.concatenate([crouch] * 4)))) == pytest.approx(4 * 12, abs=3)


@both_ways
@pytest.mark.parametrize("damage", ["frames", "joints", "gaps", "legs", "spikes", "jumps", "approach"])
def test_damage_does_not_change_the_count(damage, count):
    """But live, with a third of the frames lost, one repetition may go with them."""
    points, rng = workout(30, *SQUATS, *[("jack", 36)] * 6, 30)[0], np.random.default_rng(2)
    frames = np.arange(len(points))
    if damage == "frames":
        points[rng.random(len(points)) < 0.3] = np.nan
    elif damage == "joints":
        points[rng.random(points.shape[:2]) < 0.3] = np.nan
    elif damage == "gaps":
        points[frames % 90 < 9] = np.nan
    elif damage == "legs":
        points[100:, 15:] = np.nan
    elif damage == "spikes":
        points[rng.random(points.shape[:2]) < 0.02] += 1.5
    elif damage == "jumps":
        points += (frames // 97 % 2)[:, None, None] * [2.0, 0.7]
    else:
        points = points * (1 + frames / 300)[:, None, None] + frames[:, None, None] * [0.01, 0]
    assert len(count(filmed(points))) == pytest.approx(
        12, abs=int(count is as_if_live and damage == "frames")
    )


@both_ways
@pytest.mark.parametrize("spoilt", [[0], [3], [2, 3]])
def test_a_repetition_counts_though_the_estimator_slips_in_it(spoilt, count):
    points, spans = workout(20, *[("left", 40)] * 7, 30)
    for start, _ in (spans[index] for index in spoilt):
        points[start + 20 :, 13:] += np.random.default_rng(start).normal(0, 0.5, (4, 2))
    assert_found(count(filmed(points)), spans)


@both_ways
def test_a_slip_or_a_twitch_in_a_pause_is_no_repetition(count):
    points, spans = workout(20, *[("left", 40)] * 3, 120, *[("left", 40)] * 3, 30)
    points[160:200] += perform("left", 0.2 * pulse(40)) - BODY
    points[180:, 13:] += np.random.default_rng(0).normal(0, 0.5, (4, 2))
    assert_found(count(filmed(points)), spans)


def test_a_movement_along_z_counts_in_any_units_and_with_no_layout():
    points, spans = workout(20, *[("squat", 40)] * 3, 20)
    solid = np.concatenate([0 * points + BODY, (points - BODY)[..., 1:] + 3], axis=-1)[:, 3:]
    for units in (1, 1000):
        assert_found(find_repetitions(solid * units), spans)


def test_a_face_mesh_does_not_outweigh_the_body():
    points, spans = workout(20, *[("left", 40)] * 3, 20)
    whole = np.concatenate([points, points[:, :1] + np.random.default_rng(0).normal(0, 0.03, (116, 2))], 1)
    assert_found(find_repetitions(filmed(whole), layout="wholebody133"), spans)


def test_doubtful_joints_are_passed_over():
    points = filmed(workout(*[("left", 40)] * 3)[0])
    for confidence, expected in [(0.9, 3), (0.05, 0)]:
        scores = np.full((*points.shape[:2], 1), 0.9)
        scores[:, [7, 9]] = confidence
        assert len(find_repetitions(np.concatenate([points, scores], -1), scored=True)) == expected


def test_the_distance_tells_a_shallow_repetition():
    found = in_a_file(filmed(workout(*WORKOUTS["some shallow"])[0], jitter=0.3))
    expected = np.array([1, 1, 0.5, 1, 0.6, 1]) * 0.4 / np.hypot(0.48, 1.6)
    assert [one.distance for one in found] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("frames", [1, 2, 5, 11])
def test_a_few_frames_hold_none(frames):
    assert in_a_file(filmed(workout(frames)[0])) == as_if_live(filmed(workout(frames)[0])) == []


def test_pieces_of_any_length_agree():
    points = filmed(workout(20, *SQUATS, 30, *[("jack", 25)] * 3, 30)[0], jitter=8)
    points[:7] = points[100:108] = np.nan
    counter = RepetitionCounter(layout="coco17")
    pushed = [one for pose in points for one in counter.push(pose)] + counter.close()
    assert len(pushed) == 9
    assert [(one.start, one.end, one.frame) for one in pushed] == [
        (one.start, one.end, one.frame) for one in as_if_live(points)
    ]


def test_a_lost_frame_repeats_the_one_before_in_pieces_of_any_length():
    points = filmed(workout(("squat", 40))[0], jitter=8)
    points[20:24] = np.nan
    means = []
    for pieces in (1, len(points)):
        postures = Postures(points[0], None)
        for piece in np.split(points, pieces):
            postures.add(piece, fps=30, keep=len(points))
        frames = np.arange(len(points))
        means.append(np.column_stack([postures.means(frames), postures.jitter(frames[:-1], frames[1:])]))
    np.testing.assert_allclose(*means, atol=1e-5)


def test_memory_does_not_grow():
    finder, sizes = RepetitionFinder(None, 10, live=True), []
    minute = filmed(workout(*[("squat", 20)] * 20, 200)[0], jitter=6)
    for _ in range(24):
        finder.add(minute)
        sizes.append(len(pickle.dumps(finder)))
    assert finder.count == 24 * 20
    assert max(sizes[12:]) < 1.1 * max(sizes[:12])
