from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from astm_fast.data import Clip, NobodyError
from astm_fast.data.pipeline.model_input import preprocess
from astm_fast.data.pipeline.preprocessing import RepairedClip, repair_clip
from astm_fast.inference import Recognizer
from astm_fast.inference.segments import Rules
from tests.inference.tiny import CLASSES, body, checkpoint, decode, recording, sure

RECORDING = recording()
LONG = np.concatenate([recording(seed) for seed in (0, 4, 8)])


def spans(actions):
    return [(it.start, it.end, it.label) for it in actions]


def starts_of(frames, window, hop):
    return sorted({*range(0, frames - window, hop), frames - window})


def assert_decodes_to(found, votes, model, shortest, bridge):
    expected = decode(votes / votes.sum(1, keepdims=True), model.classes, Rules(shortest, bridge))
    assert len(expected) > 1
    assert spans(found) == spans(expected)
    assert [it.confidence for it in found] == pytest.approx([it.confidence for it in expected], abs=2e-3)


@pytest.mark.parametrize(("window", "hop", "version", "least"), [(8, 2, 2, 7 / 15), (16, 8, 1, 0.65)])
def test_windows_of_three_lengths_vote_with_a_model_of_clips(of_clips, window, hop, version, least):
    preprocessing = replace(of_clips.preprocessing, repair_version=version)
    of_clips = Recognizer(replace(of_clips.checkpoint, preprocessing=preprocessing))
    votes = np.zeros((60, len(CLASSES) + 1))
    for length in (window // 2, window, 2 * window):
        for start in starts_of(60, length, length * hop // window):
            evidence = np.append(of_clips.predict(RECORDING[start : start + length]).probabilities, least)
            votes[start : start + length] += np.hanning(length + 2)[1:-1, None] * evidence**4
    assert_decodes_to(
        of_clips.timeline(RECORDING, window, hop), votes, of_clips, window // 4, window // 4 - 1
    )


@pytest.mark.parametrize("version", [1, 2])
@settings(max_examples=4, derandomize=True, deadline=None, database=None)
@given(st.integers(8, 24), st.integers(5, 8))
def test_overlapping_windows_are_blended_with_a_model_of_frames(of_frames, version, window, hop):
    """Version 1 repairs each window alone. Version 2 repairs as training does, across the windows' edges."""
    preprocessing = replace(of_frames.preprocessing, repair="gaps", repair_version=version)
    run = replace(
        of_frames.checkpoint, temperature=20.0, preprocessing=preprocessing
    )  # sure answers would tie
    of_frames, votes = Recognizer(run), np.zeros((len(LONG), len(CLASSES)))
    points = LONG.copy()
    points[3:-3:7] = np.nan
    whole = repair_clip(Clip(points[None], run.layout), run.layout, preprocessing).points
    for start in starts_of(len(LONG), window, hop):
        frames = slice(start, start + window)
        clip = Clip(points[None, frames], run.layout) if version == 1 else RepairedClip(whole[:, frames], ())
        x = preprocess([clip], run.layout, run.preprocessing, run.members[0].streams)
        by_step = run.fuse([run.members[0].model(x)]).softmax(1)
        by_frame = torch.nn.functional.interpolate(by_step, window, mode="linear", align_corners=True)
        smooth = torch.nn.functional.avg_pool1d(by_frame, 3, 1, 1, count_include_pad=False)[0].T.numpy()
        votes[start : start + window] += np.hanning(window + 2)[1:-1, None] * smooth
    assert_decodes_to(of_frames.timeline(points, window, hop), votes, of_frames, 2, 1)


def test_the_background_is_no_class(of_frames):
    assert of_frames.classes == CLASSES[:-1]
    prediction = of_frames.predict(body(15))
    assert prediction.probabilities.shape == (4,)
    assert prediction.probabilities.sum() == pytest.approx(1)
    with pytest.raises(ValueError, match="crops are for"):
        of_frames.predict(body(15), crops=2)


def test_a_model_of_frames_refuses_a_clip_that_is_doubtful_throughout(of_frames):
    points = np.concatenate([body(), np.full((20, 20, 1), 0.01, np.float32)], axis=-1)
    with pytest.raises(NobodyError, match="confidence"):
        list(of_frames.classify([Clip(points[None], of_frames.layout, scored=True)]))


def test_a_model_that_is_sure_of_nothing_finds_nothing(of_clips):
    assert Recognizer(replace(of_clips.checkpoint, temperature=1e3)).timeline(RECORDING) == []


def numbered(path, numbers, points, layout):
    header = ",".join(["frame", *(f"{joint}_{axis}" for joint in layout.joints for axis in "xyz")])
    np.savetxt(path, np.c_[numbers, points.reshape(len(points), -1)], "%.9g", ",", header=header, comments="")
    return path


@pytest.mark.parametrize("first", [0, 1])
def test_frames_are_the_files_own(either, first, tmp_path):
    edges = np.arange(0, 305, 5).clip(first)
    expected = [(edges[start], edges[end], label) for start, end, label in spans(either.timeline(RECORDING))]
    assert len(expected) > 1
    assert (
        spans(either.timeline(numbered(tmp_path / "a.csv", edges[:-1], RECORDING, either.layout))) == expected
    )


def test_unevenly_kept_frames_span_the_file(of_clips, tmp_path):
    numbers = 100 + (np.arange(61) * 10 / 3).round()
    found = of_clips.timeline(numbered(tmp_path / "a.csv", numbers, body(61, pace=0.01), of_clips.layout))
    assert (found[0].start, found[-1].end) == (100, 301)


def test_unevenly_kept_frames_keep_their_numbers(either, tmp_path):
    numbers = (np.arange(60) * 10 / 3).round().astype(int)
    video = np.full((numbers[-1] + 1, *RECORDING.shape[1:]), np.nan, np.float32)
    video[numbers] = RECORDING
    expected = [
        (100 + start, 100 + end, label) for start, end, label in spans(either.timeline(video, fps=33))
    ]
    path = numbered(tmp_path / "a.csv", 100 + numbers, RECORDING, either.layout)
    assert len(expected) > 1 and spans(either.timeline(path, fps=33)) == expected


def test_seconds_come_from_the_recording_or_else_from_the_run(either):
    def seconds(actions):
        return [edge for it in actions for edge in (it.start_seconds, it.end_seconds)]

    found = either.timeline(RECORDING)
    assert seconds(found) == [edge / 10 for it in found for edge in (it.start, it.end)]
    stamped = Clip(RECORDING[None], either.layout, times=7 + np.arange(60) / 10, fps=10.0)
    assert seconds(either.timeline(stamped)) == pytest.approx([7 + it for it in seconds(found)])
    assert set(seconds(Recognizer(replace(either.checkpoint, frame_rate=None)).timeline(RECORDING))) == {None}


def test_another_frame_rate_scales_the_windows(of_clips, of_frames):
    assert spans(of_clips.timeline(LONG, fps=20)) == spans(of_clips.timeline(LONG, window=24))
    framing = replace(of_frames.checkpoint.framing, window=32, shortest=4, bridge=2, smoothing=6)
    doubled = Recognizer(replace(of_frames.checkpoint, framing=framing))
    for source in (LONG, Clip(LONG[None], of_frames.layout, fps=5.0)):
        assert spans(of_frames.timeline(source, fps=20)) == spans(doubled.timeline(LONG))
    assert spans(doubled.timeline(LONG)) != spans(of_frames.timeline(LONG))


def _frames(segments, person):
    return {t for it in segments if it.person == person for t in range(it.start, it.end)}


def test_empty_stretches_and_glimpses_get_no_label():
    people = np.stack([body(60), body(60, seed=7) + 5])
    people[0, 5:8] = people[0, 20:30] = people[0, 31:45] = people[1, :40] = 0
    apart = Recognizer(replace(checkpoint(), temperature=1e-4)).timeline(people)  # sure of every window
    assert _frames(apart, 0) == {*range(20), *range(45, 60)}
    assert _frames(apart, 1) == set(range(40, 60))
    two_slots = Recognizer(sure(checkpoint(num_person=2)))
    assert {it.person for it in two_slots.timeline(people)} == {None}
    assert _frames(two_slots.timeline(people), None) <= {*range(20), *range(40, 60)}
    assert {it.person for it in two_slots.timeline(people, together=False)} == {0, 1}


def test_people_who_share_a_slot_keep_their_ids_and_their_own_actions(of_clips):
    ids = np.array([["Ann"] * 30 + ["Bo"] * 30], object)
    found = of_clips.timeline(Clip(body(60)[None], of_clips.layout, person_ids=ids))
    assert [(it.start, it.end, it.person_id) for it in found] == [(0, 30, "Ann"), (30, 60, "Bo")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 4, "hop": 5}, "would skip"),
        ({"fps": -1}, "fps"),
        ({"fps": "30"}, "fps"),
        ({"fps": 1e9}, "window"),
    ],
)
def test_bad_options(either, options, message):
    with pytest.raises(ValueError, match=message):
        either.timeline(RECORDING, **options)


