"""The feature kernel on NumPy arrays."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from astm_fast.bindings import features
from astm_fast.bindings.guard import Shape, array_address
from astm_fast.bindings.streams import Streams, encode_streams, joint_columns
from astm_fast.data.clip import Clip
from astm_fast.data.pipeline.options import Crop
from astm_fast.data.pipeline.preprocessing import Preprocessing, RepairedClip
from astm_fast.data.pipeline.ragged import ragged_windows
from astm_fast.engines.native import processor
from astm_fast.layouts import Layout


def model_input(
    clips: Sequence[Clip | RepairedClip],
    layout: Layout,
    preprocessing: Preprocessing,
    streams: Streams,
    crop: Crop = (0, 1),
) -> np.ndarray:
    """What `data.preprocessing.preprocess` gives, without PyTorch.

    Args:
        clips: N clips of any lengths, raw or repaired, with their joints in `layout`'s order.
        layout: the skeleton of V joints.
        preprocessing: the run's options, which give the T frames and the M slots.
        streams: what the C channels hold, such as "joint+bone".
        crop: (k, n) for test crop number k of n.

    Returns:
        `(N, C, T, V, M)` in float32.

    Example:
        >>> clip = Clip(np.random.rand(1, 40, 25, 3).astype(np.float32))
        >>> model_input([clip], get_layout("ntu25"), Preprocessing(), "joint+bone").shape
        (1, 6, 64, 25, 1)
    """
    points, windows = ragged_windows(clips, layout, preprocessing, crop)
    sizes = preprocessing.channels, preprocessing.frames, layout.num_joints, preprocessing.num_person
    kernel = FeatureKernel(layout, streams, preprocessing.scored, sizes)
    return kernel(points, windows, preprocessing.smoothing)


class FeatureKernel:
    """Computes `streams` for clips whose points have this `shape`, `(C, T, V, M)`, or are brought to it."""

    def __init__(self, layout: Layout, streams: Streams, scored: bool, shape: Shape) -> None:
        self.channels, frames, joints, people = shape
        dims = self.channels - scored
        if dims not in (2, 3) or joints != layout.num_joints:
            raise ValueError(f"the streams of {layout.name} cannot be computed from points of shape {shape}")
        numbers, out_channels = encode_streams(streams, dims, scored)
        self.out_shape = out_channels, frames, joints, people
        self._fields = {"streams": numbers, "out_channels": out_channels, "scored": scored}
        self._layout = layout

    def __call__(
        self, points: np.ndarray, windows: np.ndarray | None = None, smoothing: bool = False
    ) -> np.ndarray:
        """`points` are `(N, *shape)`, or the rows that `ragged_windows` gives with its `windows`."""
        clips = len(points if windows is None else windows)
        out = np.empty((clips, *self.out_shape), np.float32)
        if clips:
            teams = min(clips, processor.thread_count())
            scratch = np.empty(features.scratch_shape(teams, self.channels, out.shape), np.float32)
            by_joint, by_column = _table(self._layout, 1), _table(self._layout, out.shape[4])
            call = SimpleNamespace(points=points, by_joint=by_joint, by_column=by_column, **self._fields)
            arguments = features.arguments(array_address, call, self.channels, scratch, out, windows)
            processor.kernels().high_order_features(*arguments, smoothing, 0, 0)
        return out


@functools.lru_cache
def _table(layout: Layout, people: int) -> np.ndarray:
    return np.array(joint_columns(layout, people), np.int32)
