"""Training on uncut recordings: what a run decides for them, and its windows, loss, rules and scores."""

import math
import warnings
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astm_fast import distributed
from astm_fast.checkpoint import Checkpoint
from astm_fast.data.actions import BACKGROUND, frame_classes
from astm_fast.data.clip import Clip
from astm_fast.data.pipeline.augmentation import Augmentation
from astm_fast.data.pipeline.batches import Batcher
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.pipeline.repaired_store import repaired
from astm_fast.data.pipeline.windows import OVERLAP, WindowBatcher
from astm_fast.data.store import ClipStore
from astm_fast.evaluation.timelines import score_recordings
from astm_fast.models.frame_head import add_frame_head
from astm_fast.models.registry import get_model_spec
from astm_fast.runs import Framing
from astm_fast.runs.familiarity import Posture
from astm_fast.training.calibration import fit_posture
from astm_fast.training.experiment import Experiment
from astm_fast.training.monitor import Monitor
from astm_fast.training.plan import BATCH_SIZE, Plan, decide_augmentation, with_partner
from astm_fast.training.recipes import ALL_ROUND, TRIO
from astm_fast.training.sampling import epoch_size
from astm_fast.training.settings import NO_COMPANIONS, Settings
from astm_fast.training.step import Loss

# These numbers were chosen on held-out training subjects of UTKinect, but for those on large data.
# A window holds this many actions of the median length, so that each is seen with what surrounds it.
_ACTIONS_A_WINDOW, _SHORTEST_WINDOW = 3, 24
# It holds at most this many of the briefest class, or resizing would lose them.
_BRIEF_A_WINDOW = 10
# The model takes at least so many frames, and enough that its blocks leave so many steps.
_FRAMES, _STEPS = 32, 16
# Narrow, because a timeline runs the model on every stretch of a recording.
_WIDTHS, _DROP_OUT = (32, 32, 64), 0.1
# Few actions are soon learnt, so a second member gains more than a longer run.
_PAIR = f"{ALL_ROUND},joint+motion9+pose+speed"
# From this many training actions on, the data can feed a wider model.
_MANY_ACTIONS, _WIDE_PRESET = 2_000, "shallow"
# A model sees this many windows times the root of the number of actions, and the data at least so often.
_WINDOWS_SEEN, _LEAST_EPOCHS = 1_500, 4
# Most false actions are doubtful ones.
_CONFIDENCE = 0.6
# The actions that the camera and the sides are judged by: so many of each class, up to so many frames.
_SAMPLED_ACTIONS, _SAMPLED_FRAMES = 40, 300
# The posture is fitted to at most so many windows of each class, and of the background. A judgement.
_SAMPLED_WINDOWS = 200


