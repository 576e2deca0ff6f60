"""From rows of annotations, or a label on each frame, to the actions of a recording."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from astm_fast.data.actions import Action, is_background
from astm_fast.data.classes import class_key
from astm_fast.data.clip import Clip
from astm_fast.data.readers.annotations import NAME_THE_UNIT, Annotation
from astm_fast.data.rows import at_rate

# These numbers are judgements, which lean to asking. Whole numbers are frames only if, read as seconds, at
# least this share of a table's actions would end later than this many times their recording's length.
_TELLING_SHARE, _FAR_TOO_LATE = 1 / 4, 2
# For that test, a recording that states no rate has this one, which is slow, so that it lasts long.
_SLOW_RATE = 10
_SHOWN_PEOPLE = 20
# Video decoders disagree on a few last frames. That they differ by no more than this share is a judgement.
_LENGTH_TOLERANCE = 0.01

# One person's slot in each of their frames, and those frames, rising.
_Places = tuple[np.ndarray, np.ndarray]


class Row(NamedTuple):
    """An annotation, and the file that it is a row of."""

    table: Path
    annotation: Annotation

    def __str__(self) -> str:
        return f"{self.table}: {self.annotation.place}"


class Subject(NamedTuple):
    """A whole recording, or the visit of one `person` in it, with actions in its own frame indices."""

    clip: Clip
    person: str | None
    actions: list[Action]


def with_rate(clip: Clip, fps: float | None) -> Clip:
    """A recording that states no rate takes the one that its annotations state for its video."""
    if clip.fps or not fps or not 0 < fps < np.inf:
        return clip
    return replace(clip, **at_rate(fps, clip.frame_numbers, clip.points.shape[1]))


def longest_seconds(clip: Clip) -> float:
    """When the recording ends or, if it states no rate, when it might at the latest."""
    frames = clip.points.shape[1]
    return float(clip.seconds(frames) or clip.frame_number(frames) / _SLOW_RATE)


def check_unit(rows: Mapping[str, Sequence[Row]], seconds: Mapping[str, float]) -> None:
    """Refuse whole numbers that would fit as seconds too. Both arguments are by the id of a recording."""
    too_late = defaultdict(list)
    for recording, length in seconds.items():
        for table, annotation in rows.get(recording, ()):
            if annotation.unit == "unstated" and annotation.end:
                too_late[table].append(annotation.end > _FAR_TOO_LATE * length)
    for table, flags in too_late.items():
        if np.mean(flags) < _TELLING_SHARE:
            raise ValueError(
                f"{table}: start and end are so small that they could be frames or seconds; {NAME_THE_UNIT}"
            )


def subjects_of_rows(clip: Clip, rows: Sequence[Row], notes: list[str]) -> list[Subject]:
    """Errors name the row. `notes` gains a line for each action that had to be cut."""
    clip = with_rate(clip, rows[0].annotation.fps)
    by_index = rows[-1].annotation.unit == "rows" and _has_line_for_each_frame(clip, rows[-1])
    actions = {row: _action(clip, row, by_index, notes) for row in rows if row.annotation.label}
    named = {row.annotation.person: row for row in rows if row.annotation.person}
    people = _people(clip)
    if not named or len(named) == len(people) == 1:  # a person's name need not be the file's id for them
        return [Subject(clip, None, _merged(actions))]
    for person, row in named.items():
        if person not in people:
            others = ", ".join(list(people)[:_SHOWN_PEOPLE])
            raise ValueError(f"{row}: its recording has no person {person!r}, only {others}")
    own: dict[str, dict[Row, Action]] = defaultdict(dict)
    for row, action in actions.items():
        own[row.annotation.person][row] = action
    return [_visit(clip, person, places, _merged(own[""] | own[person])) for person, places in people.items()]


def subjects_of_labels(clip: Clip) -> list[Subject]:
    """Each run of one label is an action. People are taken apart if they ever have different labels."""
    labels = clip.frame_labels
    if labels is None:
        raise ValueError("it has no label column, as the other recordings do")
    seen = (~np.isnan(clip.points[..., 0])).any(axis=2) | (labels != "")
    shared = labels[seen.argmax(axis=0), np.arange(labels.shape[1])]
    if ((labels == shared) | ~seen).all():
        frames = np.flatnonzero(seen.any(axis=0))
        return [Subject(clip, None, list(_runs(shared[frames], frames)))]
    return [
        _visit(clip, person, places, list(_runs(labels[places], places[1])))
        for person, places in _people(clip, labels != "").items()
    ]


def _runs(labels: np.ndarray, frames: np.ndarray) -> Iterator[Action]:
    """From the label of each of `frames`. A dropped frame has no label, and does not divide an action."""
    keys = np.array([class_key(label) for label in labels], object)
    for run in np.split(np.arange(len(frames)), np.flatnonzero(keys[1:] != keys[:-1]) + 1):
        if len(run) and not is_background(labels[run[0]]):
            yield Action(int(frames[run[0]]), int(frames[run[-1]]) + 1, labels[run[0]])


def _has_line_for_each_frame(clip: Clip, whole: Row) -> bool:
    """Whether the lines that `whole` spans are the recording's frames, or else those of its video."""
    lines, frames = int(whole.annotation.end or 0), clip.points.shape[1]
    slack = 0 if clip.inserted_frames else max(_LENGTH_TOLERANCE * frames, 1)
    if min(abs(lines - frames), abs(lines - clip.frame_number(frames))) > slack:
        raise ValueError(
            f"{whole.table}: it labels {lines:,} frames, and its recording has {frames:,}; "
            "it needs a line for each, or give the actions in seconds"
        )
    return abs(lines - frames) <= slack


