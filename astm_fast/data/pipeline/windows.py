"""Batches of windows from uncut recordings, with a class for each of their frames."""

import numpy as np
import torch
from torch import Tensor

from astm_fast.bindings.features import WINDOW_FIELDS
from astm_fast.data.actions import PHASES, frame_labels
from astm_fast.data.pipeline.augmentation import Augmentation
from astm_fast.data.pipeline.batches import Batcher
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.pipeline.repaired_store import repaired
from astm_fast.data.pipeline.resampling import FRAMES, LENGTH, OFFSET, START
from astm_fast.data.store import ClipStore
from astm_fast.ops.high_order_features import Streams, Variation

# A span is the stretch that a window is cropped from. So many spans begin within the length of one.
OVERLAP = 8
# Recordings are repaired a piece at a time, so that their length costs no memory. A piece serves these spans.
_SPANS_A_PIECE = 2 * OVERLAP


class WindowBatcher(Batcher):
    """A `Batcher` whose items are overlapping spans of the `recordings` (R,) of `store`.

    `labelled` gives each span's `frame_labels` as (N, T), and `labels` are the classes of their middles.
    Spans reach half their length past a recording's ends, where nobody is seen, as at the start of a stream.

    Args:
        window: the frames that the model sees at once. Augmentation crops spans to that length on average.
        frame_rate: that of `window`. In a recording at another rate, a window lasts as long.
        phases: whether the labels tell an action's phases apart.
    """

    def __init__(
        self,
        store: ClipStore,
        recordings: np.ndarray,
        window: int,
        frame_rate: float | None,
        preprocessing: Preprocessing,
        streams: Streams,
        augmentation: Augmentation | None = None,
        device: torch.device | str = "cpu",
        phases: bool = False,
    ) -> None:
        mean_crop = (1 + augmentation.min_crop) / 2 if augmentation else 1
        lengths = window / mean_crop / store.pace(frame_rate)
        self._pieces, self._spans = _cut(store, recordings, lengths.round().clip(min=2).astype(np.int64))
        super().__init__(store, preprocessing, streams, augmentation, device=device)

        edges, labels = _label_runs(store, self._pieces, window / store.pace(frame_rate))
        classes = labels // PHASES
        piece, start, length = self._spans.T
        piece_frames = self._pieces[:, 2] - self._pieces[:, 1]
        firsts = (np.cumsum(piece_frames) - piece_frames)[piece] + start
        first_run, middle_run, last_run = (
            np.searchsorted(edges, firsts + t, "right") - 1 for t in (0, length // 2, length - 1)
        )
        self.labels = classes[middle_run]
        self.idle = (first_run == last_run) & (self.labels == len(store.classes))
        home = self._points.device
        self._firsts, self._edges, self._classes = (
            torch.from_numpy(it).to(home) for it in (firsts, edges, labels if phases else classes)
        )

    def _source(self, raw: bool) -> tuple[np.ndarray, np.ndarray]:
        if not len(self._pieces):
            point = self.store.layout.num_joints, self.preprocessing.channels
            return np.zeros((0, *point), np.float32), np.zeros((0, WINDOW_FIELDS), np.int64)
        pieces = repaired(self.store, self.preprocessing, self._pieces)
        piece, start, length = self._spans.T
        zero = np.zeros_like(piece)
        where = [pieces.offsets[piece] + start, pieces.frames[piece], pieces.people[piece]]
        rates = self._rates()[self._pieces[piece, 0]]
        return pieces.points, np.stack([*where, length, zero, length, zero, rates], 1)

    def labelled(self, indices: Tensor, seed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        indices = indices.to(self._points.device, torch.int64)
        points, windows, variation, draws = self._draw(indices, seed)
        frames = self._firsts[indices, None] + windows[:, START, None] + self._nearest(windows, variation)
        labels = self._classes[torch.searchsorted(self._edges, frames, right=True) - 1]
        # As in prediction, a window is centred and scaled by its own frames alone.
        windows[:, OFFSET] += windows[:, START]
        windows[:, START].fill_(0)
        windows[:, FRAMES] = windows[:, LENGTH]
        return self._model_input(points, windows, variation, draws), labels

    def __call__(self, indices: Tensor, seed: Tensor | None = None) -> Tensor:
        return self.labelled(indices, seed)[0]

    def _nearest(self, windows: Tensor, variation: Variation | None) -> Tensor:
        """The frame of its window (N, T) that each frame of the model input is closest to."""
        frames, last = self.preprocessing.frames, windows[:, LENGTH, None] - 1
        steps = max(frames - 1, 1)
        positions = variation.positions if variation else torch.arange(frames, device=last.device) * last
        return ((positions + steps // 2) // steps).clamp(min=0).minimum(last)


def _cut(store: ClipStore, recordings: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pieces (P, 3) as recording, start and end; and spans (S, 3) as piece, start within it, and length."""
    pieces: list[tuple[int, int, int]] = []
    spans = [np.zeros((0, 3), np.int64)]
    for recording in recordings:
        length = lengths[recording]
        starts = np.arange(0, store.frames[recording], max(length // OVERLAP, 1)) - length // 2
        piece, place = np.divmod(np.arange(len(starts)), _SPANS_A_PIECE)
        firsts = starts[place == 0]
        lasts = np.append(starts[:-1][place[1:] == 0], starts[-1])
        spans.append(np.stack([len(pieces) + piece, starts - firsts[piece], np.full_like(piece, length)], 1))
        pieces += [(recording, first, last + length) for first, last in zip(firsts, lasts, strict=True)]
    return np.array(pieces, np.int64).reshape(-1, 3), np.concatenate(spans)


def _label_runs(store: ClipStore, pieces: np.ndarray, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With the pieces laid end to end: the frame at which each run of one label begins, and that label."""
    assert store.annotations is not None
    background, offset, current = len(store.classes) * PHASES, 0, None
    edges, classes = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for recording, start, end in pieces.tolist():
        if recording != current:
            actions, current = store.annotations[recording].actions, recording
            whole = frame_labels(actions, store.frames[recording], store.classes, windows[recording])
        beyond = max(-start, 0), max(end - len(whole), 0)
        labels = np.pad(whole[max(start, 0) : end], beyond, constant_values=background)
        begins = np.flatnonzero(np.diff(labels, prepend=-1))
        edges.append(offset + begins)
        classes.append(labels[begins])
        offset += end - start
    return np.concatenate(edges), np.concatenate(classes)
