"""Which back ends there are, and the choice of one. They know no op by name."""

from astm_fast.backends.selection import (
    BACKENDS,
    choose_backend,
    constant_when_compiled,
    fall_back,
    kernels_of,
    load_backend,
    needs_pytorch_ops,
    requested_backend,
    use_backend,
    warn_once,
    why_not,
    with_products_in,
)

__all__ = [
    "BACKENDS",
    "choose_backend",
    "constant_when_compiled",
    "fall_back",
    "kernels_of",
    "load_backend",
    "needs_pytorch_ops",
    "requested_backend",
    "use_backend",
    "warn_once",
    "why_not",
    "with_products_in",
]
