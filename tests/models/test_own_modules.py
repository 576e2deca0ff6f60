"""Any module can stand anywhere in a model. Each case is compared with the same modules wired up by hand."""

import copy

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch import nn
from torch.nn.utils import parametrize, prune

from astm_fast import use_backend
from astm_fast.models import freeze
from astm_fast.nn import ASGM, TMGM, Block, Projection, Spatial, TemporalConv
from astm_fast.testing import check_module
from benchmarks.workloads import randomise
from tests.models import tiny

pytestmark = pytest.mark.usefixtures("on_kernels", "guard_bands")

A = tiny.LAYOUT.adjacency()
ABSENT = [(0, 1), (1, 1), (3, 1)]


class RowsNorm(nn.BatchNorm1d):
    """A BatchNorm over the last axis, whose statistics must count each absent person."""

    def forward(self, x):
        return super().forward(x.view(-1, x.shape[-1])).view_as(x).tanh()


class Partner(nn.Module):
    """Adds some of the other person. At 0, absent people keep equal values but not equal derivatives."""

    def __init__(self, gate):
        super().__init__()
        self.gate, self.scale = nn.Parameter(torch.tensor(1.0)), gate

    def forward(self, x):
        other = x.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)
        return x + (self.gate - self.gate.detach() + self.scale) * other


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        y = self.inner(x)
        return y * y.sigmoid() + x


class Pieces(nn.Module):
    """A shortcut with a ReLU of its own, and an intermediate that is used twice."""

    def __init__(self):
        super().__init__()
        self.spatial, self.temporal, self.projection = (
            ASGM(8, 8, A),
            TemporalConv(8, taps=3),
            Projection(8, 8),
        )

    def forward(self, x):
        y = self.spatial(x)
        return torch.relu(self.temporal(y) + torch.relu(self.projection(y)))


class LinearGraph(Spatial):
    def __init__(self):
        super().__init__(8, 8, A)
        self.score = nn.Linear(8, 3 * 7)

    def graph(self, x):
        scores = self.score(x.mean(1)).unflatten(2, (3, 7)).transpose(1, 2)
        return (self.static_graph() + scores.softmax(2))[:, :, None]


class ScaledGraph(ASGM):
    strength = 2.0

    def static_graph(self):
        return self.strength * super().static_graph()


class Doubled(Block):
    def __call__(self, x):
        return 2 * super().__call__(x)


def put(path, make):
    def change(model):
        parent, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent), name, make(model.get_submodule(parent)._modules.get(name)))

    return change


def between(make):
    return lambda model: model.blocks.insert(1, make())


