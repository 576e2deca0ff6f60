"""Which primitives run where, and why not."""

from astm_fast.backends.selection import (
    BACKENDS,
    choose_backend,
    fall_back,
    kernels_of,
    requested_backend,
    use_backend,
    warn_once,
    why_not,
)

__all__ = [
    "BACKENDS",
    "choose_backend",
    "fall_back",
    "kernels_of",
    "requested_backend",
    "use_backend",
    "warn_once",
    "why_not",
]
