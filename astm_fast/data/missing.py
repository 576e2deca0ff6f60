"""The marks that pose estimators leave where they found no joint. Arrays may be NumPy's or PyTorch's."""

from collections.abc import Sequence

from astm_fast.data.array_ops import Array, namespace, surely

# A joint is missing if its confidence is below this share of the highest in its clip.
LEAST_CONFIDENCE = 0.1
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


def relative_confidence(confidence: Array) -> Array:
    """Confidences (N, M, T, V) as shares of their clip's highest, which is the same on any scale."""
    xp = namespace(confidence)
    confidence = xp.where(confidence > 0, confidence, 0)
    highest = xp.amax(confidence, axis=(1, 2, 3), keepdims=True)
    return confidence / xp.where(highest > 0, highest, 1)
