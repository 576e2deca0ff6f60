"""A class for each frame, from the blocks of any `Network`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astm_fast.models.network import Network, PoolingHead
from astm_fast.models.pose_rocket import PoseRocket
from astm_fast.nn import TemporalConv

# The head's channels, and its convolutions' dilations. Both were chosen by judgement.
_WIDTH, _DILATIONS = 64, (1, 2, 4)


class FrameHead(PoolingHead):
    """From the features of a window's steps, `(N, steps * width)`, to logits `(N, num_class, frames)`.

    Its convolutions let a step see seven more on either side. With the joints pooled, they cost little.

    Args:
        width: that of the model's last block.
        num_class: the number of logits for each frame.
        frames: the logits are spread over this many, from the input's first frame to its last.

    Example:
        >>> model = astm_fast.create_model("astmnet", num_class=5, widths=(8, 16))
        >>> model.head = FrameHead(16, 5, frames=64)
        >>> model(torch.randn(4, 3, 64, 25, 2)).shape
        torch.Size([4, 5, 64])
    """

    def __init__(self, width: int, num_class: int, frames: int) -> None:
        super().__init__()
        self.width, self.frames = width, frames
        self.reduce = nn.Linear(width, _WIDTH)
        self.context = nn.ModuleList(TemporalConv(_WIDTH, taps=3, dilation=step) for step in _DILATIONS)
        self.classifier = nn.Linear(_WIDTH, num_class)

    def pool(self, bodies: Tensor) -> Tensor:
        return bodies.mean(2).flatten(1)

    def forward(self, features: Tensor) -> Tensor:
        x = self.reduce(features.unflatten(1, (-1, 1, self.width)))
        for layer in self.context:
            x = x + layer(x).relu()
        return self.spread(self.classifier(x.squeeze(2)).transpose(1, 2))

    def spread(self, logits: Tensor) -> Tensor:
        """From `(N, num_class, steps)` to `(N, num_class, frames)`."""
        # As a picture of one column, because only that becomes an ONNX operator that accelerators have.
        return F.interpolate(
            logits[..., None], (self.frames, 1), mode="bilinear", align_corners=True
        ).squeeze(3)


def class_logits(logits: Tensor, phases: int) -> Tensor:
    """From logits `(N, actions * phases + 1, frames)` to those of the classes, `(N, actions + 1, frames)`."""
    return torch.cat([logits[:, :-1].unflatten(1, (-1, phases)).logsumexp(2), logits[:, -1:]], 1)


def add_frame_head(model: nn.Module, frames: int, phases: int = 1) -> None:
    """Swap the head of `model` for a new `FrameHead` of its width and classes.

    Args:
        frames: the logits are spread over this many.
        phases: each class but the last, the background, gets so many logits side by side: one for each part
            of an action, from its start to its end.

    Example:
        >>> model = astm_fast.create_model("astmnet", num_class=5, widths=(8, 16))
        >>> add_frame_head(model, frames=64, phases=3)
        >>> model(torch.randn(4, 3, 64, 25, 2)).shape
        torch.Size([4, 13, 64])
    """
    if not isinstance(model, Network) or isinstance(model, PoseRocket):
        raise ValueError(
            f"{type(model).__name__} gives one class for a whole clip; a class for each frame needs one of "
            "the graph models, or a subclass of astm_fast.models.network.Network"
        )
    head = FrameHead(model.config["widths"][-1], (model.config["num_class"] - 1) * phases + 1, frames)
    model.head = head.train(model.training)
