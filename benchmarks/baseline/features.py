"""The input streams, as tensor expressions. NaN marks a missing joint and spreads to what is made from it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.baseline.common import Skeleton


def shifted(x: Tensor, frames: int) -> Tensor:
    """`x[t + frames]`, held at the ends of the clip."""
    length = x.shape[2]
    return x[:, :, (torch.arange(length, device=x.device) + frames).clamp(0, length - 1)]


def length(x: Tensor) -> Tensor:
    return x.square().sum(1, keepdim=True).sqrt()


def stream_parts(x: Tensor, skeleton: Skeleton, stream: str) -> list[Tensor]:
    def landmark(joints: Sequence[int]) -> Tensor:
        return x[:, :, :, list(joints)].mean(3, keepdim=True)

    def part_roots() -> Tensor:
        upper = torch.tensor(skeleton.upper, device=x.device)[:, None]
        return torch.where(upper, landmark(skeleton.neck), landmark(skeleton.hip))

    if stream == "joint":
        return [x]
    if stream == "joint_motion":
        return [shifted(x, 1) - x]
    if stream == "joint9":
        return [x - landmark(skeleton.centre), x - x.nanmean((2, 3), keepdim=True), x - part_roots()]
    if stream == "motion9":
        ahead = shifted(x, 2)
        return [shifted(x, 1) - x, ahead - x, ahead - 2 * x + shifted(x, -2)]

    bone = x - x[:, :, :, list(skeleton.parents)]
    if stream == "bone":
        return [bone]
    if stream == "bone_motion":
        return [shifted(bone, 1) - bone]
    size = length(bone)
    angles = torch.where(size > 0, (bone / size).clamp(-1, 1).acos(), 0)
    shape = [size, angles, length(x - part_roots()), length(x - landmark(skeleton.centre))]
    return {"bone9": [bone, *shape], "bone6": shape}[stream]


def high_order_features(
    x: Tensor, skeleton: Skeleton, streams: Sequence[str], scored: bool = False
) -> Tensor:
    """From points `(N, C, T, V, M)` to the streams as channels. With `scored`, each ends in the score."""
    x = x.masked_fill(x.isnan().any(1, keepdim=True), torch.nan)
    points, score = (x[:, :-1], [x[:, -1:]]) if scored else (x, [])
    parts = [part for stream in streams for part in stream_parts(points, skeleton, stream) + score]
    return torch.cat(parts, 1).nan_to_num(0.0)


def stream_channels(stream: str, dims: int, scored: bool) -> int:
    channels = {"joint9": 3 * dims, "motion9": 3 * dims, "bone9": 2 * dims + 3, "bone6": dims + 3}
    return channels.get(stream, dims) + scored
