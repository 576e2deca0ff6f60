"""A frozen model replays what the layers give. A plain model keeps nothing."""

import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from astm_fast import list_models, use_backend
from astm_fast.backends import cpu, recording
from astm_fast.kernels.interface import Activation
from astm_fast.models import ASTMNet, freeze
from astm_fast.nn import ASGM, Block
from astm_fast.ops.activate import Activate
from tests.models import tiny

pytestmark = pytest.mark.usefixtures("on_kernels")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def check(model, seeds=range(4), **shape):
    """Enough calls to derive the constants, to record and to replay."""
    for seed in seeds:
        x = tiny.tiny_clips(model, seed=seed, **shape)
        got = model(x)
        with use_backend("reference"):
            torch.testing.assert_close(got, model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("prepare", [nn.Module.eval, freeze])
@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in list_models()), ("astmnet", {"graph_fusion": "summed"})],
)
def test_every_model_at_alternating_shapes(name, options, prepare):
    model = prepare(tiny.tiny_model(name, **options))
    for seed in range(4):
        check(model, [seed])
        check(model, [seed], clips=1, frames=12)


@pytest.mark.parametrize("threads", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("name", "widths"),
    [
        ("astmnet", (8, 160, 160)),
        ("agcn", (32, 32)),
        *((name, (8, 24)) for name in ("stgcn", "ctrgcn", "stgcnpp")),
    ],
)
def test_a_replay_enters_no_block_and_repeats_bit_for_bit(name, widths, threads, monkeypatch):
    """Two and three threads have bodies of their own, and four share them."""
    monkeypatch.setattr("torch.get_num_threads", lambda: threads)
    model = freeze(tiny.tiny_model(name, widths=widths))
    x = tiny.tiny_clips(model, frames=33)
    first = model(x)
    check(model, frames=33)
    monkeypatch.setattr(Block, "_compute", None)
    assert torch.equal(model(x), first)


def test_an_absent_person_is_computed_once_for_all_calls(monkeypatch):
    model, bodies = freeze(tiny.tiny_model()), []
    x = tiny.tiny_clips(model, clips=1, absent=[(0, 1)])
    first, compute = model(x), Block._compute
    monkeypatch.setattr(
        Block, "_compute", lambda self, x, *rest: bodies.append(len(x)) or compute(self, x, *rest)
    )
    assert torch.equal(model(x), first)
    assert bodies == [1] * len(model.blocks)  # the recording


def swap_names(table):
    """The values keep their order."""
    table["bias"], table["weight"] = table.pop("weight"), table.pop("bias")


@pytest.mark.parametrize(
    "change",
    [
        lambda model: swap_names(model.blocks[0].temporal.norm._parameters),
        lambda model: model.blocks[1].spatial.weight.data.mul_(2),
        lambda model: model.input_norm.bias.data[-1:].add_(3),
        lambda model: setattr(model.blocks[1].spatial, "segments", 1),
        lambda model: setattr(model.blocks[1], "residual", False),
        lambda model: model.blocks.__delitem__(1),
        lambda model: model.input_norm.register_forward_hook(lambda module, args, out: out + 1),
        lambda model: model.blocks[0].register_forward_hook(lambda module, args, out: out + 1),
    ],
)
def test_a_plain_model_follows_any_change(change):
    model = tiny.tiny_model().eval()
    check(model)
    before = model(tiny.tiny_clips(model))
    change(model)
    assert not torch.allclose(model(tiny.tiny_clips(model)), before, atol=1e-5)
    check(model)


def test_a_plain_model_keeps_nothing():
    model = tiny.tiny_model().eval()
    before, used = pickle.dumps(model), cpu.pool_usage()[0]
    check(model, frames=200)
    assert pickle.dumps(model) == before and cpu.pool_usage()[0] <= used


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.blocks.load_state_dict(tiny.tiny_model(seed=1).blocks.state_dict()),
        lambda model: model.input_norm.load_state_dict(tiny.tiny_model(seed=1).input_norm.state_dict()),
        lambda model: model.input_norm.register_forward_hook(lambda module, args, out: out + 1),
        lambda model: model.blocks[0].temporal.norm.register_forward_hook(lambda module, args, out: out + 1),
    ],
)
@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, freeze])
def test_a_frozen_model_follows_loaded_weights_and_hooks(change, duplicate):
    model = duplicate(freeze(tiny.tiny_model()))
    check(model)
    before = model(tiny.tiny_clips(model))
    change(model)
    assert not torch.allclose(model(tiny.tiny_clips(model)), before, atol=1e-5)
    check(model)


