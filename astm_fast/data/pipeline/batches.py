"""Batches of model input, made from a clip store as they are asked for. No stream is ever stored."""

import warnings
import weakref
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from astm_fast.data.pipeline.augmentation import Augmentation, Augmenter
from astm_fast.data.pipeline.corruptions import Corruptor
from astm_fast.data.pipeline.draws import Draws
from astm_fast.data.pipeline.options import Crop
from astm_fast.data.pipeline.preprocessing import Preprocessing, repair_batch
from astm_fast.data.pipeline.repaired_store import repaired
from astm_fast.data.pipeline.resampling import FRAMES, OFFSET, STRIDE, model_input, padded
from astm_fast.data.store import ClipStore
from astm_fast.ops.high_order_features import Streams, stream_channels

# One copy of a store on a device serves all its batchers, and goes with the last of them.
_resident: weakref.WeakValueDictionary[tuple[int, torch.device], Tensor] = weakref.WeakValueDictionary()


class Batcher:
    """`batcher(indices, seed)` is the model input (N, C, T, V, M) of those clips of `store`, on `device`.

    With `augmentation` each clip gets a random crop, else test crop number `crop[0]` of `crop[1]`.
    `corruption` (see `corruptions_for`) hits every raw clip before the repair, as a camera's faults would.
    `seed` is two int64 values, and a clip's random numbers depend on nothing but those and its index.

    The clips are `resident` on a GPU if they take at most half of its free memory. A call with both tensors
    on that GPU then never waits for it, and can be captured in a CUDA graph after one warm-up call.
    Otherwise batches are made on the CPU and copied over.
    """

    def __init__(
        self,
        store: ClipStore,
        preprocessing: Preprocessing,
        streams: Streams,
        augmentation: Augmentation | None = None,
        corruption: str | None = None,
        device: torch.device | str = "cpu",
        crop: Crop = (0, 1),
    ) -> None:
        preprocessing.check("the data", store.dims, store.scored)
        self.store, self.preprocessing, self.streams = store, preprocessing, streams
        self.channels = stream_channels(streams, preprocessing.dims, preprocessing.scored)
        self.device = torch.empty(0, device=device).device  # with its index
        # The kernel trusts the windows, and so would the repair.
        _check_bounds(store)
        clips = store if corruption else repaired(store, preprocessing)
        self._points = _place(clips.points, self.device)
        home = self._points.device
        self.resident = home == self.device
        self._windows = _test_windows(clips, preprocessing, crop).to(home)
        self._longest = int(clips.frames.max(initial=1))
        self._crop, self._most_people = crop, int(clips.people.max(initial=1))

        chances = augmentation.corruptions if augmentation else {}
        layout = store.layout if preprocessing.up is None else replace(store.layout, up=preprocessing.up)
        kind = layout, preprocessing.dims, home
        self._corrupt_raw = Corruptor({corruption: 1.0}, *kind) if corruption else None
        self._augment = Augmenter(augmentation, *kind, preprocessing.frames) if augmentation else None
        self._corrupt = Corruptor(chances, *kind) if any(chances.values()) else None

    def __call__(self, indices: Tensor, seed: Tensor | None = None) -> Tensor:
        """The model input (N, C, T, V, M) of the clips at `indices` (N,), with draws from `seed` (2,)."""
        points, variation, longest = self._points, None, self._longest
        indices = indices.to(points.device, torch.int64)
        windows = self._windows.index_select(0, indices)
        if not points.is_cuda and len(indices):
            longest = int(windows[:, FRAMES].max())

        if self._augment or self._corrupt or self._corrupt_raw:
            draws = Draws.of(indices.new_zeros(2) if seed is None else seed.to(indices), indices)
        if self._corrupt_raw and len(indices):
            raw = padded(points, windows, self._most_people, longest)
            raw = self._corrupt_raw(raw, windows[:, FRAMES], draws)
            clips, windows = repair_batch(raw, self.store.layout, self.preprocessing, self._crop)
            points = clips.flatten(0, 2)
        if self._augment:
            variation = self._augment(windows, draws)
        if self._corrupt:
            people = self.preprocessing.num_person
            clips = self._corrupt(padded(points, windows, people, longest), windows[:, FRAMES], draws)
            points = clips.flatten(0, 2).contiguous()
            windows[:, OFFSET] = torch.arange(len(indices), device=points.device) * (people * longest)
            windows[:, STRIDE].fill_(longest)

        batch = model_input(
            points, windows, variation, longest, self.store.layout, self.preprocessing, self.streams
        )
        if self.device.type == "cuda" and not self.resident:
            return batch.pin_memory().to(self.device, non_blocking=True)
        return batch.to(self.device)


def _place(points: np.ndarray, device: torch.device) -> Tensor:
    """`points` on `device` if they fit, else where they are, mapped pages staying mapped."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # nothing writes to it
        tensor = torch.from_numpy(np.ascontiguousarray(points))
    if device.type != "cuda":
        return tensor
    resident = _resident.get((id(points), device))
    if resident is None and points.nbytes <= torch.cuda.mem_get_info(device)[0] / 2:
        resident = _resident[id(points), device] = tensor.to(device)
    return tensor if resident is None else resident


def _check_bounds(store: ClipStore) -> None:
    offsets, people, frames = (np.asarray(a, np.int64) for a in (store.offsets, store.people, store.frames))
    room = (len(store.points) - offsets) // np.maximum(frames, 1)
    outside = (offsets < 0) | (people < 1) | (frames < 1) | (people > room)
    if outside.any():
        raise ValueError(f"clip {store.ids[outside.argmax()]} is empty or lies outside its store's points")


def _test_windows(store: ClipStore, preprocessing: Preprocessing, crop: Crop) -> Tensor:
    """A row for each clip."""
    offsets, people, frames = (np.asarray(a, np.int64) for a in (store.offsets, store.people, store.frames))
    lengths, which = np.unique(frames, return_inverse=True)
    crops = np.array([preprocessing.window(length, crop) for length in lengths.tolist()], np.int64)
    columns = [offsets, frames, people, frames, *crops.reshape(-1, 2)[which].T, np.zeros_like(frames)]
    return torch.from_numpy(np.stack(columns, 1))
