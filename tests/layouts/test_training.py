"""Layouts with hands and faces, through repair, augmentation, the kernels and `train`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import astm_fast
from astm_fast.bindings.streams import STREAMS
from astm_fast.data import Clip, ClipStore, save_clip
from astm_fast.data.pipeline.augmentation import Augmentation
from astm_fast.data.pipeline.batches import Batcher
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.layouts import LAYOUTS, named_parts
from astm_fast.training import load_checkpoint
from tests.training.tiny import TINY


def clips(name):
    """Hands are lost in some frames, and in every other clip the left one is never seen."""
    layout, rng = LAYOUTS[name], np.random.default_rng(0)
    parts = named_parts(layout)
    for i in range(8):
        points = rng.uniform(0.2, 0.8, (1, 1, layout.num_joints, 3)) + rng.normal(0, 0.01, (1, 9, 1, 3))
        points[:, 3:5, parts["hands"]] = np.nan
        if i % 2:
            points[:, :, parts.get("left_hand", [])] = np.nan
        yield Clip(points.astype(np.float32), layout, name=str(i), label="ab"[i // 4])


@pytest.mark.parametrize("name", ["hand21", "hands42", "holistic75", "wholebody133"])
def test_the_kernel_augments_as_the_reference_does(name):
    store = ClipStore.from_clips(clips(name))
    preprocessing = replace(Preprocessing.for_store(store, np.arange(8)), frames=6)
    augmentation = Augmentation(mirror=0.5 if store.layout.pairs else 0, hide_legs=0.5, hide_face=0.5)
    streams = "+".join(stream for stream in STREAMS if stream not in ("bone6", "bone9"))  # acos is ill-posed
    batches = []
    for backend in ("cpu", "reference"):
        with astm_fast.use_backend(backend):
            batches.append(Batcher(store, preprocessing, streams, augmentation)(torch.arange(8)))
    assert batches[0].isfinite().all() and (batches[0].flatten(1).abs().amax(1) > 0).all()
    torch.testing.assert_close(*batches, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("joints", "layout", "said"),
    [
        (None, "holistic75", "Left out: face (468 joints) of holistic543; --joints all keeps it"),
        ("hands", "hands42", "Left out: body (33 joints) and face (468 joints) of holistic543\n"),
    ],
)
def test_a_run_on_parts_says_so_and_takes_whole_clips(tmp_path, capsys, joints, layout, said):
    for clip in clips("holistic543"):
        save_clip(tmp_path / "data" / clip.label / f"{clip.name}.npz", clip)
    with astm_fast.use_backend("cpu"):
        run = astm_fast.train(tmp_path / "data", tmp_path / "run", joints=joints, streams="joint", **TINY)
    assert said in capsys.readouterr().out
    assert load_checkpoint(run).layout == LAYOUTS[layout]
    assert np.isfinite(astm_fast.Recognizer.load(run).predict(clip).probabilities).all()
