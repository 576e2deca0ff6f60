"""Clips as a `torch.utils.data.Dataset`, for a training loop of one's own."""

import os
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from astm_fast.data.loading.load import load_clips
from astm_fast.data.loading.options import PathLike
from astm_fast.data.pipeline.augmentation import Augmentation
from astm_fast.data.pipeline.batches import Batcher
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.store import ClipStore


class ClipDataset(Dataset[tuple[Tensor, int]]):
    """Items are (model input (C, T, V, M), class index). Augmentation draws on torch's global generator.

    `source` and `options` are those of `open_dataset`, by which a run finds the data again.
    """

    def __init__(
        self,
        store: ClipStore,
        indices: np.ndarray,
        preprocessing: Preprocessing,
        streams: str,
        augmentation: Augmentation | None,
        source: PathLike | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.source, self.options = source, options or {}
        self.store, self.indices, self.preprocessing = store, indices, preprocessing
        self.streams, self.augmentation = streams, augmentation
        self.classes, self.layout, self.num_person = store.classes, store.layout, preprocessing.num_person
        self.ids = [store.ids[i] for i in indices]
        self.channels = self._batcher.channels

    @cached_property
    def _batcher(self) -> Batcher:
        return Batcher(self.store, self.preprocessing, self.streams, self.augmentation)

    def __getstate__(self) -> dict[str, Any]:
        """Spawned workers map the store again, where pickling the batcher would copy all of it."""
        return {name: value for name, value in self.__dict__.items() if name != "_batcher"}

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.__getitems__([int(index)])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, int]]:
        """A `DataLoader` asks for a whole batch through this, so the kernel runs once for it."""
        clips = self.indices[np.asarray(indices, np.int64)]
        seed = torch.randint(2**31, (2,)) if self.augmentation else None
        batch = self._batcher(torch.from_numpy(clips), seed)
        return list(zip(batch, self.store.labels[clips].tolist(), strict=True))


def open_dataset(
    path: PathLike | ClipStore,
    split: str | None = None,
    *,
    frames: int = 64,
    streams: str = "joint",
    num_person: int | None = None,
    augment: bool | Augmentation = False,
    repair: str = Preprocessing.repair,
    **options: Any,
) -> ClipDataset:
    """One split of the data, or all of it, as items (x (C, T, V, M), label) preprocessed as `train` does.

    Args:
        path: a folder, an archive or a store.
        split: "train", "val" or "test"; by default every clip.
        frames: T, the length that clips are resized to.
        streams: what the C channels hold, such as "joint+bone".
        num_person: M. By default it comes from the training clips, so that it is the same for every split.
        augment: True for the default augmentation, or one of your own.
        repair: "full", "gaps" or "off".
        **options: fields of `ReadOptions`.

    Returns:
        A `torch.utils.data.Dataset`, which also has the `classes`, `layout`, `channels` (C) and `num_person`
        that a model needs.

    Raises:
        ValueError: as for `load_clips`; or the data lacks that split, or holds uncut recordings.

    Example:
        >>> data = open_dataset("clips", "train", frames=32, streams="joint+bone", augment=True)
        >>> x, labels = next(iter(torch.utils.data.DataLoader(data, batch_size=4, shuffle=True)))
        >>> x.shape, labels.shape
        (torch.Size([4, 6, 32, 20, 1]), torch.Size([4]))
    """
    store = load_clips(path, **options)
    if store.annotations:
        raise ValueError(f"{path} holds uncut recordings, and a ClipDataset has one class for each item")
    if split is not None and split not in store.splits:
        raise ValueError(f"{path} has no split {split!r}, only {', '.join(store.splits)}")
    everything, train = np.arange(len(store)), store.splits["train"]
    slots = {} if num_person is None else {"num_person": num_person}
    preprocessing = Preprocessing.for_store(
        store, train if len(train) else everything, frames=frames, repair=repair, **slots
    )
    augmentation = Augmentation() if augment is True else augment or None
    indices = everything if split is None else store.splits[split]
    source = None if isinstance(path, ClipStore) else os.path.abspath(os.path.expanduser(path))
    return ClipDataset(store, indices, preprocessing, streams, augmentation, source, options)
