"""A stream's news of actions that start and end."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest

from astm_fast.inference import Recognizer
from astm_fast.inference.json_lines import follow
from tests.inference.tiny import assert_same, body, checkpoint, frame_checkpoint, recording


def events_of(stream, frames, ids=None):
    events = []
    for frame in frames:
        stream.push(frame, ids)
        assert all(event.frame == stream.frames - 1 for event in stream.events)
        events += stream.events
    return events + stream.close()


def comings_and_goings():
    people = np.stack([np.concatenate([recording(seed), recording(seed + 4)]) for seed in (0, 9)])
    people[0, 20:23] = people[0, 50:58] = people[1, :11] = people[1, 60:90] = people[1, 112:] = np.nan
    return people


def test_with_a_long_delay_the_events_are_the_timeline(either):
    people = comings_and_goings()
    events = events_of(either.stream(hop=4, delay=24), people.swapaxes(0, 1), [0, 1])
    ended = sorted((it for it in events if it.kind == "ended"), key=lambda it: (it.start, it.person))
    timeline = either.timeline(people, hop=4)
    fields = ("start", "end", "label", "person", "start_seconds", "end_seconds")
    assert len(timeline) > 4
    if either.checkpoint.has_phases:  # its decoder looks further ahead in a file
        same = {(e.start, e.end, e.label) for e in ended} & {(s.start, s.end, s.label) for s in timeline}
        assert len(same) >= 0.75 * max(len(ended), len(timeline))
        return
    assert [[getattr(it, key) for key in fields] for it in ended] == [
        [getattr(it, key) for key in fields] for it in timeline
    ]
    assert [it.confidence for it in ended] == pytest.approx([it.confidence for it in timeline], abs=1e-3)


def test_each_action_starts_once_and_soon_ends(either):
    stream = either.stream()
    events = events_of(stream, comings_and_goings().swapaxes(0, 1), ["Ann", "Bo"])
    for person in ("Ann", "Bo"):
        own = [it for it in events if it.person == person]
        assert own and [it.kind for it in own] == ["started", "ended"] * (len(own) // 2)
        for started, ended in zip(own[::2], own[1::2], strict=True):
            assert (started.label, started.start, started.end) == (ended.label, ended.start, None)
            assert 0 <= ended.frame + 1 - ended.end <= stream.window
    assert stream.actions == {} and stream.close() == []


@pytest.mark.parametrize(("version", "seconds"), [(2, 5), (1, 60)])
def test_a_run_of_long_clips_does_not_wait_for_one_unless_it_is_old(of_clips, version, seconds):
    preprocessing = replace(of_clips.preprocessing, repair_version=version)
    model = Recognizer(replace(of_clips.checkpoint, typical_frames=600, preprocessing=preprocessing))
    stream = model.stream()
    assert (stream.window, model.task.sliding().window) == (10 * seconds, 600)
    if version > 1:
        poses = body(51)
        *_, last = (stream.push(pose) for pose in poses)
        looped = np.pad(poses[:50], [(550, 0), (0, 0), (0, 0)], "reflect")
        assert_same(last[0].raw, model.predict(looped), 1e-3)
        assert stream.actions[0].start == 0


def test_actions_lists_what_goes_on(of_clips):
    stream = of_clips.stream()
    for pose in body(30):
        stream.push(pose)
    assert [(person, it.kind, it.start) for person, it in stream.actions.items()] == [(0, "started", 0)]
    assert [(it.kind, it.end) for it in events_of(stream, [None] * 7)] == [("ended", 30)]


def test_a_model_of_scenes_reports_the_scene():
    model, people = Recognizer(frame_checkpoint(num_person=2)), comings_and_goings().swapaxes(0, 1)[:60]
    assert {it.person for it in events_of(model.stream(), people, [0, 1])} == {None}
    assert {it.person for it in events_of(model.stream(together=False), people, [0, 1])} == {0, 1}


@pytest.mark.parametrize(
    ("key", "step", "fps"), [("time", 0.05, None), ("timestamp", 50, None), ("frame", 3, 60)]
)
def test_a_stream_learns_its_rate_from_its_lines(of_frames, key, step, fps):
    poses = recording().tolist()
    lines = [json.dumps({key: 9000 + t * step, "keypoints": pose}).encode() for t, pose in enumerate(poses)]
    stream = of_frames.stream(fps=fps)
    events = [event for _ in follow(stream, lines, fps) for event in stream.events] + stream.close()
    assert stream.window == 32
    assert events[-1].end_seconds == pytest.approx(events[-1].end / 20)


def test_an_action_does_not_last_through_a_pause_in_the_times(of_clips):
    stream, events = of_clips.stream(), []
    for t, pose in enumerate([*body(30), *body(30)]):
        stream.push(pose, seconds=t / 10 + 60 * (t >= 30))
        events += stream.events
    first, second = (it for it in events + stream.close() if it.kind == "ended")
    assert (first.start, first.end, first.frame, second.start, second.end) == (0, 30, 30, 30, 60)
    assert [first.end_seconds, second.start_seconds, second.end_seconds] == pytest.approx([3, 63, 66])


def test_a_stall_is_not_a_frame_rate(of_frames):
    stream = of_frames.stream()
    for t, pose in enumerate(body(24)):
        stream.push(pose, seconds=t / 10 + 60 * (t > 3))
        assert stream.window == 16
    with pytest.raises(ValueError, match="frame 24: seconds must"):
        stream.push(None, seconds=np.nan)


def test_state_stays_the_same_size_while_ids_change(either):
    stream, poses, sizes = either.stream(8, 4), np.stack([body(1, seed=i)[0] for i in range(3)]), []
    for frame in range(520):  # until all counters take two bytes, and the clock is full
        stream.push(None, seconds=frame / 10)
    for frame in range(520, 760):
        stream.push(poses, [frame, f"slow {frame // 10}", "stays"], frame / 10)
        if frame in (559, 759):
            sizes.append(len(pickle.dumps({**vars(stream), "recognizer": None})))
    assert sizes[1] <= sizes[0] + 128


def last_end(model, key, stamps):
    poses = body(len(stamps)).tolist()
    lines = [json.dumps({key: t, "keypoints": pose}).encode() for t, pose in zip(stamps, poses, strict=True)]
    stream = model.stream()
    for _ in follow(stream, lines):
        pass
    return stream.close()[-1].end_seconds


@pytest.mark.parametrize("waits", [[0], [0, 40, 90, 120]])
def test_waits_among_the_first_lines_do_not_make_seconds_milliseconds(of_clips, waits):
    stamps = [*waits, *(160 + t / 10 for t in range(30))]
    assert last_end(of_clips, "time", stamps) == pytest.approx(163, abs=0.1)


def test_a_unit_of_time_that_is_open_is_asked_for(of_clips):
    with pytest.raises(ValueError, match=r"`time` steps by 1, .* name it `seconds`"):
        last_end(of_clips, "time", range(130))
    assert last_end(of_clips, "seconds", range(30)) == pytest.approx(30)


def test_a_scene_keeps_someone_who_has_left_for_as_long_as_its_windows_show_them():
    model = Recognizer(replace(checkpoint(num_person=2), temperature=0.1))
    points = np.stack([recording(), recording(seed=7) + 4])
    points[1, 40:] = np.nan
    events = events_of(model.stream(hop=3, delay=24), points.swapaxes(0, 1), [0, 1])
    found = [event for event in events if event.kind == "ended"]
    expected = model.timeline(points, hop=3)
    assert expected
    assert [(e.start, e.end, e.label) for e in found] == [(s.start, s.end, s.label) for s in expected]
    assert [e.confidence for e in found] == pytest.approx([s.confidence for s in expected], abs=1e-5)
