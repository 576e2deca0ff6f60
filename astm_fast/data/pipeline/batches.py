"""Batches of model input, made from a clip store as they are asked for. No stream is ever stored."""

import warnings
import weakref
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from astm_fast.data.pipeline.augmentation import Augmentation, Augmenter
from astm_fast.data.pipeline.corruptions import Corruptor
from astm_fast.data.pipeline.draws import Draws
from astm_fast.data.pipeline.model_input import repair_batch
from astm_fast.data.pipeline.options import Crop
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.pipeline.repaired_store import in_form, repaired
from astm_fast.data.pipeline.resampling import FRAMES, OFFSET, PEOPLE, RATE, STRIDE, model_input, padded
from astm_fast.data.store import ClipStore
from astm_fast.ops.high_order_features import Streams, Variation, stream_channels

# One copy of a store on a device serves all its batchers, and goes with the last of them.
_resident: weakref.WeakValueDictionary[tuple[int, torch.device], Tensor] = weakref.WeakValueDictionary()


class Batcher:
    """Makes batches of model input from a store, on any device, with no `DataLoader`.

    `batcher(indices, seed)` is the input (N, C, T, V, M) of those clips, and `batcher.labelled` also
    gives their classes (N,). `seed` is two int64 values, and a clip's random numbers depend on nothing
    but those and its index.

    The clips are `resident` on a GPU if they take at most half of its free memory. A call with both tensors
    on that GPU then never waits for it, and can be captured in a CUDA graph after one warm-up call.
    Otherwise batches are made on the CPU and copied over.

    Args:
        store: the clips.
        preprocessing: states T and M. `Preprocessing.for_store` suits it to the training clips.
        streams: what the C channels hold, such as "joint+bone".
        augmentation: how clips vary. With one, each clip also gets a random crop.
        corruption: "rnd", "cfo", "ni" or "legs". It hits every raw clip before the repair, as a camera's
            faults would.
        device: of the batches.
        crop: without augmentation, (k, n) for test crop number k of n.

    Example:
        >>> from astm_fast.data import load_clips
        >>> from astm_fast.data.augmentation import Augmentation
        >>> from astm_fast.data.preprocessing import Preprocessing
        >>> store = load_clips("clips")
        >>> preprocessing = Preprocessing.for_store(store, store.splits["train"], frames=32)
        >>> batcher = Batcher(store, preprocessing, "joint", Augmentation())
        >>> batcher(torch.tensor([0, 5]), seed=torch.tensor([0, 1])).shape
        torch.Size([2, 3, 32, 20, 1])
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
        preprocessing.check("the data", store.dims, store.scored, store.layout)
        self.store, self.preprocessing, self.streams = store, preprocessing, streams
        self.channels = stream_channels(streams, preprocessing.dims, preprocessing.scored)
        self.device = torch.empty(0, device=device).device  # with its index
        # The kernel trusts the windows, and so would the repair.
        _check_bounds(store)
        self._crop = crop
        points, windows = self._source(raw=bool(corruption))
        self._points = _place(points, self.device)
        home = self._points.device
        self.resident = home == self.device
        self._windows = torch.from_numpy(windows).to(home)
        self._longest = int(windows[:, FRAMES].max(initial=1))
        self._most_people = int(windows[:, PEOPLE].max(initial=1))
        # Each item's class, and whether it shows nothing but background.
        self.labels, self.idle = store.labels, np.zeros(len(store), bool)
        self._labels = torch.tensor(store.labels, dtype=torch.int64, device=home)

        chances = augmentation.corruptions if augmentation else {}
        layout = store.layout if preprocessing.up is None else replace(store.layout, up=preprocessing.up)
        kind = layout, preprocessing.dims, home
        self._corrupt_raw = Corruptor({corruption: 1.0}, *kind) if corruption else None
        self._augment = Augmenter(augmentation, *kind, preprocessing.frames) if augmentation else None
        self._corrupt = Corruptor(chances, *kind) if any(chances.values()) else None

    def __call__(self, indices: Tensor, seed: Tensor | None = None) -> Tensor:
        """The model input (N, C, T, V, M) of the clips at `indices` (N,), with draws from `seed` (2,)."""
        return self._model_input(*self._draw(indices, seed))

    def labelled(self, indices: Tensor, seed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The model input, and the classes (N,), which are on the device only if the clips are resident."""
        return self(indices, seed), self._labels.index_select(0, indices.to(self._labels))

    def _source(self, raw: bool) -> tuple[np.ndarray, np.ndarray]:
        """The points (rows, V, C) that batches are made from, and a window into them for each item."""
        store, preprocessing = self.store, self.preprocessing
        clips = in_form(store, store.layout, preprocessing) if raw else repaired(store, preprocessing)
        return clips.points, np.column_stack([_test_windows(clips, preprocessing, self._crop), self._rates()])

    def _rates(self) -> np.ndarray:
        """The last column of the windows, for each clip of the store."""
        rates = self.store.rates or [None] * len(self.store)
        return np.array([self.preprocessing.rate(fps) for fps in rates], np.int64)

    def _draw(self, indices: Tensor, seed: Tensor | None) -> tuple[Tensor, Tensor, Variation | None, Any]:
        """Repaired points, the items' windows into them, their augmentation, and their `Draws` if any."""
        points = self._points
        indices = indices.to(points.device, torch.int64)
        windows = self._windows.index_select(0, indices)
        if not (self._augment or self._corrupt or self._corrupt_raw):
            return points, windows, None, None

        draws = Draws.of(indices.new_zeros(2) if seed is None else seed.to(indices), indices)
        if self._corrupt_raw and len(indices):
            raw = padded(points, windows, self._most_people, self._longest_of(windows))
            raw = self._corrupt_raw(raw, windows[:, FRAMES], draws)
            rates = windows[:, RATE]
            clips, windows = repair_batch(raw, self.store.layout, self.preprocessing, self._crop)
            windows[:, RATE] = rates
            points = clips.flatten(0, 2)
        return points, windows, self._augment(windows, draws) if self._augment else None, draws

    def _longest_of(self, windows: Tensor) -> int:
        """Asking a GPU would wait for it."""
        return self._longest if windows.is_cuda or not len(windows) else int(windows[:, FRAMES].max())

    def _model_input(
        self, points: Tensor, windows: Tensor, variation: Variation | None, draws: Any
    ) -> Tensor:
        longest = self._longest_of(windows)
        if self._corrupt:
            people = self.preprocessing.num_person
            clips = self._corrupt(padded(points, windows, people, longest), windows[:, FRAMES], draws)
            points = clips.flatten(0, 2).contiguous()
            windows[:, OFFSET] = torch.arange(len(windows), device=points.device) * (people * longest)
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


def _test_windows(store: ClipStore, preprocessing: Preprocessing, crop: Crop) -> np.ndarray:
    """A row for each clip, without its rate."""
    offsets, people, frames = (np.asarray(a, np.int64) for a in (store.offsets, store.people, store.frames))
    lengths, which = np.unique(frames, return_inverse=True)
    crops = np.array([preprocessing.window(length, crop) for length in lengths.tolist()], np.int64)
    columns = [offsets, frames, people, frames, *crops.reshape(-1, 2)[which].T, np.zeros_like(frames)]
    return np.stack(columns, 1)
