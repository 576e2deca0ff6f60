"""What NumPy and PyTorch spell differently, for code that is written once and runs on both.

NumPy is several times quicker on one small clip, and only PyTorch can be traced into an exported graph.
Such code keeps to the functions that the two share, which it takes from `namespace(array)`.
"""

import sys
from types import ModuleType
from typing import Any

import numpy as np

# A NumPy array or a tensor.
Array = Any


def namespace(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def surely(condition: Array) -> bool:
    """Whether a NumPy `condition` holds everywhere, so that a step can be skipped.

    A tensor always gives False, because a traced graph cannot branch on its data.
    """
    return isinstance(condition, np.ndarray) and bool(condition.all())


def arange(count: int, like: Array) -> Array:
    if isinstance(like, np.ndarray):
        return np.arange(count)
    return namespace(like).arange(count, device=like.device)


def cast(values: Array, like: Array) -> Array:
    """Numbers or an array, with the type and on the device of `like`."""
    if isinstance(like, np.ndarray):
        return np.asarray(values, like.dtype)
    return namespace(like).as_tensor(values, dtype=like.dtype, device=like.device)


def matmul(left: Array, right: Array) -> Array:
    """Of two matrices. NumPy's `@` would leave its threads spinning, and slow the next model call."""
    return np.einsum("ij,jk->ik", left, right) if isinstance(left, np.ndarray) else left @ right


def permute(array: Array, *axes: int) -> Array:
    """The array with its axes in this order, in contiguous memory."""
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array.transpose(axes))
    return array.permute(axes).contiguous()


def take_frames(values: Array, frames: Array) -> Array:
    """`values` (..., N, M, T, V) at `frames` (N, M, count, V), where an axis of size 1 is broadcast."""
    clips, people, length, joints = values.shape[-4:]
    if not isinstance(values, np.ndarray):
        shape = (*values.shape[:-2], -1, max(joints, frames.shape[-1]))
        # Each operation slows an export, even one that changes nothing.
        return (values if joints == shape[-1] else values.expand(shape)).gather(-2, frames.expand(shape))
    if frames.size == frames.shape[2]:
        return values.take(frames.ravel(), axis=-2)
    # One flat index is several times quicker than `take_along_axis`.
    starts = np.arange(clips * people).reshape(clips, people, 1, 1) * (length * joints) + np.arange(joints)
    return values.reshape(*values.shape[:-4], -1).take(starts + frames * joints, axis=-1)


def earlier(values: Array, frames: int) -> Array:
    """`values` (..., T, V) as they were so many frames before. The first frame stands in for earlier ones."""
    t = (arange(values.shape[-2], values) - frames).clip(min=0)
    return values.take(t, axis=-2) if isinstance(values, np.ndarray) else values.index_select(-2, t)


def take_people(values: Array, people: Array) -> Array:
    """`values` (C, N, M, T, V) of `people` (N, count)."""
    if isinstance(values, np.ndarray):
        return values[:, np.arange(len(people))[:, None], people]
    channels, _, _, frames, joints = values.shape
    return values.gather(2, people[None, :, :, None, None].expand(channels, -1, -1, frames, joints))
