"""All that a Recognizer says about a recording, in JSON's types. This file needs only the runtime.

As a script, with a run and a recording's .npy file, it prints that.
"""

import json
import sys
import warnings
from dataclasses import asdict

import numpy as np
import pytest

from astm_fast import Recognizer

CLIP_FRAMES = 40
TOLERANCE = 1e-4


def damaged_clips(recording):
    """The start of `recording` (T, V, 3), whole and with each kind of damage that the repair knows."""
    rng, clip = np.random.default_rng(0), recording[:CLIP_FRAMES]
    dropped, zeros, gap, limb, spike = (clip.copy() for _ in range(5))
    dropped[rng.random(clip.shape[:2]) < 0.2] = np.nan
    zeros[rng.random(clip.shape[:2]) < 0.2] = 0
    gap[10:18] = np.nan
    limb[:, 5:8] = np.nan
    spike[20, 3] += 50
    return {
        "whole": clip,
        "dropped joints": dropped,
        "joints at zero": zeros,
        "lost frames": gap,
        "a limb never seen": limb,
        "a spike": spike,
        "padded": np.concatenate([clip, np.zeros_like(clip)]),
        "one frame": clip[:1],
        "upside down": clip * np.float32([1, -1, 1]),
        "noise": rng.normal(size=clip.shape).astype(np.float32),
        "two people": np.stack([clip, recording[-CLIP_FRAMES:] + 2]),
    }


def answers(recognizer, recording):
    clips, gappy = damaged_clips(recording), recording.copy()
    gappy[np.random.default_rng(0).random(recording.shape[:2]) < 0.05] = np.nan
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*more people than the model has slots")
        return {
            "predict": {name: described(recognizer.predict(clip)) for name, clip in clips.items()},
            "batch": list(map(described, recognizer.predict_batch(clips.values()))),
            "embed": [recognizer.embed(clips[name]).tolist() for name in ("whole", "dropped joints")],
            "timeline": list(map(asdict, recognizer.timeline(gappy))),
            **streamed(recognizer.stream(unknown=True), gappy),
        }


def described(prediction):
    fields = {name: getattr(prediction, name) for name in ("label", "known", "familiarity")}
    return fields | {"probabilities": prediction.probabilities.tolist()}


def streamed(stream, recording):
    live, events = [], []
    for number, frame in enumerate(recording):
        people = stream.push(frame)
        events += stream.events
        if number % CLIP_FRAMES == 0:
            live += map(described, people.values())
    return {"live": live, "events": list(map(asdict, [*events, *stream.close()]))}


def assert_same_answers(found, expected):
    """Real numbers agree to the tolerance. Labels, frames, and the order and number of all else are equal."""
    assert expected["timeline"] and expected["events"] and expected["live"], "the run finds too little"
    assert dict(leaves(found)) == pytest.approx(dict(leaves(expected)), abs=TOLERANCE)


def leaves(value, path=""):
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(item, f"{path}/{key}")


if __name__ == "__main__":
    print(json.dumps(answers(Recognizer.load(sys.argv[1]), np.load(sys.argv[2]))))
