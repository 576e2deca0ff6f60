"""Models as a user would write them. Importing this registers them, so tests run it from a fixture."""

import numpy as np
import torch
from torch import nn

import astm_fast
from astm_fast.models import ASTMNet
from astm_fast.nn import ASGM, TMGM, Block


@astm_fast.register_model(presets={"wide": {"width": 12}})
class Plain(nn.Module):
    """Nothing of ours, though `embed`, `config` and `adjacency` are names that our models have too."""

    def __init__(self, num_class, in_channels, graph, width=8, dropout=0.2):
        super().__init__()
        self.config = "not a mapping"
        self.register_buffer("adjacency", torch.tensor(graph.adjacency().sum(0), dtype=torch.float32))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.embed = nn.Conv2d(in_channels, width, 1)
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.BatchNorm2d(width)
        self.fixed_norm = nn.BatchNorm2d(width, momentum=0)
        self.mix = nn.Linear(width * graph.num_joints, width)
        self.tied = self.mix
        self.out = nn.Linear(width, num_class)
        self.activation = lambda x: x.relu()  # it does not pickle

    def features(self, x):
        x = self.norm(self.dropout(self.embed(x.mean(-1) @ self.adjacency)))
        return self.tied(self.activation(self.fixed_norm(x)).mean(2).flatten(1))

    def forward(self, x):
        return self.out(self.features(x))


@astm_fast.register_model(streams="joint")
def no_linear(num_class, width):
    return nn.Sequential(
        nn.Flatten(3),
        nn.LazyConv2d(width, 3),
        nn.ReLU(),
        nn.Conv2d(width, num_class, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


class Tempered(ASTMNet):
    """Its `embed` and `graphs` do not take what its `forward` takes."""

    def __init__(self, scale, in_channels, **arguments):
        super().__init__(in_channels=2 * in_channels, **arguments)
        self.scale = scale

    def widen(self, x):
        return torch.cat([x, x - x.roll(1, 2)], 1)

    def forward(self, x):
        return self.scale * super().forward(self.widen(x))


@astm_fast.register_model
def tempered(scale=3.0, widths=(8,), **arguments):
    model = Tempered(scale, widths=widths + (8,), **arguments)  # noqa: RUF005 (this needs a tuple)
    over_parts = Block(ASGM(8, 8, np.eye(5)[None].repeat(3, 0)), TMGM(8))
    nn.init.constant_(over_parts.spatial.alpha, 9.0)  # the report looks for the most adaptive graph
    model.blocks.extend([nn.AdaptiveAvgPool2d((5, None)), over_parts])
    return model


@astm_fast.register_model
def faulty(num_class, fault):
    model = nn.Sequential(nn.Flatten(), nn.LazyLinear(num_class + (fault == "shape")))
    if fault == "unsaved":
        offset = torch.randn(num_class)
        model.register_forward_hook(lambda module, inputs, logits: logits + offset)
    if fault == "untraceable":
        model.register_forward_hook(lambda module, inputs, logits: logits.view(len(logits), -1))
    return model
