"""What is measured: a model with its baseline, a batch of clips, and a step."""

import dataclasses
import math
import re
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import astm_fast
from astm_fast.layouts import Layout, get_layout
from astm_fast.models import Model
from benchmarks.baseline import Baseline, baseline_of

Module = TypeVar("Module", bound=nn.Module)

CLASSES = 60
NTU_SHARE = 0.18  # of clips with a second person
LAYOUTS = {17: "coco17", 20: "kinect20", 25: "ntu25", 33: "mediapipe33"}


@dataclass(frozen=True)
class Case:
    """One inference call or one training step. Every clip has two slots for people."""

    training: bool
    batch: int
    second_person: float = 1.0
    model: str = "astmnet"
    preset: str = "paper"
    frames: int = 64
    joints: int = 25
    dims: int = 3
    widths: tuple[int, ...] | None = None

    @classmethod
    def parse(cls, name: str, **fields: Any) -> "Case":
        """From a name such as `train-32`, `infer-1` or `infer-16-ntu`."""
        match = re.fullmatch(r"(train|infer)-([1-9]\d*)(-ntu)?", name)
        if match is None:
            raise ValueError(f"a case is train-BATCH or infer-BATCH, with or without -ntu, not {name!r}")
        return cls(match[1] == "train", int(match[2]), NTU_SHARE if match[3] else 1.0, **fields)

    @property
    def name(self) -> str:
        return f"{'train' if self.training else 'infer'}-{self.batch}{'-ntu' * (self.second_person < 1)}"

    @property
    def shape(self) -> str:
        size = "/".join(map(str, self.widths)) if self.widths else self.preset
        return f"{self.model} {size}, {self.frames} frames, {self.joints} joints, {self.dims}D"

    @property
    def layout(self) -> Layout:
        return get_layout(LAYOUTS.get(self.joints) or [joint // 2 for joint in range(self.joints)])

    def but(self, **changes: Any) -> "Case":
        return dataclasses.replace(self, **changes)

    def clips(self) -> tuple[Tensor, Tensor]:
        """Seeded input `(N, C, T, V, 2)` and labels."""
        generator = torch.Generator().manual_seed(1)
        x = torch.randn(self.batch, self.dims, self.frames, self.joints, 2, generator=generator)
        x[
            torch.randperm(self.batch, generator=generator)[round(self.second_person * self.batch) :], ..., 1
        ] = 0
        return x, torch.randint(CLASSES, (self.batch,), generator=generator)

    def models(self) -> tuple[Model, Baseline]:
        """The library's model and its baseline, with the same seeded weights, in this case's mode."""
        options = {"widths": self.widths} if self.widths else {}
        model = astm_fast.create_model(
            self.model, self.preset, num_class=CLASSES, graph=self.layout, in_channels=self.dims, **options
        )
        calibrate(randomise(model), self.but(batch=2, second_person=1.0, frames=16).clips()[0])
        baseline = baseline_of(self.model, self.layout, model.config).load(model.state_dict())
        return model.train(self.training), baseline.train(self.training)


@torch.no_grad()
def randomise(model: Module, seed: int = 0) -> Module:
    """Replace every parameter and running statistic. The initial ones hide the whole graph path."""
    generator = torch.Generator().manual_seed(seed)
    for key, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if key.endswith(("running_var", "alpha", "mask")) or (key.endswith("weight") and tensor.dim() == 1):
            tensor.copy_((0.25 * noise).exp())
        elif key.endswith(("bias", "running_mean", "learned_graph")):
            tensor.copy_(0.1 * noise)
        else:
            over_frames = "temporal.weight" in key
            tensor.copy_(noise * math.prod(tensor.shape[-2 if over_frames else -1 :]) ** -0.5)
    return model


@torch.no_grad()
def calibrate(model: nn.Module, x: Tensor) -> None:
    """Take the running statistics from `x`, so that a deep model's values keep a realistic size."""
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.momentum = 1.0
    with astm_fast.use_backend("reference"):
        model.train()(x)
    for norm in norms:
        norm.momentum = 0.1


def relative_error(got: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of `expected`; infinite if anything is not finite."""
    got, expected = got.detach().double().cpu(), expected.detach().double().cpu()
    return float(((got - expected).norm() / expected.norm()).nan_to_num(torch.inf, torch.inf))
