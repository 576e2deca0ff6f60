import json
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from astm_fast.data.detect import decide
from astm_fast.inference import Recognizer
from astm_fast.inference.json_lines import follow
from astm_fast.layouts import LAYOUTS
from tests.inference.tiny import assert_differs, assert_same, body, checkpoint, recognizer, sure


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 14), st.integers(1, 16))
def test_raw_scores_equal_predict(one_slot, window, hop):
    points, stream, buffer = body(30), one_slot.stream(window, hop), np.empty((20, 3), np.float32)
    points[::4, 7] = 0
    for frame, pose in enumerate(points, 1):
        buffer[:] = pose  # a camera loop reuses its array
        answer = stream.push(buffer)
        assert list(answer) == ([0] if frame >= window else [])
        if answer:
            end = frame - (frame - window) % hop
            assert (answer[0].start, answer[0].end) == (end - window, end)
            assert_same(answer[0].raw, one_slot.predict(points[end - window : end]))


def test_the_default_window_is_the_typical_length(one_slot):
    assert one_slot.stream().window == one_slot.typical_frames


def test_a_torso_joint_that_drops_out_is_missing_as_in_predict(one_slot):
    points, stream = body(12) - 3, one_slot.stream()
    points[4:7, 0] = 0
    assert_same([stream.push(pose) for pose in points][-1][0].raw, one_slot.predict(points))


def test_smoothing_is_a_running_mean(one_slot):
    stream = one_slot.stream(6, 6, smoothing=0.25)
    answers = [stream.push(pose, ["a"]) for pose in np.concatenate([body(6), body(6, seed=1)])]
    first, second = answers[5]["a"], answers[11]["a"]
    assert_differs(first.raw, second.raw)
    expected = 0.25 * first.raw.probabilities + 0.75 * second.raw.probabilities
    np.testing.assert_allclose(second.probabilities, expected, atol=1e-6)


@pytest.mark.parametrize("ids", [None, np.array([7, 3])])
def test_people_come_go_and_swap_places(one_slot, ids):
    people, stream = np.stack([body(40), body(40, seed=1) + 9]), one_slot.stream(8, 1)
    people[1, :5] = people[0, 20:22] = people[0, 30:] = np.nan
    names = [0, 1] if ids is None else ids.tolist()
    for t in range(40):
        order = [i for i in ((0, 1), (1, 0))[t % 2] if not np.isnan(people[i, t]).all()]
        answer = stream.push(people[order, t], None if ids is None else ids[order])
        ready = [i for i in order if t >= (7, 12)[i]]
        assert list(answer) == [names[i] for i in ready]
        for i in ready:
            assert_same(answer[names[i]].raw, one_slot.predict(people[i, t - 7 : t + 1]))


def test_someone_far_away_is_someone_else(one_slot):
    stream = one_slot.stream(4, 1)
    answers = [list(stream.push(pose)) for pose in np.concatenate([body(4), body(4) + 50])]
    assert answers == [[], [], [], [0], [], [], [], [1]]


def test_a_glimpse_after_a_gap_gets_no_answer(one_slot):
    stream, nobody = one_slot.stream(8, 1), [None, [], np.zeros((0, 20, 3)), np.zeros((20, 3))]
    assert [stream.push(pose) for pose in body(8)][-1]
    assert [stream.push(frame) for frame in [*nobody, None, None, None]] == [{}] * 7
    assert [list(stream.push(pose)) for pose in body(2)] == [[], [0]]


def test_together_is_one_clip_of_everyone(two_slots):
    people, stream = np.stack([body(20), body(20, seed=1) + 2]), two_slots.stream(8, 1, together=True)
    people[1, :10] = people[0, 16:] = np.nan
    for t in range(20):
        answer = stream.push(torch.from_numpy(people[:, t]), torch.tensor([4, 5]))
        assert list(answer) == ([] if t < 7 else [4] if t < 10 else [4, 5] if t < 16 else [5])
        for prediction in answer.values():
            assert_same(prediction.raw, two_slots.predict(people[:, t - 7 : t + 1]))


@pytest.mark.parametrize("scored", [False, True])
def test_odd_confidences_do_not_turn_a_stream_into_3d(scored):
    model, points = recognizer(layout="coco17", dims=2, scored=scored), body(12, 17, scored=True)
    stream, lost = model.stream(), points[0] * [1, 1, 0]
    assert stream.push(lost) == {}
    points[5], points[7, 3, 2] = lost, 1.5
    assert_same([stream.push(pose) for pose in points][-1][0].raw, model.predict(points, scored=True))


def test_another_skeleton(one_slot):
    points, stream = body(12, 25), one_slot.stream(layout="ntu25")
    assert_same([stream.push(pose) for pose in points][-1][0].raw, one_slot.predict(points, layout="ntu25"))


