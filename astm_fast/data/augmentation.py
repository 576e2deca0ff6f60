"""The public name of `pipeline.augmentation`'s settings."""

from astm_fast.data.pipeline.augmentation import Augmentation

__all__ = ["Augmentation"]
