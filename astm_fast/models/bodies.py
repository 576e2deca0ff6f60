"""From clips to bodies and back. Absent people, who are all alike within a slot, are computed once."""

import torch
from torch import Tensor, nn

from astm_fast.ops.batch_norm import batch_norm_reference
from astm_fast.ops.context import Context


def to_bodies(x: Tensor, norm: nn.Module) -> Tensor:
    """Normalise each (person, joint, channel) of `(N, C, T, V, M)`, and return `(N * M, T, V, C)`."""
    _, channels, _, joints, people = x.shape
    features = batch_norm_reference(x.permute(0, 2, 4, 3, 1).flatten(2), norm)
    return features.unflatten(2, (people, joints, channels)).transpose(1, 2).flatten(0, 1)


def find_absent(x: Tensor) -> Tensor:
    """Which slots of `(N, C, T, V, M)` hold nothing but zeros: `(N, M)`."""
    return ~x.flatten(1, 3).transpose(1, 2).contiguous().any(2)


def body_weights(absent: Tensor) -> Tensor:
    """1 for a person; for the first absent body of a slot, the number of absent ones; 0 for the others."""
    seen = absent.cumsum(0, dtype=torch.float32)
    return torch.where(absent, (seen == 1) * seen[-1:], 1).flatten()


def skipping(context: Context, absent: Tensor | None) -> Context:
    """The context in which the `absent` people, `(N, M)`, are computed once a slot. With `None`, all are."""
    return context._replace(absent=absent, bodies=None if absent is None else body_weights(absent))
