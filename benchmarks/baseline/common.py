"""What every baseline has: a skeleton, its graph, an input norm, pooling, and a way to load weights."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

SUBSETS = 3


class Skeleton(Protocol):
    """Plain data about the joints. A landmark is the midpoint of two joints."""

    @property
    def parents(self) -> Sequence[int]: ...
    @property
    def centre(self) -> Sequence[int]: ...
    @property
    def neck(self) -> Sequence[int]: ...
    @property
    def hip(self) -> Sequence[int]: ...
    @property
    def upper(self) -> Sequence[bool]: ...


def physical_graph(parents: Sequence[int]) -> Tensor:
    """`(3, V, V)` as `[source, target]`, in float64; `Baseline.load` gives it the weights' dtype."""
    graph = torch.zeros(SUBSETS, len(parents), len(parents), dtype=torch.float64)
    for child, parent in enumerate(parents):
        graph[0, child, child] = 1
        if parent != child:
            graph[1, parent, child] = graph[2, child, parent] = 1
    return graph / graph.sum(1, keepdim=True).clamp(min=1)


def block_shapes(in_channels: int, widths: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Input width, output width and stride of each block."""
    for i, width in enumerate(widths):
        yield in_channels, width, 2 if i > 0 and width != in_channels else 1
        in_channels = width


def conv_bn(c_in: int, c_out: int, taps: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(c_in, c_out, (taps, 1), (stride, 1), (taps // 2, 0))
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(c_out)))


def normalised_bodies(norm: nn.BatchNorm1d, x: Tensor) -> Tensor:
    """From clips `(N, C, T, V, M)` to bodies `(N * M, C, T, V)`."""
    n, c, t, v, m = x.shape
    x = norm(x.permute(0, 4, 3, 1, 2).reshape(n, m * v * c, t))
    return x.reshape(n * m, v, c, t).permute(0, 2, 3, 1).contiguous()


def pooled_clips(bodies: Tensor, people: int) -> Tensor:
    return bodies.mean((2, 3)).reshape(-1, people, bodies.shape[1]).mean(1)


class Baseline(nn.Module):
    """A model that can take the weights of the library's model of the same name and options."""

    def convert(self, key: str, value: Tensor) -> dict[str, Tensor]:
        """One of the library's tensors, under this model's names. Shapes may differ by a reshape."""
        raise NotImplementedError

    def converted(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The library's weights, or their gradients, in this model's names and shapes."""
        own = self.state_dict()
        return {
            name: part.reshape(own[name].shape)
            for key, value in tensors.items()
            for name, part in self.convert(key, value).items()
        }

    def load(self, state: Mapping[str, Tensor]) -> "Baseline":
        """Take the values and the dtype of a library model's `state_dict`."""
        self.to(next(value.dtype for value in state.values() if value.is_floating_point()))
        self.load_state_dict(self.converted(state))
        return self
