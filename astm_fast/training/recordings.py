"""What a run on uncut recordings chooses for itself, as `plan` does for clips, and its loss."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astm_fast.checkpoint import Framing
from astm_fast.data.clip import Clip
from astm_fast.data.pipeline.augmentation import Augmentation
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.pipeline.windows import WindowBatcher
from astm_fast.data.store import ClipStore
from astm_fast.models.registry import get_model_spec
from astm_fast.training.plan import Plan, with_augmentation
from astm_fast.training.recipes import ALL_ROUND
from astm_fast.training.sampling import epoch_size
from astm_fast.training.settings import Settings

# A window holds this many actions of the median length, so that each is seen with what surrounds it.
_ACTIONS_A_WINDOW, _SHORTEST_WINDOW = 3, 24
# It holds at most this many of the briefest class, or resizing would lose them.
_BRIEF_A_WINDOW = 10
_FRAMES, _STEPS, _BATCH_SIZE = 32, 16, 16
# Narrow, because a timeline runs the model on every stretch of a recording.
_WIDTHS, _DROP_OUT = (32, 32, 64), 0.1
# Few actions are soon learnt, so a second member gains more than a longer run.
_PAIR = f"{ALL_ROUND},joint+motion9+pose"
# From this many training actions on, the data can feed a wider model.
_MANY_ACTIONS, _WIDE_PRESET = 2_000, "shallow"
# A model sees this many windows times the root of the number of actions, and the data at least so often.
_SIGHTINGS, _LEAST_EPOCHS = 1_500, 4
# Most false actions are doubtful ones.
_CONFIDENCE = 0.6
# The actions that the camera and the sides are judged by: so many of each class, up to so many frames.
_SAMPLED_ACTIONS, _SAMPLED_FRAMES = 40, 300


class FrameLoss(nn.Module):
    """The cross-entropy of logits (N, classes + 1, T), whose last class, the background, has its own weight.

    It divides by the number of frames, not by their weights, so that the shares of several processes add up.
    """

    weights: Tensor

    def __init__(self, classes: int, background_weight: float, label_smoothing: float) -> None:
        super().__init__()
        self.register_buffer("weights", torch.tensor([1.0] * classes + [background_weight]))
        self.label_smoothing = label_smoothing

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = F.cross_entropy(
            logits, labels, self.weights, reduction="none", label_smoothing=self.label_smoothing
        )
        return losses.mean()


def action_lengths(store: ClipStore, recordings: np.ndarray) -> np.ndarray:
    """Of all the actions in these recordings, in frames at their usual rate."""
    assert store.annotations is not None
    pace = store.pace(store.frame_rate(recordings))
    return np.array(
        [(it.end - it.start) * pace[i] for i in recordings for it in store.annotations[i].actions]
    )


def cut_actions(store: ClipStore, recordings: np.ndarray) -> ClipStore:
    """A sample of the actions in these recordings as clips, which does not grow with the data."""
    assert store.annotations is not None
    by_class: dict[str, list[tuple[int, int, int]]] = {}
    for i in recordings:
        for start, end, label in store.annotations[i].actions:
            by_class.setdefault(label, []).append((i, start, min(end, start + _SAMPLED_FRAMES)))
    clips = (
        Clip(store.excerpt(*place), store.layout, store.scored, label=label)
        for label, places in by_class.items()
        for place in places[:: math.ceil(len(places) / _SAMPLED_ACTIONS)]
    )
    if not (seen := [clip for clip in clips if np.isfinite(clip.points).any()]):
        raise ValueError("nobody is seen during any action of the training recordings")
    return ClipStore.from_clips(seen)


def plan_recordings(settings: Settings, store: ClipStore, train: np.ndarray) -> tuple[Plan, Preprocessing]:
    """Fill in what `settings` leave open, for the recordings of `store` at the indices `train`."""
    lengths, clips = action_lengths(store, train), cut_actions(store, train)
    everything = np.arange(len(clips))
    of_clips = Preprocessing.for_store(clips, everything, **settings.part(Preprocessing))

    chosen: dict[str, Any] = {}
    spec = get_model_spec(settings.model)
    if settings.preset is None and "widths" not in settings.model_arguments() and spec.built_in:
        wide = len(lengths) >= _MANY_ACTIONS and _WIDE_PRESET in spec.presets
        chosen |= {"preset": _WIDE_PRESET} if wide else {"widths": _WIDTHS}
    if "widths" in chosen and "drop_out" not in settings.model_arguments():
        chosen["drop_out"] = _DROP_OUT
    # As with clips, whoever names a model's size means one model.
    streams = _PAIR if "widths" in chosen and settings.ensemble == 1 else ALL_ROUND
    suitable = min(
        _ACTIONS_A_WINDOW * float(np.median(lengths)), _BRIEF_A_WINDOW * _briefest_class(store, train)
    )
    window = settings.window or max(round(suitable), _SHORTEST_WINDOW)
    frames = min(_frames_for(replace(settings, **chosen)), window)
    usual = {"window": window, "frames": frames, "batch_size": _BATCH_SIZE}
    chosen |= {key: value for key, value in usual.items() if getattr(settings, key) is None}
    settings = replace(settings, **chosen, streams=settings.streams or streams, crop=1.0)
    preprocessing = replace(of_clips, **settings.part(Preprocessing), trim=False)

    if settings.epochs is None:
        crops = Augmentation(min_crop=settings.min_crop)
        spans = WindowBatcher(store, train, window, store.frame_rate(train), preprocessing, "joint", crops)
        epochs = round(_SIGHTINGS * math.sqrt(len(lengths)) / epoch_size(spans.idle))
        chosen["epochs"] = max(epochs, _LEAST_EPOCHS)
    plan = Plan(replace(settings, **chosen), tuple(f"{key} {value}" for key, value in chosen.items()))
    return with_augmentation(plan, clips, everything, of_clips), preprocessing


def _frames_for(settings: Settings) -> int:
    """Enough that some steps are left, though the blocks halve the frames wherever their width changes."""
    arguments = get_model_spec(settings.model).preset_arguments(settings.preset) | settings.model_arguments()
    halvings = sum(a != b for a, b in pairwise(arguments.get("widths", ())))
    return max(_STEPS * 2**halvings, _FRAMES)


def choose_framing(store: ClipStore, train: np.ndarray, window: int) -> Framing:
    """Rules for decoding that would keep nearly all of the training actions, and keep repeats apart."""
    lengths = action_lengths(store, train)
    quarter = float(np.median(lengths)) / 4
    short = min(float(np.quantile(lengths, 0.1)), _briefest_class(store, train))
    shortest = max(int(min(0.6 * short, quarter)), 1)
    pauses = _pauses_between_repeats(store, train)
    bridge = int(min(quarter, np.quantile(pauses, 0.1) / 2) if pauses else quarter)
    smoothing = shortest - 1 if shortest % 2 == 0 else shortest
    return Framing(window, shortest, bridge, smoothing, _CONFIDENCE)


def _briefest_class(store: ClipStore, recordings: np.ndarray) -> float:
    """The median length of the class in which that is least. A rare fall must not drown among long walks."""
    lengths, labels = action_lengths(store, recordings), store.occurrences(recordings)[1]
    labels = labels[labels < len(store.classes)]
    return min(float(np.median(lengths[labels == label])) for label in np.unique(labels))


def _pauses_between_repeats(store: ClipStore, recordings: np.ndarray) -> list[float]:
    assert store.annotations is not None
    pace = store.pace(store.frame_rate(recordings))
    return [
        max(later.start - earlier.end, 0) * pace[i]
        for i in recordings
        for earlier, later in pairwise(store.annotations[i].actions)
        if earlier.label == later.label
    ]
