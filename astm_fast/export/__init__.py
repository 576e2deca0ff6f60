"""Writing a trained run as a file that other runtimes read."""

from astm_fast.export.graph import Pipeline
from astm_fast.export.tracing import export_program
from astm_fast.export.writing import export

__all__ = ["Pipeline", "export", "export_program"]
