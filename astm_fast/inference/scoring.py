"""From model input to a run's scores. Evaluation and prediction both come through here."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from astm_fast.checkpoint import Checkpoint, weighted_mean
from astm_fast.data.pipeline.options import Crop
from astm_fast.inference.member_model import MemberModel

# Clips that are scored together, for each kind of device.
BATCH_SIZE = {"cpu": 16, "cuda": 128}
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}

# Gives the model input (N, C, T, V, M) of a batch of clips, for these streams and this crop.
InputMaker = Callable[[str, Crop], Tensor]


class BatchScores(NamedTuple):
    """Of N clips: calibrated, fused `logits` (N, classes), each member's own, and `familiarity` (N,).

    With a class for each frame, the logits are (N, classes, steps).
    """

    logits: np.ndarray
    member_logits: list[np.ndarray]
    familiarity: np.ndarray


class Scorer:
    """A checkpoint's members, frozen on `device`. Its own `checkpoint` holds those copies."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str = "fp32") -> None:
        if precision not in _DTYPES:
            raise ValueError(f"precision must be {' or '.join(_DTYPES)}, not {precision!r}")
        classes = len(checkpoint.classes)
        self.models = [
            MemberModel(member.model, classes, device, _DTYPES[precision]) for member in checkpoint.members
        ]
        members = [
            replace(member, model=model.module)
            for member, model in zip(checkpoint.members, self.models, strict=True)
        ]
        self.checkpoint = replace(checkpoint, members=members, progress=None)

    def __call__(self, make_input: InputMaker, crops: int = 1) -> BatchScores:
        """Score one batch. Each member's logits and embeddings are its means over `crops` temporal crops."""
        members = self.checkpoint.members
        inputs: dict[str, Tensor] = {}
        logits, familiarities = [], []
        for member, model in zip(members, self.models, strict=True):
            if member.streams not in inputs:
                each_crop = [make_input(member.streams, (crop, crops)) for crop in range(crops)]
                inputs[member.streams] = each_crop[0] if crops == 1 else torch.cat(each_crop)
            own_logits, embeddings = (_mean_over(crops, output) for output in model(inputs[member.streams]))
            logits.append(own_logits)
            if member.prototypes is None:
                familiarities.append(np.ones(len(embeddings)))
            else:
                familiarities.append(member.prototypes.familiarity(embeddings))
        familiarity = weighted_mean(familiarities, [member.weight for member in members])
        return BatchScores(self.checkpoint.fuse(logits), logits, familiarity)


def _mean_over(crops: int, output: Tensor) -> np.ndarray:
    """From (crops * N, ...) to (N, ...)."""
    values = output.float().cpu().numpy()
    return values if crops == 1 else values.reshape(crops, -1, *values.shape[1:]).mean(axis=0)
