"""Another name for `astm_fast.export`. It needs PyTorch, so nothing in `inference` may import it."""

from astm_fast.export import Pipeline, export, export_program

__all__ = ["Pipeline", "export", "export_program"]
