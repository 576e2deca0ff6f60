"""The engine that runs an export on the C++ kernels, with no PyTorch."""

from collections.abc import Sequence

import numpy as np

from astm_fast.bindings import extensions
from astm_fast.bindings.streams import stream_channels
from astm_fast.data.pipeline.options import Crop
from astm_fast.data.pipeline.preprocessing import RepairedClip
from astm_fast.data.readers.errors import naming
from astm_fast.engines.engine import Engine
from astm_fast.engines.native import NativeModel, model_input
from astm_fast.runs.exported import ExportedRun
from astm_fast.runs.frame_task import FrameTask
from astm_fast.runs.spec import MemberSpec


class NativeEngine(Engine):
    """An export's members, checked and with their weights packed for this processor."""

    def __init__(self, run: ExportedRun) -> None:
        self.spec = run
        with naming(run.name):
            if reason := extensions.why_not("_cpu"):
                raise ValueError(f"an export needs the C++ kernels, but {reason}")
            self._models = [NativeModel(*recording) for recording in run.recordings]
            if len(self._models) != len(run.members) or not all(map(self._fits, run.members, self._models)):
                raise ValueError("its models do not fit its description; export it again")

    def model_input(self, clips: Sequence[RepairedClip], streams: str, crop: Crop = (0, 1)) -> np.ndarray:
        return model_input(clips, self.spec.layout, self.spec.preprocessing, streams, crop)

    def run_member(self, member: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._models[member](x)

    def _fits(self, member: MemberSpec, model: NativeModel) -> bool:
        run, form = self.spec, self.spec.preprocessing
        channels = stream_channels(member.streams, form.dims, form.scored)
        logits = (
            (len(run.task.background), form.frames)
            if isinstance(run.task, FrameTask)
            else (len(run.classes),)
        )
        return (
            model.input_shape == (channels, form.frames, run.layout.num_joints, form.num_person)
            and model.logits_shape == logits
            and (not member.prototypes or member.prototypes.centre.shape == (model.embedding_width,))
        )