CHANGES = {
    "a linear layer between blocks": between(lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True))),
    "dropout between blocks": between(lambda: nn.Dropout(0.3)),
    "a norm between blocks": between(lambda: RowsNorm(8)),
    "the other person between blocks": between(lambda: Partner(0.5)),
    "the other person behind a closed gate": between(lambda: Partner(0.0)),
    "our halves between blocks": lambda model: [model.blocks.insert(1, m) for m in (TMGM(8), ASGM(8, 8, A))],
    "a block of our pieces": between(Pieces),
    "a block of plain halves": between(lambda: Block(nn.Linear(8, 8), nn.GELU())),
    "a block with one plain half": between(lambda: Block(nn.Linear(8, 8), TMGM(8, stride=2))),
    "a block with its own shortcut": between(lambda: Block(ASGM(8, 8, A), TMGM(8), shortcut=nn.Linear(8, 8))),
    "a last module": lambda model: model.blocks.append(RowsNorm(20)),
    "a first module": lambda model: model.blocks.insert(0, nn.Linear(3, 3)),
    "around a block": put("blocks.1", Around),
    "the spatial half": put("blocks.1.spatial", lambda _: nn.Sequential(nn.Linear(8, 8), RowsNorm(8))),
    "the temporal half": put("blocks.1.temporal", Around),
    "the spatial half's shortcut": put("blocks.2.spatial.shortcut", lambda _: nn.Linear(8, 20)),
    "a graph from a linear layer": put("blocks.1.spatial", lambda _: LinearGraph()),
    "a static graph": put("blocks.1.spatial", lambda _: ScaledGraph(8, 8, A)),
    "a norm's subclass": put("blocks.1.temporal.norm", lambda _: RowsNorm(8)),
    "a LayerNorm": put("blocks.1.spatial.norm", lambda _: nn.LayerNorm(8)),
    "no inner norm": put("blocks.1.temporal.reduce_norm", lambda _: nn.Identity()),
    "a norm without gamma": put("blocks.2.shortcut.norm", lambda _: nn.BatchNorm1d(20, affine=False)),
    "dropout as the input norm": put("input_norm", lambda norm: nn.Sequential(norm, nn.Dropout(0.2))),
    "a LayerNorm over the people": put("input_norm", lambda _: nn.LayerNorm(42)),
    "a linear layer over the people": put("input_norm", lambda norm: nn.Sequential(norm, nn.Linear(42, 42))),
    "a block with its own __call__": put("blocks.1", lambda _: Doubled(ASGM(8, 8, A), TMGM(8))),
    "other branches": put("blocks.1.temporal", lambda _: TMGM(8, taps=3, dilations=(2, 1), pool=3)),
    "a norm without running statistics": put(
        "blocks.1.temporal.norm", lambda _: nn.BatchNorm1d(8, track_running_stats=False)
    ),
    "no input norm": put("input_norm", lambda _: nn.Identity()),
    "no head": put("head", lambda _: nn.Identity()),
    "a deeper head": put("head", lambda _: nn.Sequential(nn.Linear(20, 6), nn.Tanh(), nn.Linear(6, 5))),
}


def by_hand(model, x):
    """The model's definition, with no shortcut of ours."""
    clips, channels, frames, joints, people = x.shape
    rows = model.input_norm(x.permute(0, 2, 4, 3, 1).reshape(clips * frames, -1))
    bodies = rows.view(clips, frames, people, joints, channels).transpose(1, 2).flatten(0, 1)
    for module in model.blocks:
        bodies = module(bodies.contiguous())
    return model.head(bodies.mean((1, 2)).view(clips, people, -1).mean(1))


def changed(change):
    torch.manual_seed(0)
    model = tiny.tiny_model()
    change(model)
    return randomise(model)