class RecordingExperiment(Experiment):
    noun, unit = "recordings", "window"

    @staticmethod
    def why_unsuitable(asked: Settings, classes: int) -> str | None:
        if not classes:
            return "no training recording has a labelled action"
        fitted = asked.fusion_weights == "fitted"
        return "fusion weights cannot be fitted on uncut recordings; give them as numbers" if fitted else None

    @staticmethod
    def make_plan(
        plan: Plan, store: ClipStore, train: np.ndarray, device: torch.device
    ) -> tuple[Plan, Preprocessing]:
        asked, lengths, clips = plan.asked, action_lengths(store, train), cut_actions(store, train)
        everything = np.arange(len(clips))
        of_clips = Preprocessing.for_store(
            clips, everything, **asked.part(Preprocessing), frame_rate=store.frame_rate(train)
        )
        model = get_model_spec(asked.model)
        if plan.size_is_open and model.built_in:
            if len(lengths) >= _MANY_ACTIONS and _WIDE_PRESET in model.presets:
                plan.decide("preset", _WIDE_PRESET)
            else:
                plan.decide("widths", _WIDTHS)
                if "drop_out" not in asked.model_arguments():
                    plan.decide("drop_out", _DROP_OUT)
        streams = _PAIR if "widths" in plan.decided and asked.ensemble == 1 else ALL_ROUND
        plan.decide("streams", with_partner(TRIO if asked.recipe == "best" else streams, of_clips), None)
        if asked.companion_models():  # those of the run that it starts from, as a rule
            plan.decided["companions"] = NO_COMPANIONS
            plan.choices.append("no companions, which are for cut clips")
        suitable = min(
            _ACTIONS_A_WINDOW * float(np.median(lengths)), _BRIEF_A_WINDOW * _briefest_class(store, train)
        )
        plan.decide("window", window := asked.window or max(round(suitable), _SHORTEST_WINDOW))
        plan.decide("frames", min(_frames_for(plan.settings), window))
        plan.decide("batch_size", BATCH_SIZE)
        plan.decided["crop"] = 1.0  # every frame of a window gets a class
        preprocessing = replace(of_clips, **plan.settings.part(Preprocessing), trim=False)
        if plan.is_open("epochs"):
            crops = Augmentation(min_crop=asked.min_crop)
            spans = WindowBatcher(
                store, train, window, store.frame_rate(train), preprocessing, "joint", crops
            )
            epochs = round(_WINDOWS_SEEN * math.sqrt(len(lengths)) / epoch_size(spans.idle))
            plan.decide("epochs", max(epochs, _LEAST_EPOCHS))
        decide_augmentation(plan, clips, everything, of_clips)
        return plan, preprocessing

    @property
    def classes(self) -> list[str]:
        return [*self.store.classes, BACKGROUND]

    @property
    def window(self) -> int:
        assert self.settings.window, "`make_plan` decides it"
        return self.settings.window

    def items(self, split: str, streams: str, augmented: bool) -> tuple[Batcher, np.ndarray]:
        where = self.store, self.splits[split], self.window, self.frame_rate
        batcher = WindowBatcher(
            *where, self.preprocessing, streams, self.augmentation(augmented), self.device
        )
        return batcher, np.arange(0, len(batcher.labels), 1 if augmented else OVERLAP)

    def action_lengths(self) -> np.ndarray:
        return action_lengths(self.store, self.splits["train"])

    def set_head(self, model: nn.Module) -> None:
        add_frame_head(model, self.preprocessing.frames)

    def described(self, checkpoint: Checkpoint) -> Checkpoint:
        return replace(checkpoint, framing=choose_framing(self.store, self.splits["train"], self.window))

    def calibrated(self, checkpoint: Checkpoint) -> Checkpoint:
        return replace(checkpoint, posture=distributed.on_main(self._fit_posture))

    def _fit_posture(self) -> Posture | None:
        """Of the training windows. To keep still is for the background class to judge."""
        pieces, labels = sample_windows(self.store, self.splits["train"], self.window)
        windows = repaired(self.store, self.preprocessing, pieces)
        seen = np.flatnonzero(
            np.logical_or.reduceat(np.isfinite(windows.points).any((1, 2)), windows.offsets)
        )
        if not len(seen):
            return None
        return replace(fit_posture(windows, seen, labels[seen], self.preprocessing.up), least_movement=0.0)

    def training_loss(self) -> Loss:
        if self.loss is not None:
            return self.loss
        return FrameLoss(
            len(self.store.classes), self.settings.background_weight, self.settings.label_smoothing
        )

    def summary(self, checkpoint: Checkpoint, split: str, copies: np.ndarray) -> dict[str, Any]:
        recordings = self.store, self.splits[split], self.device
        return distributed.on_main(
            lambda: score_recordings(checkpoint, *recordings, int(copies.sum())).summary()
        )

    def _remark_on_test(self, monitor: Monitor, repeated: int) -> None:
        if not len(self.splits["test"]):
            monitor.say(
                "No recording can be spared for a test, and none is split, so the run gets no test score"
            )
        if repeated:
            warnings.warn(f"{repeated} test recordings are identical to a training recording", stacklevel=2)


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
        [(end - start) * pace[i] for i in recordings for start, end, _ in store.annotations[i].actions]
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


def sample_windows(store: ClipStore, recordings: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray]:
    """Windows (N, 3) as recording, start and end, and the class (N,) of each one's middle frame."""
    assert store.annotations is not None
    lengths, found = (window / store.pace(store.frame_rate(recordings))).round().astype(np.int64), []
    for i in recordings:
        middles = np.arange(0, store.frames[i], max(lengths[i] // OVERLAP, 1))
        starts = middles - lengths[i] // 2
        labels = frame_classes(store.annotations[i].actions, store.frames[i], store.classes)[middles]
        found.append(np.stack([np.full_like(starts, i), starts, starts + max(lengths[i], 1), labels], 1))
    rows = np.concatenate(found)
    by_class = [rows[rows[:, 3] == label] for label in np.unique(rows[:, 3])]
    rows = np.concatenate([own[:: math.ceil(len(own) / _SAMPLED_WINDOWS)] for own in by_class])
    return rows[:, :3], rows[:, 3]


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
