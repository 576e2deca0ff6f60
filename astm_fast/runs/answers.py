"""From the members' logits and embeddings to a run's answer. Engines and exported graphs share this code."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from astm_fast.data.array_ops import Array, namespace
from astm_fast.data.classes import class_key, is_unknown
from astm_fast.runs.spec import RunSpec

Spec = TypeVar("Spec", bound=RunSpec)

# An added class has the logit of the likeliest trained class, plus the slope times its lead in cosine over
# the nearest trained class. Few clips give a rough mean, so it gets a head start. Both were chosen on
# validation tasks with classes left out: the slope for the likelihood, and the head start so that the
# trained classes lose under two points.
_SLOPE, _HEAD_START = 15.0, 0.05


def answer(run: RunSpec, logits: Sequence[Array], embeddings: Sequence[Array]) -> tuple[Array, Array]:
    """The calibrated logits (N, `run.outputs`) and the familiarity (N,), but for the test of the posture.

    Args:
        logits, embeddings: an array or a tensor from each member, in their order.
    """
    fused = run.fuse(logits)
    xp, cosines, likenesses = namespace(fused), [], []
    for member, own in zip(run.members, embeddings, strict=True):
        if member.prototypes:
            cosines.append(member.prototypes.cosines(own))
            likenesses.append(member.prototypes.likeness(cosines[-1]))
        else:
            likenesses.append(xp.ones_like(own[:, 0]))
    familiarity = run.likeness.familiarity(run.mean(likenesses))
    if count := len(run.added):
        mean = run.mean(cosines)
        leads = mean[:, -count:] - xp.amax(mean[:, :-count], axis=1)[:, None] + _HEAD_START
        fused = xp.concatenate([fused, xp.amax(fused, axis=1)[:, None] + _SLOPE * leads], axis=1)
    if rejected := run.rejected_columns:
        actions = fused[:, [column for column in range(fused.shape[1]) if column not in rejected]]
        lead = xp.amax(actions, axis=1) - xp.amax(fused[:, rejected], axis=1)
        # The likeliest action's probability, against "unknown" alone.
        return actions, xp.minimum(familiarity, (1 + xp.tanh(lead / 2)) / 2)
    return fused, familiarity


def check_new_class(run: RunSpec, name: object) -> None:
    """Refuse what `with_class` cannot do, before any clip is read."""
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f"a class needs a name, not {name!r}")
    if run.task.per_frame:
        raise ValueError("only a run of cut clips takes a new class; this one gives a class for each frame")
    if not all(member.prototypes for member in run.members):
        raise ValueError("only a calibrated run takes a new class; see `astm_fast.training.calibrate`")
    if same := [old for old in run.outputs if class_key(old) == class_key(name)]:
        raise ValueError(f"the run already has the class {same[0]!r}")


def with_class(run: Spec, name: str, embeddings: Sequence[np.ndarray], bodies: Sequence[np.ndarray]) -> Spec:
    """A run with the same models and one more class. The name "unknown" adds examples of what to reject.

    Args:
        embeddings: each member's (N, width), of the new class's clips.
        bodies: the repaired coordinates (T, V, D) of each clip's main person.
    """
    is_action = not is_unknown(name)
    members = [
        replace(member, prototypes=member.prototypes and member.prototypes.with_mean(own, is_action))
        for member, own in zip(run.members, embeddings, strict=True)
    ]
    run = replace(run, members=members, added=(*run.added, name))
    if not is_action:
        return replace(run, rejects=True)
    posture = run.posture and run.posture.widened(bodies, np.zeros(len(bodies)), run.layout)
    return replace(run, posture=posture, long_frames=max(run.long_frames, *map(len, bodies)))
