"""The headline step, at the size at which every multiprocessor is busy and a race can show."""

import pytest
import torch

from benchmarks.contenders import Step
from benchmarks.workloads import NTU_SHARE, Case

STEPS = 100


@pytest.mark.parametrize(
    ("device", "case"),
    [
        pytest.param("cuda", Case(True, 32, NTU_SHARE), marks=pytest.mark.gpu, id="cuda"),
        pytest.param("cpu", Case(True, 6, NTU_SHARE, frames=8, widths=(16, 32)), id="cpu"),
    ],
)
def test_the_step_is_as_close_to_float32_as_pytorchs_bfloat16(device, case):
    models = case.models()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = Step("eager", case, models, device).first_outputs()
    ours, pytorch = (
        Step(name, case, models, device, torch.bfloat16).first_outputs().errors(expected)
        for name in ("ours", "eager")
    )
    print(f"errors of logits and gradients: ours {ours}, PyTorch's {pytorch}")
    assert all(error <= 2 * allowed for error, allowed in zip(ours, pytorch, strict=True))


def assert_steps_repeat(step, steps):
    def bits():
        step.rewind()
        logits = step()
        gradients = [parameter.grad for parameter in step.model.parameters()]
        tensors = [logits, *gradients, *step.model.buffers()]
        assert all(tensor.isfinite().all() for tensor in tensors)
        return torch.cat([tensor.reshape(-1).view(torch.uint8) for tensor in tensors])

    first = bits()
    assert [repeat for repeat in range(1, steps) if not torch.equal(bits(), first)] == []


@pytest.mark.gpu
@pytest.mark.parametrize("second_person", [1.0, NTU_SHARE])
def test_a_hundred_steps_give_identical_bits(second_person):
    case = Case(True, 32, second_person)
    assert_steps_repeat(Step("ours", case, case.models(), "cuda", torch.bfloat16), STEPS)


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["ctrgcn", "stgcnpp"])
def test_the_other_backbones_repeat_too(model):
    case = Case(True, 32, NTU_SHARE, model)
    assert_steps_repeat(Step("ours", case, case.models(), "cuda", torch.bfloat16), STEPS)


def test_one_changed_bit_is_noticed():
    case = Case(True, 2, frames=4, widths=(8, 8))
    step = Step("ours", case, case.models())
    assert_steps_repeat(step, 3)
    flips = iter([0, 0, 1])
    step.model.head.bias.register_hook(
        lambda grad: (grad.view(torch.int32) ^ next(flips)).view(torch.float32)
    )
    with pytest.raises(AssertionError, match=r"\[2\]"):
        assert_steps_repeat(step, 3)
