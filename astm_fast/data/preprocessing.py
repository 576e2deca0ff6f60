"""The public names of `pipeline.preprocessing`."""

from astm_fast.data.pipeline.preprocessing import Preprocessing, preprocess, preprocess_reference, repair_clip

__all__ = ["Preprocessing", "preprocess", "preprocess_reference", "repair_clip"]
