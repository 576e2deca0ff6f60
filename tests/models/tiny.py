"""Tiny randomised models and clips, and the comparison of what a step leaves behind."""

import copy
import itertools
import math

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from astm_fast import create_model
from astm_fast.layouts import Layout
from benchmarks.baseline import baseline_of
from benchmarks.workloads import randomise

CLASSES = 11
LAYOUT = Layout.from_dict(
    {
        "parents": [0, 0, 1, 1, 0, 4, 0],
        "centre": 1,
        "neck": [2, 3],
        "hip": [4, 6],
        "upper": [False, True, True, True, False, False, False],
    }
)


def tiny_model(name="astmnet", seed=0, **options):
    options = {"num_class": CLASSES, "graph": LAYOUT, "widths": (8, 8, 20)} | options
    return randomise(create_model(name, **options), seed)


def baseline(name, model):
    return baseline_of(name, model.layout, model.config).load(model.state_dict()).train(model.training)


def tiny_clips(model, clips=4, frames=7, absent=((1, 1), (3, 1)), seed=0):
    """`absent` lists (clip, slot) pairs; those that the batch does not have are passed over."""
    shape = clips, model.in_channels, frames, model.num_point, model.num_person
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    for clip, slot in absent:
        x[clip : clip + 1, ..., slot : slot + 1] = 0
    return x


def loss_of(logits, labels=None):
    if labels is None:
        labels = torch.arange(len(logits), device=logits.device) % logits.shape[1]
    return F.cross_entropy(logits, labels)


def outcome(model, x, forward=None, labels=None):
    """Logits, gradients and running statistics after one step of `forward`, by default the model itself."""
    model.zero_grad()
    logits = model(x) if forward is None else forward(x)
    loss_of(logits, labels).backward()
    gradients = {key: p.grad.clone() for key, p in model.named_parameters() if p.grad is not None}
    parameters = dict(model.named_parameters())
    statistics = {key: value.clone() for key, value in model.state_dict().items() if key not in parameters}
    return {"logits": {"logits": logits.detach()}, "gradients": gradients, "statistics": statistics}


def as_baseline(result, plain):
    return result | {group: plain.converted(result[group]) for group in ("gradients", "statistics")}


def exact_outcome(name, model, x):
    """The outcome of the model's baseline in float64."""
    return outcome(baseline(name, copy.deepcopy(model).double()), x.double())


def distance(got, expected):
    return size({key: got[key].cpu().double() - value for key, value in expected.items()})


def size(tensors):
    return math.hypot(*(value.double().norm() for value in tensors.values()))


def assert_close(got, expected, tolerance=1e-4):
    """Each tensor on its own. One that should be 0, as a bias's gradient before a norm is, has some room."""
    for group, tensors in expected.items():
        assert got[group].keys() == tensors.keys()
        room = 0.05 * size(tensors)
        for key, value in tensors.items():
            assert got[group][key].shape == value.shape, key
            assert distance(got[group], {key: value}) <= tolerance * (value.double().norm() + room), key


def assert_as_accurate(got, pytorch, exact):
    """At most three times the error that PyTorch makes in float32, or than rounding the answer does."""
    assert_close(got, exact)
    for group, tensors in exact.items():
        allowed = max(distance(pytorch[group], tensors), torch.finfo(torch.float32).eps * size(tensors))
        assert distance(got[group], tensors) <= 3 * allowed, group


class Kinks(TorchFunctionMode):
    """Finds how near a ReLU or a max-pool comes to a point where its gradient jumps."""

    nearest = 1.0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        gaps = []
        if function is F.relu:
            gaps = [args[0]]
        elif function is F.max_pool2d:
            gaps = [args[0][:, :, step:] - args[0][:, :, :-step] for step in range(1, 5)]
        for gap in (gap.abs() for gap in gaps if gap.numel()):
            self.nearest = min(self.nearest, float(gap.masked_fill(gap < 1e-12, 1).min()))
        return function(*args, **kwargs or {})


def smooth_clips(name, model, prepare=lambda x: x, **shape):
    """The first seeded clips on which rounding cannot flip a ReLU, and so change a gradient outright."""
    plain = baseline(name, model).double()
    for seed in itertools.count():
        x = prepare(tiny_clips(model, seed=seed, **shape))
        with torch.no_grad(), Kinks() as kinks:
            plain(x.double())
        if kinks.nearest > 1e-5 * 0.8**seed:  # no seed moves an absent person's values in eval mode
            return x
