"""The public names of `pipeline.preprocessing` and `pipeline.model_input`."""

from astm_fast.data.pipeline.model_input import preprocess, preprocess_reference
from astm_fast.data.pipeline.preprocessing import Preprocessing, repair_clip

__all__ = ["Preprocessing", "preprocess", "preprocess_reference", "repair_clip"]