def seeded_outcome(model, x, forward=None):
    torch.manual_seed(1)
    return tiny.outcome(model, x, forward)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_training_and_inference_equal_the_definition(change):
    model = changed(change)
    x, plain = tiny.tiny_clips(model, absent=ABSENT), copy.deepcopy(model).double()
    with use_backend("reference"):
        expected = seeded_outcome(plain, x.double(), lambda x: by_hand(plain, x))
        logits = by_hand(plain.eval(), x.double()).detach().float()
    tiny.assert_close(seeded_outcome(model, x), expected, 1e-3)
    frozen = freeze(model)
    with torch.no_grad():
        for network in (model.eval(), frozen, frozen, frozen):
            torch.testing.assert_close(network(x), logits, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("fusion", ["concat", "adaptive", "concat_se"])
def test_a_module_in_one_of_two_branches(fusion):
    model = tiny.tiny_model("mb-agcn", fusion=fusion)
    model.branches[1].blocks.insert(1, Partner(0.5))
    check_module(model, tiny.tiny_clips(model, clips=1, absent=[]))


def skipped_bodies(model, monkeypatch, training=True):
    """For each block that ran on the kernels as a whole, how many bodies it left out."""
    counts, compute = [], Block._compute

    def counted(self, x, context):
        counts.append(0 if context.bodies is None else int((context.bodies == 0).sum()))
        return compute(self, x, context)

    monkeypatch.setattr(Block, "_compute", counted)
    with torch.set_grad_enabled(training):
        model.train(training)(tiny.tiny_clips(model, absent=ABSENT))
    return counts


@pytest.mark.parametrize(
    ("change", "training", "expected"),
    [
        (put("blocks.1.unused", lambda _: nn.Dropout()), True, [2, 2, 2]),
        (CHANGES["a linear layer between blocks"], True, [2, 2, 2]),
        (CHANGES["a static graph"], True, [2, 2, 2]),
        (CHANGES["a LayerNorm"], True, [2, 2]),
        (CHANGES["a deeper head"], True, [2, 2, 2]),
        (CHANGES["dropout between blocks"], True, [2, 0, 0]),
        (CHANGES["a norm between blocks"], False, [2, 2, 2]),
        (CHANGES["the other person between blocks"], False, [2, 0, 0]),
    ],
)
def test_the_other_blocks_stay_fused_and_skip_wherever_that_is_exact(change, training, expected, monkeypatch):
    assert skipped_bodies(changed(change), monkeypatch, training) == expected


class Scale(nn.Module):
    factor = 1.0

    def forward(self, weight):
        return self.factor * weight


@torch.no_grad()
def test_a_changed_attribute_shows_in_the_next_answer():
    model = changed(CHANGES["a static graph"]).eval()
    parametrize.register_parametrization(model.blocks[1].temporal.norm, "weight", scale := Scale())
    x = tiny.tiny_clips(model)
    for owner, name in ((model.blocks[1].spatial, "strength"), (scale, "factor")):
        before = [model(x) for _ in range(3)][-1]
        setattr(owner, name, 0.0)
        with use_backend("reference"):
            expected = by_hand(model, x)
        assert not torch.allclose(before, expected, atol=1e-3)
        torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("path", ["blocks.1.temporal.norm", "blocks.1.spatial"])
def test_a_pruned_module_trains_and_takes_new_weights(path):
    model, other = (tiny.tiny_model(seed=seed) for seed in (0, 1))
    for network in (model, other):
        prune.l1_unstructured(network.get_submodule(path), "weight", 0.5)
    x = tiny.tiny_clips(model)
    for _ in range(2):
        tiny.outcome(model, x)
    model.load_state_dict(other.state_dict())
    with use_backend("reference"):
        expected = tiny.outcome(other, x)
    tiny.assert_close(tiny.outcome(model, x), expected, 1e-3)
    torch.testing.assert_close(freeze(model)(x), other.eval()(x), rtol=1e-3, atol=1e-4)


@torch.no_grad()
def test_forward_mode_derivatives_pass_through_the_blocks():
    model = tiny.tiny_model().eval()
    x, direction = tiny.tiny_clips(model), tiny.tiny_clips(model, seed=1, absent=[])

    def derivative(backend):
        with use_backend(backend), forward_ad.dual_level():
            return forward_ad.unpack_dual(model(forward_ad.make_dual(x, direction))).tangent

    torch.testing.assert_close(derivative(None), derivative("reference"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (between(lambda: nn.Flatten(1)), "but Flatten returned shape"),
        (between(lambda: nn.Linear(8, 12)), r"shape \(B, T, 7, 8\)"),
        (between(lambda: Block(ASGM(8, 12, A), TMGM(12))), r"shape \(B, T, 7, 8\)"),
        (put("blocks.1.temporal", lambda _: TMGM(8, stride=2)), "set its `shortcut`"),
        (put("blocks.1.temporal", lambda _: TMGM(12)), r"shape \(B, T, V, 12\)"),
        (lambda model: setattr(model.blocks[1].spatial, "graph", lambda x: x), "expected graph of shape"),
    ],
)
def test_parts_that_do_not_fit_are_named(change, message):
    model = changed(change)
    with pytest.raises(ValueError, match=message):
        model(tiny.tiny_clips(model))


def test_a_frozen_model_replays_the_blocks_on_either_side_of_a_module(monkeypatch):
    model = changed(CHANGES["the other person between blocks"])
    frozen, x = freeze(model), tiny.tiny_clips(model, clips=1, absent=[(0, 1)])
    for _ in range(2):
        frozen(x)
    expected = model.eval()(x).detach()
    monkeypatch.setattr(Block, "_compute", None)
    torch.testing.assert_close(frozen(x), expected, rtol=1e-4, atol=1e-4)


def test_graphs_are_found_inside_wrappers():
    model = changed(CHANGES["around a block"]).eval()
    assert [graphs.fused.shape for graphs in model.graphs(tiny.tiny_clips(model))] == [(4, 2, 3, 4, 7, 7)] * 3
