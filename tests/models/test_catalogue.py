"""Models by name, their presets and their constructors."""

import copy
import json

import numpy as np
import pytest
import torch

from astm_fast import create_model
from astm_fast.layouts import get_layout
from astm_fast.models import AGCN, PRESETS, ASTMNet, count_flops
from astm_fast.ops import high_order_features
from benchmarks.baseline.common import physical_graph
from tests.models import tiny


@pytest.mark.parametrize("name", PRESETS)
def test_every_model(name, on_kernels):
    torch.manual_seed(0)
    model = create_model(name, "small", num_class=3, graph=tiny.LAYOUT)
    x = tiny.tiny_clips(model, frames=5)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    losses = []
    for _ in range(3):
        losses.append(tiny.loss_of(tiny.outcome(model, x)["logits"]["logits"]))
        assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())
        optimiser.step()
    assert losses[-1] < losses[0]

    rebuilt = create_model(name, graph=model.layout, **json.loads(json.dumps(model.config)))
    rebuilt.load_state_dict(model.state_dict())
    assert torch.equal(rebuilt.eval()(x), model.eval()(x))
    assert model(x).shape == (4, 3)
    assert model.embed(x).shape == (4, 128 * (3 if name == "ems-agcn" else 1))
    assert all(graphs.fused.shape[:3] == (4, 2, 3) for graphs in model.graphs(x))
    assert 8 < count_flops(model, 320) / count_flops(model, 32) <= 10


@pytest.mark.parametrize(
    ("name", "preset", "parameters"),
    [("astmnet", "paper", 2_202_196), ("astmnet", "light", 1_441_960), ("agcn", "paper", 3_469_510)],
)
def test_parameter_counts(name, preset, parameters):
    assert sum(p.numel() for p in create_model(name, preset).parameters()) == parameters


def test_the_constructors_defaults_are_the_papers():
    assert ASTMNet().config == create_model("astmnet", "paper").config
    assert AGCN().config["widths"] == list(PRESETS["agcn"]["paper"])
    assert count_flops(ASTMNet()) == pytest.approx(4.59e9, rel=0.03)


def test_depth_doubles_the_width_after_each_third():
    assert tiny.tiny_model(depth=12).config["widths"] == [8] * 4 + [16] * 4 + [32] * 4


def test_initial_values():
    torch.manual_seed(0)
    block = ASTMNet(widths=(128, 256)).blocks[1]
    spatial, temporal = block.spatial, block.temporal
    for tensor, variance in [
        (spatial.reduce, 1 / 128),
        (spatial.theta, 1 / 16),
        (spatial.phi, 1 / 16),
        (spatial.weight, 2 / (3 * 128)),
        (spatial.shortcut.weight, 2 / 128),
        (temporal.reduce, 2 / 256),
        (temporal.weight, 2 / (5 * 64)),
        (block.shortcut.weight, 2 / 128),
    ]:
        assert tensor.var().item() == pytest.approx(variance, rel=0.1)
    assert not spatial.alpha.any() and not spatial.learned_graph.any()
    assert (spatial.norm.weight == 1e-6).all()


class Chain:
    """A graph as the configuration files of other toolboxes name one."""

    def __init__(self, joints):
        self.A = physical_graph([max(joint - 1, 0) for joint in range(joints)]).numpy()


