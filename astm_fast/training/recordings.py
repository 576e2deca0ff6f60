"""Training on uncut recordings: what a run decides for them, and its windows, loss, rules and scores."""

import math
import warnings
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astm_fast import distributed
from astm_fast.checkpoint import Checkpoint
from astm_fast.data.actions import BACKGROUND, PHASES, frame_classes
from astm_fast.data.clip import Clip
from astm_fast.data.pipeline.augmentation import Augmentation
from astm_fast.data.pipeline.batches import Batcher
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.pipeline.repaired_store import repaired
from astm_fast.data.pipeline.windows import OVERLAP, WindowBatcher
from astm_fast.data.store import ClipStore
from astm_fast.evaluation.timelines import score_recordings
from astm_fast.models.frame_head import add_frame_head, class_logits
from astm_fast.models.registry import get_model_spec
from astm_fast.runs import Framing
from astm_fast.runs.familiarity import Posture
from astm_fast.runs.tasks import timed_action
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
# It holds at most this many of the briefest class, or a rare fall would drown among long walks.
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
_CONFIDENCE = 0.4
# A frame's weight in the loss falls with this power of its stretch's length, since brief actions count too.
_EVENING = 0.75
# The least spread of a class's lengths, so that a few alike do not rule out another tempo. A judgement.
_LEAST_SPREAD = 0.25
# A normal distribution's standard deviation is so many times its median absolute deviation.
_NORMAL_DEVIATIONS = 1.48
# The actions that the camera and the sides are judged by: so many of each class, up to so many frames.
_SAMPLED_ACTIONS, _SAMPLED_FRAMES = 40, 300
# The posture is fitted to at most so many windows of each class, and of the background. A judgement.
_SAMPLED_WINDOWS = 200


@dataclass(frozen=True)
class RecordingExperiment(Experiment):
    """`begun_with` is the framing of the run that it resumes, whose models may know no phases."""

    noun, unit = "recordings", "window"

    begun_with: Framing | None = None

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
            _ACTIONS_A_WINDOW * timed_action(float(np.median(lengths)), store.frame_rate(train)),
            _BRIEF_A_WINDOW * float(_typical_lengths(store, train).min()),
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
    def phases(self) -> bool:
        return not self.begun_with or self.begun_with.phases > 1

    @property
    def window(self) -> int:
        assert self.settings.window, "`make_plan` decides it"
        return self.settings.window

    def items(self, split: str, streams: str, augmented: bool) -> tuple[Batcher, np.ndarray]:
        where = self.store, self.splits[split], self.window, self.frame_rate
        batcher = WindowBatcher(
            *where, self.preprocessing, streams, self.augmentation(augmented), self.device, self.phases
        )
        return batcher, np.arange(0, len(batcher.labels), 1 if augmented else OVERLAP)

    def action_lengths(self) -> np.ndarray:
        return action_lengths(self.store, self.splits["train"])

    def set_head(self, model: nn.Module) -> None:
        add_frame_head(model, self.preprocessing.frames, PHASES if self.phases else 1)

    def described(self, checkpoint: Checkpoint) -> Checkpoint:
        framing = self.begun_with or choose_framing(self.store, self.splits["train"], self.window)
        return replace(checkpoint, framing=framing)

    def continuing(self, saved: Checkpoint) -> Experiment:
        return replace(self, begun_with=saved.framing)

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
            return PhaseLoss(self.loss) if self.phases else self.loss
        phases, evening = (PHASES, _EVENING) if self.phases else (1, 0)
        weight, smoothing = self.settings.background_weight, self.settings.label_smoothing
        return FrameLoss(len(self.store.classes) * phases, weight, smoothing, evening)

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
    """The cross-entropy of logits (N, labels + 1, T), whose last label, the background, has its own weight.

    Within a window, the frames of a long stretch of one label weigh less, by the power `evening` of its
    length. Every window weighs the same, so that the shares of several processes add up.
    """

    weights: Tensor

    def __init__(self, labels: int, background_weight: float, label_smoothing: float, evening: float) -> None:
        super().__init__()
        self.register_buffer("weights", torch.tensor([1.0] * labels + [background_weight]))
        self.label_smoothing, self.evening = label_smoothing, evening

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = F.cross_entropy(
            logits, labels, self.weights, reduction="none", label_smoothing=self.label_smoothing
        )
        stretches = F.pad((labels[:, 1:] != labels[:, :-1]).cumsum(1), (1, 0))
        lengths = (stretches[:, :, None] == stretches[:, None]).sum(2)
        shares = (lengths + 1.0) ** -self.evening
        return (losses * (shares / shares.mean(1, keepdim=True))).mean()


class PhaseLoss(nn.Module):
    """The user's loss `of_classes`, plus the cross-entropy of each frame's phase within its true class.

    It takes logits (N, classes * phases + 1, T) and labels (N, T) that count phases. `of_classes` gets logits
    (N, classes + 1, T) and labels that count classes, so it need not know of phases.
    """

    def __init__(self, of_classes: Loss) -> None:
        super().__init__()
        self.of_classes = of_classes

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        by_class, classes = class_logits(logits, PHASES), labels // PHASES
        of_phases = by_class.gather(1, classes[:, None]) - logits.gather(1, labels[:, None])
        return self.of_classes(by_class, classes) + of_phases.mean()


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
    lengths, labels = action_lengths(store, train), _action_labels(store, train)
    typical = _typical_lengths(store, train)
    quarter = timed_action(float(np.median(lengths)), store.frame_rate(train)) / 4
    short = min(float(np.quantile(lengths, 0.1)), float(typical.min()))
    shortest = max(int(min(0.6 * short, quarter)), 1)
    pauses = _pauses_between_repeats(store, train)
    bridge = int(min(quarter, np.quantile(pauses, 0.1) / 2) if pauses else quarter)
    spread = _NORMAL_DEVIATIONS * float(np.median(np.abs(np.log(lengths / typical[labels]))))
    return Framing(
        window, shortest, bridge, 1, _CONFIDENCE, tuple(typical.tolist()), max(spread, _LEAST_SPREAD)
    )


def _action_labels(store: ClipStore, recordings: np.ndarray) -> np.ndarray:
    labels = store.occurrences(recordings)[1]
    return labels[labels < len(store.classes)]


def _typical_lengths(store: ClipStore, recordings: np.ndarray) -> np.ndarray:
    """Each class's median length. One that does not occur has that of all actions."""
    lengths, labels = action_lengths(store, recordings), _action_labels(store, recordings)
    by_class = (lengths[labels == label] for label in range(len(store.classes)))
    return np.array([np.median(own if len(own) else lengths) for own in by_class])


def _pauses_between_repeats(store: ClipStore, recordings: np.ndarray) -> list[float]:
    assert store.annotations is not None
    pace = store.pace(store.frame_rate(recordings))
    return [
        max(later.start - earlier.end, 0) * pace[i]
        for i in recordings
        for earlier, later in pairwise(store.annotations[i].actions)
        if earlier.label == later.label
    ]
