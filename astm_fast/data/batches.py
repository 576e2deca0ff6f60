"""The public name of `pipeline.batches`' batcher."""

from astm_fast.data.pipeline.batches import Batcher

__all__ = ["Batcher"]
