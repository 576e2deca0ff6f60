"""The compiled modules, loaded after PyTorch so that they share its OpenMP runtime."""

from astm_fast.bindings.extensions import load, why_not

__all__ = ["load", "why_not"]
