"""Stands in for the symbolic link astm_fast/kernels in a source tree without links.

Git on Windows checks the link out as a text file, and an sdist leaves it out. This module then makes the
top-level kernels/ folder importable as `astm_fast.kernels`. Where there is a link, or the real folder of an
installed package, Python, mypy and editors take that instead.
"""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parents[1] / "kernels")]
