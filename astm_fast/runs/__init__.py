"""A trained run as data: its description, its task, and the files that hold them. NumPy only."""

from astm_fast.runs.clip_task import ClipTask
from astm_fast.runs.frame_task import FrameTask
from astm_fast.runs.loading import load_spec
from astm_fast.runs.spec import Framing, MemberSpec, RunSpec

__all__ = ["ClipTask", "FrameTask", "Framing", "MemberSpec", "RunSpec", "load_spec"]
