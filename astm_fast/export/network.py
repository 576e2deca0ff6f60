"""A run's models as one module, from model input to logits."""

import torch
from torch import Tensor, nn

from astm_fast.bindings.streams import parse_streams, stream_channels
from astm_fast.checkpoint import Checkpoint
from astm_fast.data.actions import PHASES
from astm_fast.engines.member_model import MemberModel
from astm_fast.inference.recognizer import Recognizer
from astm_fast.models.frame_head import class_logits
from astm_fast.runs.answers import answer


def checkpoint_of(recognizer: Recognizer) -> Checkpoint:
    """The run with its PyTorch models, which every export starts from."""
    if not isinstance(recognizer.checkpoint, Checkpoint):
        raise ValueError("an export cannot be exported again; give the run that it came from")
    return recognizer.checkpoint


class Networks(nn.Module):
    """From model input (N, C, T, V, M) to the calibrated logits, and the members' embeddings side by side.

    The input holds each of `streams` once, and every member takes its own from there.
    """

    def __init__(self, recognizer: Recognizer) -> None:
        super().__init__()
        self.run = run = checkpoint_of(recognizer)
        device = getattr(recognizer.engine, "device", torch.device("cpu"))
        self.models = [MemberModel(member.model, len(run.classes), device) for member in run.members]
        self.members = nn.ModuleList(model.module for model in self.models)
        self.wanted = [parse_streams(member.streams) for member in run.members]
        self.streams = tuple(dict.fromkeys(name for names in self.wanted for name in names))
        self.channels = [
            stream_channels(name, run.preprocessing.dims, run.preprocessing.scored) for name in self.streams
        ]
        self.outputs = ("logits", "embedding", "phase_logits")[: 2 + run.has_phases]
        self.eval()

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        logits, _, embeddings = self.by_member(x)
        return self.answers(logits, torch.cat(embeddings, 1))

    def answers(self, logits: Tensor, embedding: Tensor) -> tuple[Tensor, ...]:
        """The `outputs`, from the run's own logits and embedding."""
        return (
            (class_logits(logits, PHASES), embedding, logits) if self.run.has_phases else (logits, embedding)
        )

    def by_member(self, x: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The logits, the familiarity but for the posture, and the members' embeddings apart."""
        streams = dict(zip(self.streams, x.split(self.channels, 1), strict=True))
        outputs = [
            model(x if names == self.streams else torch.cat([streams[name] for name in names], 1))
            for model, names in zip(self.models, self.wanted, strict=True)
        ]
        logits, embeddings = map(list, zip(*outputs, strict=True))
        return *answer(self.run, logits, embeddings), embeddings
