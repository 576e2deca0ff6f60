"""Which clips make up each training step, and their way to the device."""

import math

import numpy as np
import torch
from torch import Tensor

from astm_fast.data.pipeline.batches import Batcher
from astm_fast.distributed import own_share


def epoch_order(labels: np.ndarray, batch_size: int, balanced: bool, seed: int, epoch: int) -> np.ndarray:
    """Positions in `labels` (N,), as (steps, batch_size).

    Every clip is seen, and the last batch is filled up from the first, so that all have one shape. With
    `balanced` each class gets the same number of places instead, and goes round its own clips to fill them.
    """
    rng = np.random.default_rng([seed, epoch])
    steps = math.ceil(len(labels) / batch_size)
    order = rng.permutation(len(labels))
    if balanced:
        classes = np.unique(labels)
        places = math.ceil(steps * batch_size / len(classes))
        order = rng.permutation(
            np.concatenate([np.resize(order[labels[order] == c], places) for c in classes])
        )
    return np.resize(order, (steps, batch_size))


def epoch_size(idle: np.ndarray) -> int:
    """The items in an epoch: all that show an action, and at most as many of the `idle` ones (N,)."""
    return min(len(idle), 2 * int((~idle).sum()))


class BatchLoader:
    """The batches of a `TrainingStep`: this process's share of each global batch.

    When the clips are on the device, a batch is made inside the step, from the step's own counter. Otherwise
    `prepare` makes it on the host and copies it into the tensors that the step reads.
    """

    def __init__(
        self, batcher: Batcher, clips: np.ndarray, batch_size: int, balanced: bool, seed: int
    ) -> None:
        """`clips` (N,) are indices of the batcher's items. `batch_size` counts over all processes."""
        self.batcher, self.clips, self.balanced, self.seed = batcher, clips, balanced, seed
        self.batch_size = min(batch_size, epoch_size(batcher.idle[clips]))
        home = batcher.device if batcher.resident else torch.device("cpu")
        self._order = self._draw(0).to(home)
        self._seed = torch.tensor([seed], device=home)
        self._staged: list[Tensor] = []
        self.steps_per_epoch, self.own_size = self._order.shape

    def start_epoch(self, epoch: int) -> None:
        self._order.copy_(self._draw(epoch))

    def prepare(self, step: int) -> None:
        """Call it before each step, outside any CUDA graph."""
        if self.batcher.resident:
            return
        batch = self._make(torch.tensor([step]))
        self._staged = self._staged or [torch.empty_like(part, device=self.batcher.device) for part in batch]
        for staged, part in zip(self._staged, batch, strict=True):
            staged.copy_(part, non_blocking=True)

    def __call__(self, counter: Tensor) -> tuple[Tensor, Tensor]:
        """The model input (N, C, T, V, M) and the labels, (N,) or (N, T), of the step in `counter` (1,)."""
        return self._make(counter) if self.batcher.resident else (self._staged[0], self._staged[1])

    def _make(self, counter: Tensor) -> tuple[Tensor, Tensor]:
        indices = self._order.index_select(0, counter % self.steps_per_epoch)[0]
        # Keyed on the step, so that a clip drawn twice in an epoch is augmented in two ways.
        return self.batcher.labelled(indices, torch.cat([self._seed, counter]))

    def _draw(self, epoch: int) -> Tensor:
        idle = self.batcher.idle[self.clips]
        some_idle = np.random.default_rng([self.seed, epoch, 1]).permutation(self.clips[idle])
        clips = np.concatenate([self.clips[~idle], some_idle])[: epoch_size(idle)]
        order = epoch_order(self.batcher.labels[clips], self.batch_size, self.balanced, self.seed, epoch)
        return torch.from_numpy(clips[own_share(order)])
