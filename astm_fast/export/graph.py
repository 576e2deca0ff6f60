"""The module that is traced: a whole run in plain PyTorch."""

import torch
from torch import Tensor, nn

from astm_fast.data.missing import is_sentinel, rate_confidence
from astm_fast.data.pipeline.model_input import preprocess_reference
from astm_fast.export.windows import steps_to_frames
from astm_fast.inference.recognizer import Recognizer
from astm_fast.ops.high_order_features import parse_streams, stream_channels


class Pipeline(nn.Module):
    """`Recognizer.predict` in plain PyTorch: raw points (N, M, T, V, C) to probabilities (N, classes).

    With a class for each frame, the points are windows, and the probabilities (N, T, actions + 1).
    A graph cannot raise, so a clip with nobody in it gets NaN.
    """

    def __init__(self, recognizer: Recognizer) -> None:
        super().__init__()
        self.checkpoint = recognizer.checkpoint
        self.members = nn.ModuleList(member.model for member in self.checkpoint.members)
        self.eval()

    def forward(self, points: Tensor) -> Tensor:
        run, missing = self.checkpoint, self._missing(points)
        points = torch.where(missing[..., None], torch.nan, points)
        # The members share one preprocessing, which makes each stream once.
        wanted = [parse_streams(member.streams) for member in run.members]
        names, kind = sorted(set().union(*wanted)), (run.preprocessing.dims, run.preprocessing.scored)
        x = preprocess_reference(points, run.layout, run.preprocessing, names)
        streams = dict(zip(names, x.split([stream_channels(name, *kind) for name in names], 1), strict=True))
        logits = [
            model(torch.cat([streams[name] for name in own], 1))
            for model, own in zip(self.members, wanted, strict=True)
        ]
        if run.preprocessing.scored and run.preprocessing.repair != "off":
            missing = missing | ~rate_confidence(points[..., -1])[1]
        nobody, probabilities = missing.flatten(1).all(1, keepdim=True), run.fuse(logits).softmax(1)
        if run.framing:
            to_frames = probabilities.new_tensor(steps_to_frames(run, points.shape[2]))
            return torch.where(nobody[..., None], torch.nan, to_frames @ probabilities.transpose(1, 2))
        return torch.where(nobody, torch.nan, probabilities)

    def _missing(self, points: Tensor) -> Tensor:
        """The rules by which `as_clip` finds missing joints, (N, M, T, V), without branches on the data."""
        layout, preprocessing = self.checkpoint.layout, self.checkpoint.preprocessing
        coordinates = points[..., : preprocessing.dims]
        zero = (coordinates == 0).all(-1)
        # Points that are already centred have a torso joint that is always 0, and others that are negative.
        torso = [(j, j) in (layout.hip, layout.centre, layout.neck) for j in range(layout.num_joints)]
        always = (zero | coordinates[..., 0].isnan()).all(2, keepdim=True)
        surrounded = (coordinates < 0).flatten(3).any(3, keepdim=True)
        origin = torch.tensor(torso, device=points.device) & always & surrounded
        missing = (zero & ~origin) | is_sentinel(coordinates.unbind(-1)) | ~points.isfinite().all(-1)
        return missing | (points[..., -1] <= 0) if preprocessing.scored else missing