def test_any_module_can_be_frozen_and_keeps_its_keys(monkeypatch):
    model = nn.Sequential(tiny.tiny_model(), nn.Softmax(1))
    frozen, x = freeze(model), tiny.tiny_clips(model[0])
    assert frozen.state_dict().keys() == model.state_dict().keys() and isinstance(frozen[0], ASTMNet)
    expected = frozen(x)
    torch.testing.assert_close(frozen(x), model.eval()(x))
    monkeypatch.setattr(Block, "_compute", None)
    assert torch.equal(frozen(x), expected)


class Wrapped(torch.Tensor):
    """Keeps its values in another tensor, as a quantised one does."""

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        out = function(*(getattr(arg, "inner", arg) for arg in args), **kwargs or {})
        return cls(out) if function is torch.ops.aten.detach.default else out


def test_a_head_may_keep_its_values_elsewhere():
    model = tiny.tiny_model().eval()
    model.head.weight = nn.Parameter(Wrapped(model.head.weight.data), requires_grad=False)
    check(model)


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_kernels_refuse_a_tensor_without_memory(name):
    model = tiny.tiny_model().eval()
    norm = model.blocks[0].temporal.norm
    setattr(norm, name, nn.Parameter(Wrapped(getattr(norm, name).data), requires_grad=False))
    with pytest.raises(ValueError, match="Wrapped without memory of its own"):
        model(tiny.tiny_clips(model))


def test_code_of_ones_own_runs_on_every_call():
    model, calls = tiny.tiny_model(), []

    class Counted(ASGM):
        def graph(self, x):
            calls.append(len(x))
            return super().graph(x)

    model.blocks[1].spatial.__class__ = Counted
    model = freeze(model)
    for _ in range(4):
        model(tiny.tiny_clips(model))
    assert calls == [8] * 4


def test_tensors_may_move_under_a_frozen_model():
    model = freeze(tiny.tiny_model())
    check(model)
    for tensor in model.state_dict().values():
        tensor.share_memory_()
    litter = [torch.full((size,), torch.nan) for size in (3, 3, 3, 64, 192) * 50]  # over the freed memory
    check(model)
    del litter


def test_other_tensors_at_the_same_addresses():
    model = freeze(tiny.tiny_model(widths=(32, 32, 64)))
    x = tiny.tiny_clips(model)
    torch.func.functional_call(model, model.state_dict(), x)
    check(model)
    model.blocks.load_state_dict(model.blocks.state_dict(), assign=True)
    check(model)


def test_a_result_of_pytorch_is_not_taken_for_a_constant():
    x, affine = torch.zeros(1, 4, 5, 8), torch.ones(5, 8)

    def activate(x, residual=None):
        return recording.run(Activate(x, Activation(affine, residual), True, None))

    assert len(recording.trace(lambda x: activate(activate(x), x), [x]).steps) == 2
    assert recording.trace(lambda x: activate(activate(x), x + 1), [x]) is None
    assert recording.trace(lambda x: activate(activate(x) + 1), [x]) is None


def test_a_trace_keeps_no_activation_alive():
    affine, results = torch.ones(5, 8), []

    def function(x):
        for _ in range(3):
            x = recording.run(Activate(x, Activation(affine), True, None))
            results.append(weakref.ref(x))
        assert [result() is None for result in results] == [True, True, False]
        return x

    assert len(recording.trace(function, [torch.zeros(1, 4, 5, 8)]).steps) == 3


def test_a_subclass_may_count_its_calls_and_keeps_its_constants(monkeypatch):
    class Counting(ASTMNet):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model = tiny.tiny_model().eval()
    model.__class__ = Counting
    model = freeze(model)
    check(model)
    monkeypatch.setattr(cpu, "pack", None)
    check(model)


def test_what_was_kept_belongs_to_its_instruction_set():
    model = freeze(tiny.tiny_model())
    fresh, x = copy.deepcopy(model), tiny.tiny_clips(model)
    check(model)
    with cpu.use_isa("baseline"):
        assert torch.equal(model(x), fresh(x))


def test_threads_share_programs():
    model = freeze(tiny.tiny_model())
    batches = [tiny.tiny_clips(model, frames=3 + seed % 2, seed=seed) for seed in range(40)]
    with use_backend("reference"):
        expected = [model(x) for x in batches]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(model, batches)), expected, atol=1e-4, rtol=1e-4)