def _action(clip: Clip, row: Row, by_index: bool, notes: list[str]) -> Action:
    """The row's frames, cut to those that the recording has."""
    annotation, frames = row.annotation, clip.points.shape[1]
    times = np.array([annotation.start, annotation.end], np.float64)
    if by_index:
        first, last, (start, end) = 0, annotation.end or 0, times.clip(max=frames)
        extent = f"{frames} frames"
    elif annotation.unit != "seconds":
        if clip.inserted_frames:
            raise ValueError(
                f"{row}: its recording has no frame numbers, and its stamps skip {clip.inserted_frames:,} "
                "frames, so a frame could mean its row or its place in the video; give the recording a "
                "frame column, or annotate in start_seconds and end_seconds"
            )
        first, last = clip.frame_number(0), clip.frame_number(frames)
        start, end = clip.frame_index(times)
        extent = f"frames {first} to {last - 1}"
    elif clip.fps:
        first, last = clip.seconds(0), clip.seconds(frames)
        start, end = _nearest_frames(clip, times)
        extent = f"{first:.2f} to {last:.2f} s"
    else:
        raise ValueError(
            f"{row}: the times are in seconds, and its recording states no frame rate; give --fps, "
            "or, if it has time stamps, their unit in their name, as in `seconds` or `time_ms`"
        )
    if times[0] >= last or times[1] <= first:
        advice = f"; if the times are in another unit, {NAME_THE_UNIT}"
        raise ValueError(f"{row}: the action lies outside its recording, which has {extent}{advice}")
    a_frame = (last - first) / frames
    if times[0] < first - a_frame or times[1] > last + a_frame:
        notes.append(f"{row}: the action is cut to its recording, which has {extent}")
    start = min(int(start), frames - 1)
    return Action(start, max(int(end), start + 1), annotation.label)


def _nearest_frames(clip: Clip, seconds: np.ndarray) -> np.ndarray:
    assert clip.fps
    if clip.times is None:
        return np.round(seconds * clip.fps).clip(0, clip.points.shape[1])
    return np.searchsorted(clip.times, seconds - 0.5 / clip.fps)


def _merged(actions: dict[Row, Action]) -> list[Action]:
    """By their start. Those of one class that overlap are one action."""
    merged: list[Action] = []
    latest: dict[str, int] = {}
    spans: dict[tuple[int, int], Row] = {}
    for row, action in sorted(actions.items(), key=lambda item: item[1]):
        if is_background(action.label):
            continue
        key, twin = class_key(action.label), spans.setdefault((action.start, action.end), row)
        if class_key(twin.annotation.label) != key:
            raise ValueError(
                f"{row}: {twin.annotation.place} gives the same frames another label, and a frame has "
                "one class; if they are different people's, add a person column"
            )
        if key in latest and action.start < (earlier := merged[latest[key]]).end:
            merged[latest[key]] = earlier._replace(end=max(earlier.end, action.end))
        else:
            latest[key] = len(merged)
            merged.append(action)
    return merged


def _people(clip: Clip, labelled: np.ndarray | bool = False) -> dict[str, _Places]:
    """Where each person who is ever seen is, or is `labelled`, by their id or else their index from 0."""
    seen = (~np.isnan(clip.points[..., 0])).any(axis=2)
    frames, slots = np.nonzero((seen | labelled).T)
    ids = slots.astype(str) if clip.person_ids is None else clip.person_ids[slots, frames]
    rows = defaultdict(list)
    for row, person in enumerate(ids.tolist()):
        rows[person].append(row)
    people = {person: (slots[own], frames[own]) for person, own in rows.items() if person}
    by_slot = sorted(people, key=lambda person: people[person][0][0])
    return {person: people[person] for person in by_slot if seen[people[person]].any()}


def _visit(clip: Clip, person: str, places: _Places, actions: list[Action]) -> Subject:
    """One person, from their first frame or action to their last."""
    start = min([int(places[1][0]), *(action.start for action in actions)])
    end = max([int(places[1][-1]) + 1, *(action.end for action in actions)])
    frames = np.arange(start, end)
    points = np.full((1, len(frames), *clip.points.shape[2:]), np.nan, np.float32)
    points[0, places[1] - start] = clip.points[places]
    visit = replace(
        clip,
        points=points,
        frame_numbers=clip.frame_number(frames),
        times=clip.seconds(frames),
        person_ids=None,
        frame_labels=None,
    )
    return Subject(
        visit, person, [Action(first - start, last - start, label) for first, last, label in actions]
    )
