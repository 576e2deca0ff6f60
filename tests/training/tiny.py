"""Clips and settings small enough to train in a fraction of a second."""

import functools

import numpy as np
import torch
from safetensors.torch import load_file

import astm_fast
from astm_fast.data.synthetic import synthetic_clips, synthetic_recordings
from astm_fast.training import Run

TINY = {"widths": (8, 16), "frames": 6, "epochs": 2, "batch_size": 12, "device": "cpu", "validation": 0.1}
# Tests compare weights up to rounding, which AdamW magnifies where a gradient is almost 0.
TINY["optimizer"] = "sgd"
SMALL_WINDOWS = {"frames": 12, "streams": "joint+pose", "batch_size": 15, "validation": 0.3, "mirror": 0}
FOLDED = {"folds": "group", "group": r"p\d", "layout": "kinect20", "epochs": 1, "validation": None}


@functools.cache
def clips(seed=0):
    """Of each of eight classes, four training clips (one of which validates) and two test clips."""
    return synthetic_clips(seed, train=4, test=2)


@functools.cache
def recordings():
    return synthetic_recordings(train=3, test=1)


def train(out, data=None, **settings):
    return astm_fast.train(clips() if data is None else data, out, quiet=True, **TINY | settings)


def weights(run):
    return load_file(Run(run).checkpoint)


def curves(run):
    return [row | {"seconds": None} for row in Run(run).history()]


def write_folder(folder, store=None, names=None):
    """A class a folder, with no splits. `names` maps a clip's index to its file's stem."""
    store = store or clips()
    for i in range(len(store)):
        clip = store[i]
        (folder / clip.label).mkdir(parents=True, exist_ok=True)
        np.save(folder / clip.label / f"{names(i) if names else i}.npy", clip.points[0])
    return folder


def assert_same_weights(a, b, **tolerances):
    torch.testing.assert_close(weights(a), weights(b), **{"rtol": 0, "atol": 0} | tolerances)


@functools.cache
def few_clips():
    """Those of three classes."""
    return clips().subset(clips().labels < 3)


def write_people(folder):
    """`few_clips`, as two of each class by each of the people p0, p1 and p2."""
    return write_folder(folder, few_clips(), lambda i: f"p{i // 6}_{i % 6}")
