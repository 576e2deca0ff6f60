"""On the kernels, a model does what any `nn.Module` does. The baseline says what that is."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from astm_fast import use_backend
from astm_fast.backends import cpu
from astm_fast.models import freeze
from astm_fast.nn import TMGM, Block, Spatial
from tests.models import tiny

pytestmark = pytest.mark.usefixtures("on_kernels", "guard_bands")


@pytest.fixture
def model():
    return tiny.tiny_model()


@pytest.fixture
def plain(model):
    return tiny.baseline("astmnet", model)


@pytest.fixture
def x(model):
    return tiny.smooth_clips("astmnet", model)


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=2e-4, atol=2e-4)


def assert_same_step(model, plain, x, forward=None):
    tiny.assert_close(tiny.as_baseline(tiny.outcome(model, x, forward), plain), tiny.outcome(plain, x))


def norms(model):
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)]


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.01, momentum=0.9, nesterov=True, weight_decay=1e-2, foreach=True),
        lambda p: torch.optim.SGD(p, 0.01, momentum=0.9, fused=True),
        lambda p: torch.optim.AdamW(p, 0.001, eps=1e-3, fused=True),
    ],
    ids=["foreach SGD", "fused SGD", "fused AdamW"],
)
def test_optimisers_follow_the_baseline(model, plain, x, make):
    for network in (model, plain):
        optimiser = make(network.parameters())
        for _ in range(2):
            tiny.outcome(network, x)
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimiser.step()
    close(plain.converted(model.state_dict()), plain.state_dict())


def test_gradients_accumulate_and_a_graph_can_be_walked_twice(model, x):
    once = tiny.outcome(copy.deepcopy(model), x)["gradients"]
    loss = tiny.loss_of(model(x))
    loss.backward(retain_graph=True)
    (loss + tiny.loss_of(model(x))).backward()
    close({key: p.grad / 3 for key, p in model.named_parameters()}, once)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("prepare", [nn.Module.eval, freeze])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
@torch.no_grad()
def test_copies_are_equal_and_apart(model, x, prepare, duplicate):
    model = prepare(model)
    expected = model(x)
    other = duplicate(model)
    assert torch.equal(other(x), expected)
    other.load_state_dict(tiny.tiny_model(seed=1).state_dict())
    close(other(x), tiny.baseline("astmnet", other)(x))
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize(
    "update",
    [
        lambda model: [tensor.mul_(1.1) for tensor in model.parameters()],
        lambda model: [tensor.data.mul_(1.1) for tensor in model.parameters()],
        lambda model: model.load_state_dict(tiny.tiny_model(seed=1).state_dict(), assign=True),
        lambda model: model.train()(2 * tiny.tiny_clips(model)),
        lambda model: model.blocks[-1].temporal.norm.running_mean.numpy().fill(-3),
    ],
    ids=["in place", "through .data", "assigned", "running statistics", "through NumPy"],
)
@torch.no_grad()
def test_weights_never_go_stale(model, update):
    x = tiny.tiny_clips(model, clips=80)
    before = model.eval()(x)
    update(model)
    after = model.eval()(x)
    assert not torch.allclose(after, before, atol=1e-2)
    close(after, tiny.baseline("astmnet", model)(x))


@torch.no_grad()
def test_settings_and_unregistered_weights_never_go_stale(model, x):
    def check():
        got = model(x)
        with use_backend("reference"):
            close(got, model(x))

    norm = model.eval().blocks[-1].temporal.norm
    check()
    norm.eps = 1.0
    check()
    gamma = norm.weight.detach().clone()
    del norm.weight
    for factor in (2, 3):
        norm.weight = factor * gamma
        check()


@torch.no_grad()
def test_a_frozen_models_weights_are_prepared_once(model, x, monkeypatch):
    model = freeze(model)
    first = model(x)
    monkeypatch.setattr("astm_fast.ops.batch_norm.NormAffine", None)
    assert torch.equal(model(x), first)


def test_a_frozen_model_is_a_copy_that_threads_can_share(model, plain):
    frozen = freeze(model)
    assert model.training and all(p.requires_grad for p in model.parameters())
    model.load_state_dict(tiny.tiny_model(seed=1).state_dict())
    batches = [tiny.tiny_clips(model, frames=3 + seed % 2, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        close(list(pool.map(frozen, batches)), [plain.eval()(x) for x in batches])
    student = nn.Sequential(frozen, nn.Linear(tiny.CLASSES, 2)).train()
    student(batches[0]).sum().backward()
    assert not any(module.training for module in frozen.modules()) and student[1].weight.grad.any()


def test_inference_mode_leaves_the_model_trainable(model, plain, x):
    with torch.inference_mode():
        close(model.eval()(x), plain.eval()(x))
    assert_same_step(model.train(), plain.train(), x)


def test_moves_between_dtypes_and_devices(model, plain, x):
    expected = plain.eval()(x)
    with use_backend("reference"):
        close(model.eval().double()(x.double()).float(), expected)
        halved = copy.deepcopy(model).bfloat16()(x.bfloat16())
        assert (halved - expected).norm() < 0.05 * expected.norm()
    close(model.float().to(memory_format=torch.channels_last)(x), expected)
    state = model.state_dict()
    model.to("meta").to_empty(device="cpu").load_state_dict(state)
    close(model(x), expected)


@pytest.mark.parametrize("name", ["astmnet", "mb-agcn"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(name, dtype, backend):
    model = tiny.tiny_model(name)
    x = tiny.tiny_clips(model).to(dtype)
    expected = tiny.outcome(copy.deepcopy(model), x.float())
    got = tiny.outcome(model, x, torch.autocast("cpu", torch.bfloat16)(model))
    assert got["logits"]["logits"].dtype == torch.bfloat16
    # Values in bfloat16, from the reference, the products or the input norm, flip ReLUs.
    rounds = backend == "reference" or cpu.has_bfloat16()
    gradients = 0.2 if rounds else 0.1 if dtype == torch.bfloat16 else 0.012
    for group, share in {"logits": 0.012, "gradients": gradients, "statistics": 0.002}.items():
        assert tiny.distance(got[group], expected[group]) < share * tiny.size(expected[group])


@pytest.mark.parametrize(
    "frozen", ["input_norm", "blocks.0", "blocks", "norm", "weight", "spatial", "temporal"]
)
def test_frozen_parameters_get_no_gradient_and_change_no_other(model, x, frozen):
    expected = tiny.outcome(copy.deepcopy(model), x)
    for key, parameter in model.named_parameters():
        if frozen in key or key.startswith("input_norm"):
            parameter.requires_grad_(False)
            del expected["gradients"][key]
    tiny.assert_close(tiny.outcome(model, x), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda name, norm: norm.eval(),
        lambda name, norm: norm.train("temporal" in name),
        lambda name, norm: vars(norm).update(momentum=None, eps=0.1),
        lambda name, norm: vars(norm).update(track_running_stats=False),
    ],
    ids=["eval", "some in eval", "cumulative average", "untracked"],
)
def test_norm_settings_are_honoured(model, plain, x, change):
    for network in (model, plain):
        for name, module in network.named_modules():
            if module in norms(network):
                change(name, module)
    for _ in range(2):
        assert_same_step(model, plain, x)


def test_statistics_can_be_recalibrated(model, plain, x):
    for network in (model, plain):
        torch.optim.swa_utils.update_bn([x, 2 * x], network)
    close(plain.converted(model.state_dict()), plain.state_dict())


@pytest.mark.parametrize("prepare", [nn.Module.train, nn.Module.eval, freeze])
def test_input_gradients_reach_absent_people_too(model, prepare):
    model = prepare(model)
    x, plain = tiny.smooth_clips("astmnet", model).requires_grad_(), tiny.baseline("astmnet", model)
    got, expected = (torch.autograd.grad(tiny.loss_of(network(x)), x)[0] for network in (model, plain))
    close(got[..., 0], expected[..., 0])
    # An absent person's frames tie in the max-pool, so rounding decides which of them gets the gradient.
    close(got.sum(2), expected.sum(2))
    assert expected[3, ..., 1].any()


def test_a_second_derivative_is_refused_or_right(model, plain):
    def penalty_gradient(network):
        (gradient,) = torch.autograd.grad(tiny.loss_of(network(x)), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    x = tiny.smooth_clips("astmnet", model, absent=[]).requires_grad_()
    with pytest.raises(RuntimeError, match="reference"):
        penalty_gradient(model)
    with use_backend("reference"):
        close(penalty_gradient(model), penalty_gradient(plain))


def test_strided_and_expanded_inputs(model, plain, x):
    assert_same_step(model, plain, x.permute(4, 2, 0, 1, 3).contiguous().permute(2, 3, 1, 4, 0))
    expanded = x[..., :1].expand(x.shape)
    close(model(expanded), plain(expanded))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kinds", [Block, (Spatial, TMGM)], ids=["blocks", "halves"])
def test_activation_checkpointing_of_layers(model, x, kinds, reentrant):
    expected = tiny.outcome(copy.deepcopy(model), x)["gradients"]
    parameters = dict(model.named_parameters())

    def wrap(module):
        return checkpoint_wrapper.checkpoint_wrapper(
            module, checkpoint_fn=checkpoint, use_reentrant=reentrant
        )

    checkpoint_wrapper.apply_activation_checkpointing(model, wrap, lambda module: isinstance(module, kinds))
    tiny.loss_of(model(x)).backward()
    close({key: parameter.grad for key, parameter in parameters.items()}, expected)


def test_a_block_with_a_replaced_forward_gets_and_gives_tensors(model, plain, x):
    forward = model.blocks[1].forward
    model.blocks[1].forward = lambda x: 1.0 * forward(1.0 * x)
    assert_same_step(model, plain, x)


def test_activation_checkpointing_of_the_model(model, x):
    expected = tiny.outcome(copy.deepcopy(model), x)
    got = tiny.outcome(model, x, lambda x: checkpoint(model, x, use_reentrant=False))
    tiny.assert_close(got, {"gradients": expected["gradients"]})


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("path", ["blocks.1", "blocks.1.spatial", "blocks.2.temporal", "blocks.2.shortcut"])
def test_hooks_see_and_may_replace_every_bodys_values(model, plain, x, path, training):
    seen = []
    for network in (model, plain):
        layer = network.train(training).get_submodule(path)
        layer.register_forward_hook(lambda _, args, out: seen.extend([args[0], out]) or 0.5 * out)
    with torch.set_grad_enabled(training):
        close(model(x), plain(x))
    close([tensor.permute(0, 3, 1, 2) for tensor in seen[:2]], seen[2:])


def test_backward_hooks_see_every_bodys_gradient(model, plain, x):
    seen = []
    for network in (model, plain):
        network.blocks[1].spatial.register_full_backward_hook(
            lambda _, into, out: seen.extend([into[0], out[0]])
        )
    assert_same_step(model, plain, x)
    close([tensor.permute(0, 3, 1, 2) for tensor in seen[:2]], seen[2:])


def test_a_hook_on_all_modules_sees_finished_tensors(model, x):
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda _, args, out: seen.append(out)):
        model(x)
    assert len(seen) > 10 and all(out.isfinite().all() for out in seen)


def test_anomaly_detection_finds_nothing(model, plain, x):
    with torch.autograd.set_detect_anomaly(True):
        assert_same_step(model, plain, x)


def test_functional_call_uses_the_given_weights(model, x):
    other = tiny.tiny_model(seed=1)
    state = {key: value.clone() for key, value in other.state_dict().items()}
    close(torch.func.functional_call(model, state, x), other(x))


def test_dropout_acts_on_the_pooled_clip_in_training_only(x):
    model = tiny.tiny_model(drop_out=1.0)
    close(model(x), model.head.bias.expand(4, -1))
    close(model.eval()(x), model.head(model.embed(x)))


@pytest.mark.parametrize("training", [True, False])
def test_nan_is_not_swallowed(model, x, training):
    x[2, 0, 3, 4, 0] = torch.nan
    with torch.set_grad_enabled(training):
        assert model.train(training)(x).isnan().all(1).tolist() == [training, training, True, training]


@pytest.mark.parametrize("prepare", [nn.Module.eval, freeze])
@pytest.mark.parametrize("tracked", [True, False])
def test_an_empty_batch(model, x, prepare, tracked):
    with torch.set_grad_enabled(tracked):
        assert prepare(model)(x[:0]).shape == (0, tiny.CLASSES)


@pytest.mark.parametrize("name", ["astmnet", "mb-agcn", "ems-agcn"])
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x: x[0], ValueError, r"\(B, 3, T, 7, 2\).*\(3, 7, 7, 2\)"),
        (lambda x: x[:, :2], ValueError, r"\(B, 3, T, 7, 2\)"),
        (lambda x: x[:, :, :, :6], ValueError, "joints"),
        (lambda x: x[..., :1], ValueError, "people"),
        (lambda x: x[:, :, :0], ValueError, "empty"),
        (lambda x: x[:1, :, :1], ValueError, "more than 1 value"),
        (lambda x: x.to("meta"), ValueError, "cpu"),
        (lambda x: x.double(), TypeError, "float32"),
        (lambda x: x.long(), TypeError, "floating-point"),
        (lambda x: x.numpy(), TypeError, "ndarray"),
    ],
)
def test_wrong_input_is_named(name, spoil, error, message):
    model = tiny.tiny_model(name)
    with pytest.raises(error, match=message):
        model(spoil(tiny.tiny_clips(model)))