@pytest.mark.parametrize(
    "arguments",
    [
        {"graph": [0, 0, 1, 2]},
        {"graph": get_layout([-1, 0, 1, 2]), "num_point": 4},
        {"graph": Chain(4).A},
        {"graph": f"{__name__}.Chain", "graph_args": {"joints": 4}},
    ],
)
def test_ways_to_give_a_graph(arguments):
    np.testing.assert_array_equal(tiny.tiny_model(**arguments).adjacency, Chain(4).A)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("astm", {}, "unknown model 'astm'.*astmnet"),
        ("agcn", {"preset": "light"}, "no preset 'light'"),
        ("astmnet", {"num_point": 17}, "17.*25 joints"),
        ("astmnet", {"graph": "no.such.Graph"}, "cannot import"),
        ("astmnet", {"graph": np.eye(3)}, r"\(K, V, V\)"),
        ("astmnet", {"widths": (6,)}, "multiples of 4"),
        ("astmnet", {"widths": ()}, "multiples of 4"),
        ("astmnet", {"num_class": 0}, "num_class"),
        ("astmnet", {"segments": 0}, "segments"),
        ("astmnet", {"graph_parts": "AD"}, "graph_parts"),
        ("astmnet", {"graph_fusion": "sum"}, "graph_fusion"),
        ("astmnet", {"asgm_blocks": 13}, "asgm_blocks"),
        ("astmnet", {"temporal": "conv"}, "temporal"),
        ("agcn", {"temporal_kernel": 4}, "odd"),
        ("ctrgcn", {"depths": [8]}, "a depth for each of 10 blocks"),
        ("stgcnpp", {"widths": (4,)}, "6 or more"),
        ("mb-agcn", {"streams": ["joint9"]}, "two streams"),
        ("mb-agcn", {"streams": ["joint9", "bone7"]}, "bone7"),
        ("mb-agcn", {"fusion": "sum"}, "fusion"),
        ("mb-agcn", {"widths": (8, 8)}, "width first changes"),
        ("ems-agcn", {"weights": [1]}, "a weight for each"),
        ("ems-agcn", {"graph": Chain(4).A}, "parents"),
    ],
)
def test_bad_arguments(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        create_model(name, **arguments)


def test_graphs_are_those_that_the_blocks_apply(backend):
    model = tiny.tiny_model().eval()
    x, plain = tiny.tiny_clips(model), tiny.baseline("astmnet", model)
    inputs = []
    plain.blocks[2].register_forward_pre_hook(lambda _, args: inputs.extend(args))
    plain(x)
    layer, (static, adaptive, fused) = plain.blocks[2].spatial, model.graphs(x)[2]
    torch.testing.assert_close(static, layer.A + layer.learned_graph)
    torch.testing.assert_close(adaptive.flatten(0, 1), layer.attention(*inputs))
    torch.testing.assert_close(fused, static[:, None] + layer.alpha[:, None, None, None] * adaptive)


def test_mb_agcn_on_precomputed_streams(on_kernels):
    raw, precomputed = (tiny.tiny_model("mb-agcn", precomputed=flag) for flag in (False, True))
    x = tiny.tiny_clips(raw)
    assert torch.equal(precomputed(high_order_features(x, tiny.LAYOUT, ["joint9", "bone6"])), raw(x))


def test_ctrgcns_graphs_are_the_mean_over_its_channels(backend):
    model = tiny.tiny_model("ctrgcn").eval()
    x, unit = tiny.tiny_clips(model), (plain := tiny.baseline("ctrgcn", model)).l3.gcn1
    refinements = []
    for subset in unit.convs:
        subset.conv4.register_forward_hook(lambda _, args, out: refinements.append(out.mean(1).mT))
    plain(x)
    static, adaptive, fused = model.graphs(x)[2]
    torch.testing.assert_close(static, unit.PA.mT)
    torch.testing.assert_close(adaptive.flatten(0, 1)[:, :, 0], torch.stack(refinements, 1))
    torch.testing.assert_close(fused, static[:, None] + unit.alpha * adaptive)


def test_ctrgcn_and_stgcnpp_start_from_the_physical_graph():
    physical = physical_graph(tiny.LAYOUT.parents).float()
    ctrgcn, stgcnpp = (create_model(name, graph=tiny.LAYOUT, widths=(8,)) for name in ("ctrgcn", "stgcnpp"))
    torch.testing.assert_close(tiny.baseline("ctrgcn", ctrgcn).l1.gcn1.PA, physical)
    torch.testing.assert_close(tiny.baseline("stgcnpp", stgcnpp).gcn[0].gcn.A, physical)


def test_a_graph_of_ones_own_carries_stgcnpps_bias(backend):
    model = tiny.tiny_model("stgcnpp")
    x, spatial = tiny.tiny_clips(model), model.blocks[1].spatial
    expected = tiny.outcome(copy.deepcopy(model), x)
    spatial.graph = lambda x: spatial.learned_graph[None, :, None].expand(len(x), -1, -1, -1, -1)
    tiny.assert_close(tiny.outcome(model, x), expected)