@pytest.mark.parametrize(
    ("points", "ids", "message"),
    [
        (body(2), [1], "a different track id for each of 2"),
        (body(2), [1, 1], "a different track id"),
        (body(1), 3, "must be a list"),
        (body(1, 17), None, "coco17"),
        (body(2)[None], None, "one frame's points"),
        (body(1) * np.inf, None, "infinite"),
        ("text", None, "real numbers"),
    ],
)
def test_a_bad_frame_changes_nothing(one_slot, points, ids, message):
    stream, good = one_slot.stream(4), body(4)
    for pose in good[:3]:
        stream.push(pose)
    with pytest.raises(ValueError, match=f"frame 3: .*{message}"):
        stream.push(points, ids)
    assert_same(stream.push(good[3])[0].raw, one_slot.predict(good))


@pytest.mark.parametrize("options", [{"window": 0}, {"window": 10**9}, {"hop": 1.5}, {"smoothing": 1}])
def test_bad_options(one_slot, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        one_slot.stream(**options)


def _named(pose):
    joints = zip(LAYOUTS["kinect20"].joints, pose, strict=True)
    return [{"id": i, "name": name, "x": x, "y": y, "z": z} for i, (name, (x, y, z)) in enumerate(joints)][
        ::-1
    ]


@pytest.mark.parametrize(
    ("form", "person"),
    [
        (lambda pose: pose, 0),
        (lambda pose: [pose], 0),
        (_named, 0),
        (lambda pose: {"keypoints": _named(pose)}, 0),
        (lambda pose: {"track_id": 5, "keypoints": pose}, 5),
        (lambda pose: {"people": [{"id": 1, "keypoints": []}, {"id": "Ann", "keypoints": pose}]}, "Ann"),
    ],
)
def test_json_lines(one_slot, form, person):
    lines = [b"[]\n", b"null\n", b'{"people": []}\n', b"\r\n"]
    lines += [json.dumps(form(pose)).encode() + b"\r\n" for pose in body(12).tolist()]
    answers = list(follow(one_slot.stream(), lines))
    assert answers[:-1] == [{}] * 14
    assert_same(answers[-1][person].raw, one_slot.predict(body(12)))


@pytest.mark.parametrize(
    "line",
    [
        b"{",
        b"7",
        b"\xff",
        b'"text"',
        b'{"people": 3}',
        b'{"limbs": []}',
        b"[" * 100_000,
        json.dumps(
            [{"id": 1, "keypoints": body(1)[0].tolist()}, {"keypoints": body(1)[0].tolist()}]
        ).encode(),
    ],
    ids=range(8),
)
def test_a_bad_line_is_named(one_slot, line):
    with pytest.raises(ValueError, match="line 2"):
        list(follow(one_slot.stream(), [b"[]\n", line]))


@pytest.mark.parametrize(("key", "period"), [("frame", 1), ("frame", 5), ("timestamp", 1 / 30)])
def test_frames_that_the_lines_pass_over_are_gaps(one_slot, key, period):
    points, kept = body(12), [0, 1, 2, 3, 5, 6, 9, 10, 11]
    lines = [json.dumps({key: t * period, "keypoints": points[t].tolist()}).encode() for t in kept]
    points[[4, 7, 8]] = np.nan
    assert_same(list(follow(one_slot.stream(), lines))[-1][0].raw, one_slot.predict(points))


def test_a_frame_of_very_low_confidence_is_a_gap_for_a_model_that_takes_none():
    model, points = recognizer(layout="coco17", dims=2), body(12, 17, scored=True)
    points[5:8, :, 2] = 0.01
    stream = model.stream()
    found = [stream.push(pose) for pose in points][-1][0].raw
    points[5:8] = np.nan
    assert_same(found, model.predict(points[..., :2]))


@pytest.mark.parametrize("takes_confidence", [False, True])
@pytest.mark.parametrize("scale", [1, 100])
def test_a_ghost_of_low_confidence_gets_no_answer(takes_confidence, scale):
    model = Recognizer(sure(checkpoint(scored=takes_confidence)))
    people = np.stack([body(12, channels=4, seed=seed) + 5 * seed for seed in range(2)])
    people[..., 3] = scale * np.array([0.9, 0.02])[:, None, None]
    stream = model.stream(12)
    assert [list(stream.push(people[:, frame])) for frame in range(12)][-1] == [0]
    assert [event.person for event in stream.close()][-1:] == [0]
    assert {segment.person for segment in model.timeline(people)} == {0}
    with pytest.raises(ValueError, match="no joint has a confidence of"):
        model.predict(people[1] / scale)


def test_people_who_cross_keep_their_numbers_even_if_only_one_is_seen_meanwhile(one_slot):
    stream, pose = one_slot.stream(8, 1), body(1)[0]
    for t in range(40):
        both = np.stack([pose + np.array([x, 0, 0]) for x in (0.05 * t, 2.05 - 0.05 * t)])
        answer = stream.push(both[:1] if 15 <= t < 23 or t == 39 else both[1:] if 23 <= t < 27 else both)
    assert list(answer) == [0]


def test_the_format_is_decided_once(one_slot, monkeypatch):
    decided = Mock(wraps=decide)
    for module in ("inference.people", "data.reading"):
        monkeypatch.setattr(f"astm_fast.{module}.decide", decided)
    stream = one_slot.stream(4, 1)
    assert [stream.push(frame) for frame in [None, *body(6), None, *body(6)]][-1]
    assert decided.call_count == 1
