from itertools import groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from astm_fast.data import Clip
from tests.inference.tiny import CLASSES, body

RECORDING = np.concatenate(
    [body(15, seed=seed, pace=pace) for seed, pace in enumerate([0.02, 0.9, 0.05, 0.4])]
)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(st.integers(4, 16), st.integers(1, 4))
def test_each_frame_takes_the_mean_of_its_windows(one_slot, window, hop):
    starts = sorted({*range(0, 60 - window, hop), 60 - window})
    scores = {start: one_slot.predict(RECORDING[start : start + window]).probabilities for start in starts}
    votes = np.array([np.mean([scores[s] for s in starts if s <= t < s + window], 0) for t in range(60)])
    runs = [(label, list(frames)) for label, frames in groupby(range(60), lambda t: votes[t].argmax())]
    segments = one_slot.timeline(RECORDING, window, hop)
    assert len(runs) > 1
    assert [(it.start, it.end, it.label) for it in segments] == [
        (t[0], t[-1] + 1, CLASSES[c]) for c, t in runs
    ]
    assert [it.confidence for it in segments] == pytest.approx(
        [votes[t, c].mean() for c, t in runs], abs=1e-5
    )


def test_a_short_recording_is_one_clip_in_the_files_frame_numbers(one_slot):
    (segment,) = one_slot.timeline(Clip(body(5)[None], one_slot.layout, frame_numbers=100 + 2 * np.arange(5)))
    whole = one_slot.predict(body(5))
    assert (segment.start, segment.end, segment.label) == (100, 110, whole.label)
    assert segment.confidence == pytest.approx(whole.confidence)


def _frames(segments, person):
    return [t for it in segments if it.person == person for t in range(it.start, it.end)]


def test_empty_stretches_and_glimpses_get_no_label(one_slot, two_slots):
    people = np.stack([RECORDING, body(60, seed=7) + 5])
    people[0, 5:8] = people[0, 20:30] = people[0, 31:45] = people[1, :40] = 0
    apart = one_slot.timeline(people)
    assert _frames(apart, 0) == [*range(20), *range(45, 60)]
    assert _frames(apart, 1) == list(range(40, 60))
    assert _frames(two_slots.timeline(people), None) == [*range(20), *range(40, 60)]
    assert _frames(two_slots.timeline(people, together=False), 1) == list(range(40, 60))


def test_a_hop_cannot_skip_frames(one_slot):
    with pytest.raises(ValueError, match="would skip"):
        one_slot.timeline(RECORDING, 4, 5)
