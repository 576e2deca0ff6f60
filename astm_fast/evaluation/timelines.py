"""The scores of a run on uncut recordings: its timelines against the annotated ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from astm_fast.checkpoint import Checkpoint
from astm_fast.data.store import ClipStore
from astm_fast.engines.pytorch import TorchEngine
from astm_fast.evaluation.scores import class_numbers, is_rejected
from astm_fast.evaluation.segment_metrics import Timelines, score_timelines
from astm_fast.inference.segments import Segment
from astm_fast.inference.timeline import find_actions


@dataclass(frozen=True)
class TimelineScores:
    """`timelines` count frames as indices into each recording. `duplicates` are copies of a training one."""

    timelines: list[Timelines]
    duplicates: int = 0
    classes: Sequence[str] = ()

    @classmethod
    def joined(cls, parts: Sequence["TimelineScores"]) -> "TimelineScores":
        """Those of several runs with the same classes, as of one."""
        timelines = [recording for part in parts for recording in part.timelines]
        return cls(timelines, sum(part.duplicates for part in parts), parts[0].classes)

    def summary(self) -> dict[str, Any]:
        occurring = {action.label for recording in self.timelines for action in recording.true}
        untested = [name for name in self.classes if name not in occurring]
        return score_timelines(self.timelines) | {"duplicates": self.duplicates, "untested": untested}


def score_recordings(
    checkpoint: Checkpoint,
    store: ClipStore,
    indices: np.ndarray,
    device: torch.device,
    duplicates: int = 0,
    precision: str = "fp32",
    min_familiarity: float | None = None,
) -> TimelineScores:
    """Find the actions in the recordings of `store` at `indices`, as `Recognizer.timeline` does."""
    assert store.annotations is not None
    engine, classes = TorchEngine(checkpoint, device, precision), checkpoint.task.actions
    labels = {action.label for i in indices for action in store.annotations[i].actions}
    labels -= {label for label in labels if is_rejected(label, classes)}
    taught = {label: classes[number] for label, number in class_numbers(classes, labels).items()}
    timelines, form = [], checkpoint.preprocessing
    for i in indices:
        true = [
            Segment(start, end, taught[label])
            for start, end, label in store.annotations[i].actions
            if label in taught
        ]
        clip = store[i].to_form(checkpoint.layout, form.dims, form.scored)
        found = find_actions(engine, clip, min_familiarity=min_familiarity)
        timelines.append(Timelines(store.ids[i], true, found, 0, int(store.frames[i])))
    return TimelineScores(timelines, duplicates, classes)
