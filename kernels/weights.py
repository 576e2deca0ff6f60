"""All of a model's weights, cast and laid out for the products in one launch."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from astm_fast.kernels.launch import cdiv, launch, starts
from astm_fast.kernels.rows import begin
from astm_fast.kernels.tiles import Tile

_ELEMENTS = 1024  # of a program; an untimed judgement
_AT_ONCE = 128  # two pointers each, and a kernel's arguments have 4 KB


@triton.jit
def _cast_weights(
    parameters: tl.tuple,
    outs: tl.tuple,
    FIRST_PROGRAMS: constexpr,
    SIZES: constexpr,
    AREAS: constexpr,
    TAPS: constexpr,
    ELEMENTS: constexpr,
    SM: constexpr,
) -> None:
    """An area is `C_out * C_in`. The taps are a parameter's last axis, and come before the area in `outs`."""
    program = begin(SM)
    for i in tl.static_range(len(parameters)):
        if (program >= FIRST_PROGRAMS[i]) & (program < FIRST_PROGRAMS[i + 1]):
            index = (program - FIRST_PROGRAMS[i]) * ELEMENTS + tl.arange(0, ELEMENTS)
            source = index
            if TAPS[i] > 1:
                matrix = index // AREAS[i]
                source = (matrix // TAPS[i] * AREAS[i] + index % AREAS[i]) * TAPS[i] + matrix % TAPS[i]
            tl.store(outs[i] + index, tl.load(parameters[i] + source, index < SIZES[i]), index < SIZES[i])


def cast_weights(parameters: Sequence[Tensor], taps: Sequence[int], outs: Sequence[Tensor]) -> None:
    for first in range(0, len(parameters), _AT_ONCE):
        some = slice(first, first + _AT_ONCE)
        sizes = tuple(out.numel() for out in outs[some])
        first_programs = starts([cdiv(size, _ELEMENTS) for size in sizes])
        launch(
            _cast_weights,
            first_programs[-1],
            Tile(stages=1),
            tuple(parameters[some]),
            tuple(outs[some]),
            FIRST_PROGRAMS=first_programs,
            SIZES=sizes,
            AREAS=tuple(out.shape[1:].numel() for out in outs[some]),
            TAPS=tuple(taps[some]),
            ELEMENTS=_ELEMENTS,
        )
