import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import astm_fast
from astm_fast.training import TrainingStep

RATES = [0.01, 0.05, 0.02, 0.03]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def problem(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 19), nn.BatchNorm1d(19), nn.ReLU(), nn.Linear(19, 3)).to(device)
    model[0].bias = None  # the norm leaves it a gradient of rounding errors, which AdamW would magnify
    inputs, labels = torch.randn(4, 8, 5, device=device), torch.randint(3, (4, 8), device=device)
    return model, lambda counter: (
        inputs.index_select(0, counter % 4)[0],
        labels.index_select(0, counter % 4)[0],
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "momentum"), [("sgd", 0.9), ("sgd", 0.0), ("adamw", 0.9)])
def test_steps_equal_a_plain_loop(name, momentum, device):
    """On a GPU this covers the capture, its warm-up, and a second capture when the decay changes."""
    model, batches = problem(device)
    plain = copy.deepcopy(model)
    step = TrainingStep(model, batches, RATES, optimizer=name, momentum=momentum, label_smoothing=0.1)
    if name == "sgd":
        optimizer = torch.optim.SGD(plain.parameters(), 1, momentum, nesterov=momentum > 0)
    else:
        optimizer = torch.optim.AdamW(plain.parameters())
    for i, (rate, decay) in enumerate(zip(RATES, [0.1, 0.1, 0.5, 0.5], strict=True)):
        step.set_weight_decay(decay)
        step()
        optimizer.param_groups[0].update(lr=rate, weight_decay=decay)
        optimizer.zero_grad()
        inputs, labels = batches(torch.tensor([i], device=device))
        logits = plain(inputs)
        loss = F.cross_entropy(logits, labels, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        torch.testing.assert_close(
            step.log[i], torch.stack([loss, (logits.argmax(1) == labels).float().mean()])
        )
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_warming_up_and_restoring_leave_no_trace(name, dtype, device):
    def run(interrupted):
        model, batches = problem(device)
        model.insert(3, nn.Dropout(0.3))
        options = {"optimizer": name, "dtype": dtype, "cuda_graph": False}
        step = TrainingStep(model, batches, RATES, **options)
        for _ in RATES:
            if interrupted:
                state, step = step.state(), TrainingStep(model, batches, RATES, **options)
                step.restore(state)
                step.warm_up()
            step()
        return model.state_dict(), step.state()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_an_overflow_in_fp16_skips_the_update_and_lowers_the_scale(device):
    model, batches = problem(device)
    before = [parameter.clone() for parameter in model.parameters()]
    step = TrainingStep(model, batches, RATES, dtype=torch.float16, weight_decay=0.1)
    step.restore(step.state() | {"scale": torch.tensor(2.0**40)})
    step()
    torch.testing.assert_close(list(model.parameters()), before, rtol=0, atol=0)
    assert step.state()["scale"] == 2.0**39
    step.restore(step.state() | {"scale": torch.tensor(256.0)})
    step()
    assert all(
        (new != old).any() and new.isfinite().all()
        for new, old in zip(model.parameters(), before, strict=True)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["astmnet", "mb-agcn"])
def test_the_graph_repeats_the_eager_steps_of_the_kernels_and_never_waits(name):
    torch.manual_seed(0)
    model = astm_fast.create_model(name, num_class=5, graph="kinect20", widths=(32, 32, 64)).cuda()
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    inputs, labels = torch.randn(4, 6, 3, 16, 20, 2, device="cuda"), torch.randint(5, (6,), device="cuda")
    inputs[1:, :4, ..., 1] = 0  # the people who are absent change after the capture

    def run(cuda_graph):
        own = copy.deepcopy(model)
        step = TrainingStep(
            own,
            lambda i: (inputs.index_select(0, i)[0], labels),
            RATES,
            dtype=torch.bfloat16,
            cuda_graph=cuda_graph,
        )
        step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in RATES[1:]:
                step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return own.state_dict(), step.log

    with astm_fast.use_backend("triton"):
        torch.testing.assert_close(run(True), run(False), rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
def test_a_step_that_cannot_be_captured_runs_without_a_graph():
    def run(cuda_graph):
        model, batches = problem("cuda")
        model.insert(3, nn.Dropout(0.3))
        # Reading the counter waits for the device, which no capture allows.
        step = TrainingStep(
            model, lambda counter: batches(counter + 0 * int(counter)), RATES, cuda_graph=cuda_graph
        )
        for _ in RATES:
            step()
        return model.state_dict()

    with pytest.warns(UserWarning, match="without a CUDA graph"):
        got = run(True)
    torch.cuda.empty_cache()
    torch.testing.assert_close(got, run(False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_capture_that_stops_half_way_leaves_no_trace(dtype, monkeypatch):
    def run(failing):
        model, batches = problem("cpu")
        step = TrainingStep(model, batches, RATES, dtype=dtype)

        def capture(*args, **kwargs):
            step.warm_up()
            for parameter in model.parameters():
                parameter.grad = torch.full_like(parameter, torch.nan)
            step.scaler.unscale_(step.optimizer)

        monkeypatch.setattr("astm_fast.training.step.capture", capture)
        monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
        step._capturing = failing
        for _ in RATES:
            step()
        return model.state_dict(), step.state()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)
