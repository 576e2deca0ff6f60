"""A class for each frame, from the blocks of any `Network`."""

import torch.nn.functional as F
from torch import Tensor, nn

from astm_fast.models.network import Network
from astm_fast.nn import TemporalConv

_WIDTH, _DILATIONS = 64, (1, 2, 4)


class FrameHead(nn.Module):
    """From the features of a window's steps, `(N, steps * width)`, to logits `(N, num_class, frames)`.

    Its convolutions let a step see seven more on either side. With the joints pooled, they cost little.
    """

    def __init__(self, width: int, num_class: int, frames: int) -> None:
        super().__init__()
        self.width, self.frames = width, frames
        self.reduce = nn.Linear(width, _WIDTH)
        self.context = nn.ModuleList(TemporalConv(_WIDTH, taps=3, dilation=step) for step in _DILATIONS)
        self.classifier = nn.Linear(_WIDTH, num_class)

    def forward(self, features: Tensor) -> Tensor:
        x = self.reduce(features.unflatten(1, (-1, 1, self.width)))
        for layer in self.context:
            x = x + layer(x).relu()
        logits = self.classifier(x.squeeze(2)).transpose(1, 2)
        return F.interpolate(logits, self.frames, mode="linear", align_corners=True)


def add_frame_head(model: nn.Module, frames: int) -> None:
    """Make `model` give logits `(N, num_class, frames)`, spread from its input's first frame to its last.

    It then pools over joints and people only. Its weights outside `head` keep their names and values.
    """
    if not isinstance(model, Network):
        raise ValueError(
            f"{type(model).__name__} gives one class for a whole clip; a class for each frame needs one of "
            "the built-in models, or a subclass of astm_fast.models.network.Network"
        )
    model.pools_frames = False
    model.head = FrameHead(model.config["widths"][-1], model.config["num_class"], frames).train(
        model.training
    )
