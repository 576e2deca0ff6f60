"""The marks that pose estimators leave where they found no joint. Arrays may be NumPy's or PyTorch's."""

from collections.abc import Sequence

from astm_fast.data.array_ops import Array, namespace, surely, take_frames

# All three numbers are judgements. Stored runs depend on them: see `REPAIR_VERSION` before a change.
# A joint is missing if its confidence is below this, or below this share of its clip's top confidence.
LEAST_CONFIDENCE = 0.2
# The top confidence is this percentile, so that a stray value does not set the scale.
_TOP_PERCENTILE = 95
# No picture is this many pixels wide and high, and no camera sees this many millimetres along every axis.
_LARGE_SENTINEL = 9999


def is_sentinel(coordinates: Sequence[Array]) -> Array:
    """Where x, y and perhaps z are all one whole number that stands for "none", such as -1 or 9999."""
    first = coordinates[0]
    same = first == coordinates[1]
    for other in coordinates[2:]:
        same = same & (first == other)
    if surely(~same):
        return same
    return same & (first == namespace(first).floor(first)) & ((first < 0) | (first >= _LARGE_SENTINEL))


def rate_confidence(confidence: Array) -> tuple[Array, Array]:
    """Confidences (N, M, T, V) as shares of their clip's top one, and where they are high enough to believe.

    The shares are the same on any scale. No estimator's scale ends below 1, so a clip that is doubtful
    throughout is not believed for want of anything better.
    """
    xp = namespace(confidence)
    confidence = xp.where(confidence > 0, confidence, 0)
    row = confidence.reshape(confidence.shape[0], 1, -1, 1)
    count = (row > 0).sum(2)[:, :, None]
    place = ((count - 1).clip(min=0) * (100 - _TOP_PERCENTILE) + 99) // 100
    top = take_frames(row, take_frames(xp.argsort(-row, 2), place))
    shares = (confidence / xp.where(top > 0, top, 1)).clip(max=1)
    return shares, confidence >= LEAST_CONFIDENCE * top.clip(min=1)
