"""Runs a recorded model on the C++ kernels and NumPy alone. `engines.recorder` makes the recording."""

from astm_fast.engines.native.features import model_input
from astm_fast.engines.native.model import NativeModel

__all__ = ["NativeModel", "model_input"]
