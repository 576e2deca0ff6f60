"""A classifier that is told where and when: it reads each joint in each half of the clip."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astm_fast.models.network import PoolingHead

# The factor on the joints' logits, which keeps their many weights from outrunning the blocks, and the dropout
# on their features. Both are from a first trial, and were not tuned.
_GAIN, _DROP_OUT = 0.1, 0.3


class JointHead(PoolingHead):
    """The usual linear map of the mean feature, plus one of each joint's features in each half of the clip.

    Behind a mean alone, the blocks must first learn to encode where and when something happens. This head
    spares them that, so a model learns in fewer steps.

    Args:
        width: that of the model's last block.
        joints: V.
        num_class: the number of logits.

    Example:
        >>> model = astm_fast.create_model("astmnet", num_class=5, widths=(8, 16), pooling="joints")
        >>> model.embed(torch.randn(4, 3, 64, 25, 2)).shape  # 2 halves x 25 joints x 16 channels
        torch.Size([4, 800])
    """

    def __init__(self, width: int, joints: int, num_class: int) -> None:
        super().__init__()
        self.of_the_mean = nn.Linear(width, num_class)
        self.by_joint = nn.Parameter(torch.zeros(num_class, 2, joints, width))

    def pool(self, bodies: Tensor) -> Tensor:
        half = (bodies.shape[1] + 1) // 2  # a middle step is in both
        return torch.stack([bodies[:, :half].mean(1), bodies[:, -half:].mean(1)], 1).flatten(1)

    def forward(self, features: Tensor) -> Tensor:
        mean = features.unflatten(1, (-1, self.of_the_mean.in_features)).mean(1)
        kept = F.dropout(features, _DROP_OUT, self.training)
        return self.of_the_mean(mean) + _GAIN * F.linear(kept, self.by_joint.flatten(1))

    def as_linear(self) -> tuple[Tensor, Tensor]:
        """The weight `(num_class, 2 * V, width)` and the bias of the linear map that it is in eval mode."""
        by_joint = self.by_joint.flatten(1, 2)
        return _GAIN * by_joint + self.of_the_mean.weight[:, None] / by_joint.shape[1], self.of_the_mean.bias
