"""The shape of the picture that a clip's coordinates are fractions of, as far as its bones tell.

Coordinates from 0 to 1 divide x by the picture's width and y by its height, and no file says what those were.
A picture's *aspect* is its height over its width. With y multiplied by it, bones have their true lengths,
however the body leans. As in `repair`, points are `x` (C, N, M, T, V), in NumPy or PyTorch.
"""

from typing import Any

from astm_fast.data.array_ops import Array, arange, cast, namespace, permute, surely
from astm_fast.data.missing import is_sentinel
from astm_fast.data.pipeline.options import Picture, PreprocessingOptions, check_picture
from astm_fast.layouts import Layout

# The shapes of the usual cameras' pictures, upright and on their side.
ASPECTS = (9 / 16, 3 / 4, 1, 4 / 3, 16 / 9)
# A misfit counts so many times in each, since videos are mostly 16:9 or 9:16. Chosen on Penn Action's
# training clips, where it finds those two in 83 to 87% of the clips, and an even weight in 71 to 75%.
_RARITY = (1, 1.1, 1.2, 1.1, 1)
# The numbers below are judgements. Stored runs depend on them: see `REPAIR_VERSION` before a change.
# Fractions of a picture stay below this, even for joints outside it. Pixels do not.
PIXELS_FROM = 10
# Fractions of a picture have over this share of their points above 0. Estimators guess at joints outside it.
INSIDE_SHARE = 0.9
# A shape such as 16 by 9 is enlarged to this, so that its points count as pixels.
_LEAST_PIXELS = 1000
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
    """The lengths (N, A, bones) that `bone_squares` gives in pictures of the `aspects`, (A) or (N, A)."""
    widths, heights = squares[0][:, None], squares[1][:, None]
    return namespace(squares).sqrt(widths + heights * (aspects * aspects)[..., None])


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


def _may_be_fractions(x: Array) -> Array:
    return ~(abs(x[:2]) >= PIXELS_FROM).any(0).any(3).any(2).any(1)


def to_pixels(points: Array, dims: int, picture: Picture) -> Array:
    """Raw clips (N, M, T, V, C) in pixels of that `picture`, where they are in fractions of it."""
    width, height = (side * max(_LEAST_PIXELS / max(picture), 1) for side in picture)
    xp, channel = namespace(points), arange(points.shape[4], points)
    # MediaPipe measures z like x.
    sides = xp.where(channel == 1, cast(height, points), xp.where(channel < dims, cast(width, points), 1))
    # Once stretched, the mark of a missing joint would pass for a place.
    placed = ~is_sentinel([points[..., axis] for axis in range(dims)])[..., None]
    fractions = _may_be_fractions(permute(xp.where(placed, points[..., :2], 0), 4, 0, 1, 2, 3))
    return xp.where(fractions[:, None, None, None, None] & placed, points * sides, points)


def check_takes_picture(preprocessing: PreprocessingOptions, picture: Any) -> Picture | None:
    """`picture` as a width and a height, or None, unless it could only distort what the run is given."""
    unknown_units = not preprocessing.bone_lengths and (
        preprocessing.dims == 3 or preprocessing.repair != "full"
    )
    if picture is not None and unknown_units:
        raise ValueError(
            "this run cannot use a picture's shape: it learnt from points in space, or without the full "
            "repair; give it points in the units of its training clips"
        )
    return check_picture(picture)


def match_picture(x: Array, layout: Layout, preprocessing: PreprocessingOptions) -> Array:
    """Stretch y from the picture that the clip's bones speak for to that of the training clips."""
    xp, own, small = namespace(x), preprocessing.aspect, _may_be_fractions(x)
    if not preprocessing.in_fractions and surely(~small):
        return x
    # The first is expected, and another must fit clearly better.
    aspects = cast([own, *ASPECTS], x) * xp.ones_like(x[0, :, 0, :1, 0])
    if preprocessing.repair_version > 1:
        # Pixels are square. All that is in doubt then is the training picture, unless that was stated.
        for_pixels = [1, *(1 if preprocessing.picture else own / other for other in ASPECTS)]
        aspects = xp.where(small[:, None], aspects, cast(for_pixels, x))
    lengths = bone_lengths(bone_squares(x, layout), aspects)
    misfits = misfit(lengths, cast(preprocessing.bone_lengths, x))
    expected, least = misfits[:, 0], xp.amin(misfits, axis=1)
    choice = misfits.argmin(1) * ((least < _MOST_LEFT * expected) & (least < expected - LEAST_GAIN))
    if not preprocessing.in_fractions:
        choice = choice * small
        if preprocessing.repair_version > 1:  # fractions are seldom those of a square, so none is expected
            likeliest = 1 + (misfits[:, 1:] * cast(_RARITY, x)).argmin(1)
            choice = xp.where(small & _are_inside(x), likeliest, choice)
    choice = choice * ((lengths[:, 0] > 0).sum(1) >= _LEAST_BONES)
    stretch = xp.where(choice[:, None] == arange(1 + len(ASPECTS), x), aspects, 0).sum(1) / own
    return xp.concatenate([x[:1], x[1:2] * stretch[:, None, None, None], x[2:]])


def _are_inside(x: Array) -> Array:
    """Whether a clip's points are nearly all above 0, as a picture's are, and centred ones are not."""
    inside, seen = (x[0] >= 0) & (x[1] >= 0), x[0] == x[0]
    return cast(inside.sum((1, 2, 3)), x) > INSIDE_SHARE * cast(seen.sum((1, 2, 3)), x)
