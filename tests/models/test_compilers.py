"""`torch.compile` keeps the kernels, and `torch.export` records the reference."""

import copy

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from astm_fast import use_backend
from astm_fast.models import freeze
from tests.models import tiny

pytestmark = pytest.mark.usefixtures("on_kernels", "guard_bands")

WIDTHS = (4, 8)


def compiled(model, code):
    """The model through Dynamo and AOTAutograd, which add the code of each graph to `code`."""

    def record(graph, _):
        code.append(graph.code)
        return make_boxed_func(graph.forward)

    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend=aot_autograd(fw_compiler=record))


@pytest.mark.parametrize("name", ["astmnet", "mb-agcn"])
def test_a_compiled_training_step(name):
    model, code = tiny.tiny_model(name, widths=WIDTHS), []
    x = tiny.smooth_clips(name, model)
    expected = tiny.outcome(copy.deepcopy(model), x)
    tiny.assert_close(tiny.outcome(model, x, compiled(model, code)), expected)
    assert "astm_fast.graph_aggregate_backward" in code[1]


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_a_trace_takes_other_lengths():
    model = tiny.tiny_model(widths=WIDTHS).eval()
    traced, x = torch.jit.trace(model, tiny.tiny_clips(model, frames=16)), tiny.tiny_clips(model, frames=13)
    torch.testing.assert_close(traced(x), model(x), rtol=1e-4, atol=1e-4)


def test_a_block_compiled_on_its_own():
    model = tiny.tiny_model()
    x, plain = tiny.smooth_clips("astmnet", model), copy.deepcopy(model)
    torch.compiler.reset()
    model.blocks[1].compile(fullgraph=True, backend="aot_eager")
    tiny.assert_close(tiny.outcome(model, x), tiny.outcome(plain, x))
    with torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(model.eval()(x), plain.eval()(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_compiled_frozen_model_at_changing_sizes():
    model, code = freeze(tiny.tiny_model(widths=WIDTHS[:1])), []
    fast = compiled(model, code)
    for clips, frames in [(4, 7), (3, 10), (5, 6)]:
        x = tiny.tiny_clips(model, clips, frames)
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    assert len(code) == 2 and all("astm_fast.temporal_branches" in graph for graph in code)


@pytest.mark.gpu
def test_inductor_on_a_gpu():
    model = tiny.tiny_model(widths=(16, 32))
    x = tiny.smooth_clips("astmnet", model)
    expected = tiny.outcome(copy.deepcopy(model), x)
    with use_backend("triton"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        got = tiny.outcome(model.cuda(), x.cuda(), torch.compile(model, fullgraph=True))
    tiny.assert_close(got, expected, 1e-3)


def exported(model):
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(model, (tiny.tiny_clips(model, clips=2),), dynamic_shapes=(batch,))
    assert not any("astm_fast" in str(node.target) for node in program.graph.nodes)
    return program.module()


def test_export_has_a_free_batch_size_and_keeps_gradients():
    model = tiny.tiny_model(widths=WIDTHS).eval()
    x, program = tiny.smooth_clips("astmnet", model, clips=5), exported(copy.deepcopy(model))
    got, expected = tiny.outcome(program, x), tiny.outcome(model, x)
    tiny.assert_close(got, {group: expected[group] for group in ("logits", "gradients")})


def test_export_of_a_frozen_model_with_its_features():
    model = freeze(tiny.tiny_model("mb-agcn", widths=WIDTHS))
    x = tiny.tiny_clips(model, clips=5)
    torch.testing.assert_close(exported(model)(x), model(x), rtol=1e-4, atol=1e-4)
