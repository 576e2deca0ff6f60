"""The engine that runs a checkpoint's modules in PyTorch, on any device."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from astm_fast.checkpoint import Checkpoint
from astm_fast.data.pipeline.model_input import preprocess
from astm_fast.data.pipeline.options import Crop
from astm_fast.data.pipeline.preprocessing import RepairedClip
from astm_fast.devices import choose_device
from astm_fast.engines.engine import BATCH_SIZE, Engine
from astm_fast.engines.member_model import MemberModel
from astm_fast.nn import Graphs

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}


class TorchEngine(Engine):
    """A checkpoint's members, frozen on `device`. Its `spec` is the checkpoint with those copies."""

    spec: Checkpoint

    def __init__(
        self, checkpoint: Checkpoint, device: str | torch.device = "cpu", precision: str = "fp32"
    ) -> None:
        if precision not in _DTYPES:
            raise ValueError(f"precision must be one of {', '.join(_DTYPES)}, not {precision!r}")
        self.device = choose_device(device, precision)
        self.batch_size = BATCH_SIZE[self.device.type]
        form = len(checkpoint.classes), self.device, _DTYPES[precision]
        self._models = [MemberModel(member.model, *form) for member in checkpoint.members]
        frozen = zip(checkpoint.members, self._models, strict=True)
        members = [replace(member, model=model.module) for member, model in frozen]
        self.spec = replace(checkpoint, members=members, progress=None)

    def model_input(self, clips: Sequence[RepairedClip], streams: str, crop: Crop = (0, 1)) -> Tensor:
        return preprocess(clips, self.spec.layout, self.spec.preprocessing, streams, crop, self.device)

    def run_member(self, member: int, x: Tensor) -> tuple[np.ndarray, np.ndarray]:
        logits, embeddings = self._models[member](x)
        return logits.float().cpu().numpy(), embeddings.float().cpu().numpy()

    def graphs(self, clip: RepairedClip, member: int) -> list[Graphs]:
        return self._models[member].graphs(self.model_input([clip], self.spec.members[member].streams))
