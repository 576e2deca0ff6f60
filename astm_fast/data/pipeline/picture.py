"""The shape of the picture that a clip's coordinates are fractions of, as far as its bones tell.

Coordinates from 0 to 1 divide x by the picture's width and y by its height, and no file says what those were.
A picture's *aspect* is its height over its width. With y multiplied by it, bones have their true lengths,
however the body leans. As in `repair`, points are `x` (C, N, M, T, V), in NumPy or PyTorch.
"""

from astm_fast.data.array_ops import Array, cast, namespace
from astm_fast.data.pipeline.options import PreprocessingOptions
from astm_fast.layouts import Layout

# The shapes of the usual cameras' pictures, upright and on their side.
ASPECTS = (9 / 16, 3 / 4, 1, 4 / 3, 16 / 9)
# The numbers below are judgements. Stored runs depend on them: see `REPAIR_VERSION` before a change.
# Fractions of a picture stay below this, even for joints outside it. Pixels do not.
PIXELS_FROM = 10
# Another aspect must leave at most this share of the misfit, and remove at least this much of it.
_MOST_LEFT, LEAST_GAIN = 0.75, 0.06
# Some aspect or other suits any few bones.
_LEAST_BONES = 6


def bone_squares(x: Array, layout: Layout) -> Array:
    """The mean squared width and height (2, N, V + 1) of the main person's bones; 0 for one never seen.

    The last is the span of the shoulders, where the layout's neck lies between them and no bone joins them.
    """
    xp, body = namespace(x), x[:2, :, 0]
    starts, ends = [*layout.parents, layout.neck[0]], [*range(layout.num_joints), layout.neck[1]]
    bones = body[..., ends] - body[..., starts]
    seen = bones == bones
    return xp.where(seen, bones * bones, 0).sum(2) / cast(seen.sum(2).clip(min=1), x)


def bone_lengths(squares: Array, aspects: Array) -> Array:
    """The lengths (N, A, bones) that `bone_squares` gives in pictures of each of the `aspects` (A)."""
    widths, heights = squares[0][:, None], squares[1][:, None]
    return namespace(squares).sqrt(widths + heights * (aspects * aspects)[:, None])


def misfit(lengths: Array, usual: Array) -> Array:
    """By what share `lengths` (..., bones) differ from the `usual` ones, at any scale.

    It is a root mean square in which a bone weighs as much as it is long, and one of length 0 nothing.
    """
    xp = namespace(lengths)
    compared = (lengths > 0) & (usual > 0)
    found, expected = (_shares(xp.where(compared, bones, 0)) for bones in (lengths, usual))
    return xp.sqrt(((found - expected) ** 2 / xp.where(compared, expected, 1)).sum(-1))


def _shares(lengths: Array) -> Array:
    total = lengths.sum(-1)[..., None]
    return lengths / namespace(lengths).where(total > 0, total, 1)


def match_picture(x: Array, layout: Layout, preprocessing: PreprocessingOptions) -> Array:
    """Stretch y to the training clips' picture, where the bones clearly speak for another. Else leave it."""
    xp = namespace(x)
    aspects = cast([preprocessing.aspect, *ASPECTS], x)
    lengths = bone_lengths(bone_squares(x, layout), aspects)
    misfits = misfit(lengths, cast(preprocessing.bone_lengths, x))
    as_it_is, least = misfits[:, 0], xp.amin(misfits, axis=1)
    clear = (least < _MOST_LEFT * as_it_is) & (least < as_it_is - LEAST_GAIN)
    clear = clear & ((lengths[:, 0] > 0).sum(1) >= _LEAST_BONES)
    if not preprocessing.in_fractions:
        clear = clear & ~(abs(x[:2]) >= PIXELS_FROM).any(0).any(3).any(2).any(1)
    stretch = xp.where(clear, aspects[misfits.argmin(1)] / preprocessing.aspect, 1)
    return xp.concatenate([x[:1], x[1:2] * stretch[:, None, None, None], x[2:]])
