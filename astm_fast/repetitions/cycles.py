"""The stretches, of any length, in which a posture goes out and comes back.

A stretch is cut into eight bins, with one more on either side. Going out and back is one period of a cosine
over the eight, in whichever direction of the features. Its `fit` is the share of the stretch's variance that
this explains, so it is near 1 for a clean cycle of any size, and low for noise, a drift or a sudden jump.
"""

from typing import NamedTuple

import numpy as np

from astm_fast.repetitions.postures import Postures

# Stretches last from so many seconds to so many. They lie one bin apart.
SHORTEST_SECONDS, LONGEST_SECONDS, BINS = 0.3, 30.0, 8
_LENGTHS_AN_OCTAVE = 3
# A stretch has a frame for each bin. A slow camera's may have down to half as many, if it lasts this long.
_SPARSE_SECONDS = 0.8
# Only a hop moves the whole body without a change of posture, and gravity keeps it this short.
_LONGEST_HOP_SECONDS = 1.0

# The numbers below were chosen on half of the RepCount recordings: see benchmarks/repetitions.py.
# Movement of this share of the body's radius, as a root mean square, is as likely to be jitter.
_JITTER = 0.04
# So is the jitter that the median removes, if a stretch has this many frames. More frames average it out.
_JITTER_FRAMES = 20
# It is measured from so many frames before a stretch, since a few frames of noise can be smooth by chance.
_JITTER_MEMORY = 32
# A coordinate weighs 1 / (its variance + this share of the mean variance), so that no wild joint decides.
_EVENNESS = 1.0
# The sine's share in the fit. Circles have one, and so has a movement that is quicker one way.
_SINE_SHARE = 0.75
# The penalty for moving on beyond the ends, and how much is free, in the cosine's variances. A whole
# cycle between two rests moves on by 0.2, and its top half by 3.
_OVERRUN_COST, _FREE_OVERRUN = 2.0, 0.2
# A stretch that fits worse is not considered.
_LEAST_FIT = 0.15


class Cycles(NamedTuple):
    """Candidates, in the order in which they become `known`: each field has a row for each.

    `directions` holds the features' cosine terms and then their sine terms. Its length is nearly 1, and less
    for a movement that is small enough to be jitter.
    """

    starts: np.ndarray
    ends: np.ndarray
    known: np.ndarray
    fits: np.ndarray
    directions: np.ndarray


def _filters() -> np.ndarray:
    """Rows over a stretch's ten bins, which `_fit` names. The square of a wave's term is its variance."""
    phase, one_bin = 2 * np.pi * (np.arange(BINS) + 0.5) / BINS, np.eye(BINS + 2)
    waves = 2**0.5 * np.array([np.cos(phase), np.sin(phase), np.cos(2 * phase)])
    cosine, sine, second_cosine, mean = np.pad([*waves, np.ones(BINS)], ((0, 0), (1, 1))) / BINS
    gap, overrun = (one_bin[1] - one_bin[-2]) / 2, one_bin[0] - one_bin[1] + one_bin[-1] - one_bin[-2]
    return np.array([cosine, sine, second_cosine, gap, overrun, mean], np.float32)


_FILTERS = _filters()


def find_cycles(postures: Postures, after: int, until: int, fps: float, final: bool) -> Cycles:
    """Those that become known after `after` frames and by `until`; if `final`, all the rest too.

    A candidate fits better than those one bin earlier and later, so it is known two bins after its end.
    """
    seconds = np.array([_SPARSE_SECONDS, SHORTEST_SECONDS, LONGEST_SECONDS])
    steps = np.log2(seconds * fps / BINS) * _LENGTHS_AN_OCTAVE
    shortest, longest = np.ceil(steps[1:]).clip(min=min(max(round(steps[0]), -_LENGTHS_AN_OCTAVE), 0))
    widths = 2 ** (np.arange(shortest, longest + 1) / _LENGTHS_AN_OCTAVE)
    # Edge k of a width lies at floor(k * width). These are the first and the last that are reached now.
    first, last = (np.ceil((frames + 1) / widths).astype(int) for frames in (after, until))
    last = last - 1 + 4 * final
    if not (due := last >= first).any():
        return Cycles(*np.empty((len(Cycles._fields), 0)))
    # One row of all the edges, so that all lengths take the same few array operations.
    span = BINS + 4
    counts = (last - first + 1 + span)[due]
    place = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    widths = np.repeat(widths[due], counts)
    edges = np.floor((np.repeat(first[due], counts) - span + place) * widths).astype(int)

    bins, lengths = postures.means(edges), widths[BINS + 2 :] * BINS
    jitter = postures.jitter(edges[1 : -BINS - 1] - _JITTER_MEMORY, edges[BINS + 1 : -1])
    noise = _JITTER**2 + _JITTER_FRAMES * jitter**2 / lengths
    fits, terms = _fit(bins, noise, lengths <= _LONGEST_HOP_SECONDS * fps, postures.dims)
    best = (
        (fits[1:-1] >= np.maximum(fits[:-2], _LEAST_FIT)) & (fits[1:-1] > fits[2:]) & (place[span:] >= span)
    )
    rows = np.flatnonzero(best) + 1
    rows = rows[np.argsort(edges[rows + BINS + 3], kind="stable")]
    directions = np.concatenate(terms[:, :, rows]).T.copy()
    directions /= np.sqrt(np.einsum("nd,nd->n", directions, directions) + noise[rows])[:, None]
    return Cycles(edges[rows + 1], edges[rows + BINS + 1], edges[rows + BINS + 3], fits[rows], directions)


def _fit(
    bins: np.ndarray, noise: np.ndarray, is_brief: np.ndarray, dims: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each of N runs of ten `bins`: its fit, and its weighted cosine and sine (2, features, N)."""
    count, width = len(is_brief), bins.shape[1]
    bins = np.ascontiguousarray(bins.T)
    runs = np.empty((BINS + 2, width, count), np.float32)
    for shift, run in enumerate(runs):  # about one of its own bins, or float32 would lose the variance
        np.subtract(bins[:, shift : shift + count], bins[:, 1 : 1 + count], out=run)
    runs[:, -dims:] *= is_brief
    terms = (_FILTERS @ runs.reshape(BINS + 2, -1)).reshape(len(_FILTERS), width, count)
    variances = np.einsum("kdn,kdn->dn", runs[1:-1], runs[1:-1]) / BINS - np.square(terms[-1])
    total = variances.sum(axis=0) + 1e-12
    weights = 1 / (variances + _EVENNESS / width * total)
    terms = terms[:-1]
    terms *= np.sqrt(weights * (total / (np.einsum("dn,dn->n", weights, variances) + 1e-12)))

    cosine, sine, second_cosine, gap = np.einsum("kdn,kdn->kn", terms[:-1], terms[:-1])
    overrun = np.maximum(np.einsum("dn,dn->n", terms[-1], terms[0]) - _FREE_OVERRUN * cosine, 0)
    # A curved path, or a pause at either end, adds a second harmonic. On its own that is two cycles.
    curved = np.minimum(second_cosine, cosine)
    # A drift has a sine too, but leaves a gap between the first bin and the last.
    explained = cosine + curved + _SINE_SHARE * (sine - gap) - _OVERRUN_COST * overrun
    return explained / (total + noise), terms[:2]