def test_a_stretch_is_labelled_amid_the_frames_around_it(of_phases):
    task, score, clip = of_phases.task, of_phases.engine.probabilities, of_phases.read(LONG)
    sliding, total = task.sliding(), 0
    for start in (32, 40, 48):  # windows of 16 frames, from half a one before the stretch to half a one after
        window = sliding.ending_at(start + 16, 32, 64)
        (vote,) = task.vote(score, [(window, clip.points[:, window.context])], sliding)
        total += vote.scores[max(40 - start, 0) : 56 - start].sum(0)
    (answer,) = task.classify_spans(score, clip, [range(40, 56)])
    assert answer.familiarity == pytest.approx(1 - total[-1] / total.sum(), abs=1e-5)
    assert answer.probabilities == pytest.approx(total[:-1].reshape(4, 3).sum(1) / total[:-1].sum(), abs=1e-5)


@pytest.mark.parametrize("batch_size", [1, 40, 128])
def test_the_size_of_a_devices_batches_does_not_move_an_action(either, batch_size, monkeypatch):
    points = np.concatenate([recording(seed) for seed in range(0, 40, 4)])
    expected = spans(either.timeline(points))
    monkeypatch.setattr(either.engine, "batch_size", batch_size)
    assert spans(either.timeline(points)) == expected and len(expected) > 5
