"""Each module on its own, as a part of somebody else's network."""

import copy

import pytest
import torch

from astm_fast import nn, use_backend
from benchmarks.baseline import astmnet
from benchmarks.workloads import randomise
from tests.models import tiny

A = tiny.LAYOUT.adjacency()

LAYERS = {
    "ASGM": lambda: nn.ASGM(8, 8, A),
    "wider ASGM": lambda: nn.ASGM(8, 12, A, reduction=1, segments=2),
    "ASGM on two subsets": lambda: nn.ASGM(8, 8, A[:2]),
    "AdaptiveGraphConv": lambda: nn.AdaptiveGraphConv(8, 12, A),
    "MaskedGraphConv": lambda: nn.MaskedGraphConv(8, 4, A),
    "TMGM": lambda: nn.TMGM(8),
    "strided TMGM": lambda: nn.TMGM(8, stride=3),
    "TMGM of six branches": lambda: torch.nn.Sequential(
        nn.Projection(8, 12), nn.TMGM(12, 1, 3, (1, 2, 3, 4), 3)
    ),
    "dilated TemporalConv": lambda: nn.TemporalConv(8, taps=3, dilation=2),
    "TemporalConv": lambda: nn.TemporalConv(8, stride=2, taps=5, bias=True),
    "Projection": lambda: nn.Projection(8, 12, stride=2, bias=True),
    "SqueezeExcite": lambda: nn.SqueezeExcite(8, reduction=2),
    "Block": lambda: nn.Block(nn.ASGM(8, 12, A), nn.TMGM(12, stride=2), channel_attention=True),
}
every_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


def bodies(frames=5):
    return torch.randn(2, frames, 7, 8, generator=torch.Generator().manual_seed(0))


def step(layer, x):
    x = x.clone().requires_grad_()
    result = tiny.outcome(layer, x, lambda x: layer(x).flatten(0, 2))
    result["gradients"]["input"] = x.grad
    return result


@every_layer
@pytest.mark.parametrize("training", [True, False])
def test_kernels_equal_the_reference(make, training, guard_bands):
    layer, x = randomise(make()).train(training), bodies()
    with use_backend("reference"):
        expected = step(copy.deepcopy(layer).double(), x.double())
    with use_backend("cpu"):
        tiny.assert_close(step(layer, x), expected)
        with torch.no_grad():
            tiny.assert_close({"logits": {"logits": layer(x).flatten(0, 2)}}, {"logits": expected["logits"]})


def test_layers_chain_with_ordinary_modules():
    layers = torch.nn.Linear(8, 8), nn.ASGM(8, 8, A), nn.TMGM(8), torch.nn.ReLU(inplace=True)
    network = randomise(torch.nn.Sequential(*layers))
    with use_backend("reference"):
        expected = step(copy.deepcopy(network), bodies())
    with use_backend("cpu"):
        tiny.assert_close(step(network, bodies()), expected)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_the_pool_gives_a_ties_gradient_to_the_earliest_frame(backend):
    layer = randomise(nn.TMGM(8)).eval()
    plain = astmnet.TMGM(8, 1).eval()
    plain.load_state_dict(
        {
            "reduce.weight": layer.reduce[..., None, None],
            "near.weight": layer.weight[0, ..., None],
            "far.weight": layer.weight[1, ..., None],
            **{key: value for key, value in layer.state_dict().items() if "norm" in key},
        }
    )
    x = bodies(frames=1).repeat(1, 8, 1, 1).requires_grad_()
    with use_backend(backend):
        (got,) = torch.autograd.grad(layer(x)[..., 4:6].sum(), x)
    (expected,) = torch.autograd.grad(plain(x.permute(0, 3, 1, 2))[:, 4:6].sum(), x)
    torch.testing.assert_close(got, expected)
    assert got[:, 0].any() and not got[:, 6:].any()


@every_layer
def test_wrong_input_is_named(make):
    layer = make()
    with use_backend("cpu"):
        with pytest.raises(ValueError, match=r"shape \(B, T, (7|V), 8\)"):
            layer(bodies()[..., :4])
        with pytest.raises(TypeError, match="float32"):
            layer(bodies().double())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.TMGM(6), "multiple of 4"),
        (lambda: nn.TMGM(8, stride=0), "stride"),
        (lambda: nn.TemporalConv(8, stride=-1), "stride"),
        (lambda: nn.Projection(8, 8, stride=0), "stride"),
        (lambda: nn.ASGM(8, 8, A[0]), r"\(K, V, V\)"),
        (lambda: nn.Block(nn.ASGM(8, 8, A), nn.TMGM(12)), "width 8, not 12"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_one_value_is_too_few_for_a_norm_in_training(backend):
    with use_backend(backend), pytest.raises(ValueError, match="more than 1 value"):
        nn.Projection(8, 8)(bodies()[:1, :1, :1])
