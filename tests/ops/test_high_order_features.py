import importlib
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

import astm_fast
from astm_fast.backends import cpu
from astm_fast.backends.comparison import failure_of
from astm_fast.bindings import extensions
from astm_fast.bindings.streams import STREAMS, stream_channels
from astm_fast.layouts import Layout, get_layout
from astm_fast.ops.high_order_features import (
    check_features,
    high_order_features,
    high_order_features_reference,
)
from tests.data.feature_paths import on_each_kernel, on_each_path

EVERY_STREAM = "+".join(STREAMS)
RIGHT = math.pi / 2

# hip 0 - spine 1 - neck 2 - hand 3, and a foot 4 on the hip
TINY = Layout.from_dict({"parents": [1, 1, 1, 2, 0], "centre": 1, "neck": 2, "hip": 0})
HAND, FOOT = 3, 4


def tiny_clip(dims):
    """Three frames. The hand moves along x through 3, 4 and 11; the second person is absent."""
    pose = torch.tensor([[0, 0, 0], [0, 1, 0], [0, 2, 0], [3, 6, 0], [0, -2, 0]], dtype=torch.float32)
    frames = pose.repeat(3, 1, 1)
    frames[:, HAND, 0] = torch.tensor([3.0, 4.0, 11.0])
    frames[:, FOOT, 2] = 2
    x = torch.zeros(1, dims, 3, 5, 2)
    x[0, :, :, :, 0] = frames.permute(2, 0, 1)[:dims]
    return x


def channels(x, stream, frame, joint, device, scored=False):
    features = high_order_features(x.to(device), TINY, stream, scored=scored).cpu()
    assert not features[..., 1].any(), "an absent person is 0 in every channel"
    return features[0, :, frame, joint, 0].tolist()


def random_points(shape, missing=0.1, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(shape, generator=generator)
    return x.masked_fill(torch.rand(shape, generator=generator) < missing / shape[1], torch.nan)


def assert_matches_reference(x, layout, streams, scored=False):
    expected = high_order_features_reference(x.cpu().double(), layout, streams, scored=scored)
    found = high_order_features(x, layout, streams, scored=scored)
    assert found.shape[1] == stream_channels(streams, x.shape[1] - scored, scored)
    torch.testing.assert_close(found.cpu().double(), expected, atol=3e-6, rtol=1e-6)


@on_each_path
def test_values_worked_out_by_hand_in_3d(device):
    x = tiny_clip(3)
    mean = [18 / 15, 21 / 15, 6 / 15]
    bone6 = [5, math.acos(0.6), math.acos(0.8), RIGHT, 5, math.sqrt(34)]
    expected = {
        ("joint", 0, HAND): [3, 6, 0],
        ("bone", 0, FOOT): [0, -2, 2],
        ("joint_motion", 1, HAND): [7, 0, 0],
        ("joint_motion", 2, HAND): [0, 0, 0],
        ("bone_motion", 0, HAND): [1, 0, 0],
        ("joint9", 0, HAND): [3, 5, 0, 3 - mean[0], 6 - mean[1], -mean[2], 3, 4, 0],
        ("joint9", 0, FOOT): [0, -3, 2, -mean[0], -2 - mean[1], 2 - mean[2], 0, -2, 2],
        ("motion9", 0, HAND): [1, 0, 0, 8, 0, 0, 8, 0, 0],
        ("motion9", 1, HAND): [7, 0, 0, 7, 0, 0, 6, 0, 0],
        ("motion9", 2, HAND): [0, 0, 0, 0, 0, 0, -8, 0, 0],
        ("bone6", 0, HAND): bone6,
        ("bone9", 0, HAND): [3, 4, 0, *bone6],
        ("bone6", 0, 0): [1, RIGHT, math.pi, RIGHT, 0, 1],  # along an axis
        ("bone6", 0, 1): [0, 0, 0, 0, 1, 0],  # the root's bone has no length
        ("pose", 1, HAND): [4, 4, 0],
        # To the neck, the foot and the hand. With only two tips, one repeats.
        ("reach", 0, 0): [2, math.sqrt(8), *[math.sqrt(45)] * 4],
        ("speed", 1, HAND): [math.log(1 + 7 * 30)],
    }
    for key, values in expected.items():
        assert channels(x, *key, device) == pytest.approx(values, abs=1e-6), key


@on_each_path
def test_distances_to_the_partner(device):
    x = tiny_clip(2)
    x = torch.stack([x[..., 0], x[..., 0] + 3, x[..., 0] * torch.nan], -1).to(device)
    features = high_order_features(x, TINY, "partner")[0, :, 0].cpu()
    # The first one's hand goes from (3, 6) to (4, 6), and the second one's neck is at (3, 5).
    assert features[:, HAND, 0].tolist() == pytest.approx([1, 3, math.sqrt(18), math.sqrt(2) - 1])
    assert features[:, 0, 1].tolist() == pytest.approx([math.sqrt(10), math.sqrt(18), math.sqrt(18), 0])
    assert not features[..., 2].any()
    assert not high_order_features(x[..., :1], TINY, "partner").any()
    assert not high_order_features(x[..., ::2], TINY, "partner").any()


@on_each_path
def test_values_worked_out_by_hand_in_2d_with_a_confidence(device):
    x = torch.cat([tiny_clip(2), torch.zeros(1, 1, 3, 5, 2)], 1)
    x[0, 2, :, :, 0] = torch.tensor([0.5, 0.25, 1.0])[:, None]
    expected = {
        "joint+joint_motion": [3, 6, 0.5, 1, 0, 0.5],
        "joint9": [3, 5, 3 - 18 / 15, 6 - 21 / 15, 3, 4, 0.5],
        "motion9": [1, 0, 8, 0, 8, 0, 0.5],
        "bone9": [3, 4, 5, math.acos(0.6), math.acos(0.8), 5, math.sqrt(34), 0.5],
    }
    for stream, values in expected.items():
        assert channels(x, stream, 0, HAND, device, scored=True) == pytest.approx(values, abs=1e-6), stream


@on_each_path
def test_only_the_channels_that_need_a_missing_joint_are_zero(device):
    x = tiny_clip(3)
    x[0, 1, 0, 2, 0] = torch.nan  # one coordinate of the neck, in the first frame
    mean = [18 / 14, 19 / 14, 6 / 14]
    assert channels(x, EVERY_STREAM.removesuffix("+partner"), 0, 2, device) == [0] * 55
    assert channels(x, "bone9", 0, HAND, device) == pytest.approx([0] * 8 + [math.sqrt(34)])
    assert channels(x, "joint9", 0, HAND, device) == pytest.approx(
        [3, 5, 0, 3 - mean[0], 6 - mean[1], -mean[2], 0, 0, 0]
    )
    assert channels(x, "joint_motion+bone_motion", 0, HAND, device) == [1, 0, 0, 0, 0, 0]
    assert channels(x, "pose+reach", 0, HAND, device) == pytest.approx([0] * 4 + [math.sqrt(77)] + [0] * 4)
    assert channels(x, "bone_motion", 1, HAND, device) == [7, 0, 0]


@on_each_kernel
@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    layout=st.sampled_from(["ntu25", "coco17", "mediapipe33", (0,)]).map(get_layout),
    sizes=st.tuples(st.integers(1, 5), st.integers(2, 3), st.integers(1, 13), st.integers(1, 3)),
    scored=st.booleans(),
    streams=st.lists(st.sampled_from(list(STREAMS)), min_size=1, max_size=16),
)
def test_kernel_matches_float64_reference(device, layout, sizes, scored, streams):
    clips, dims, frames, people = sizes
    x = random_points((clips, dims + scored, frames, layout.num_joints, people))
    assert_matches_reference(x.to(device), layout, streams, scored)


@on_each_kernel
def test_strided_and_expanded_input(device):
    layout = get_layout("kinect20")
    x = random_points((2, 3, 20, 9, 2)).to(device).transpose(2, 3)
    assert_matches_reference(x[:, :, ::2], layout, EVERY_STREAM)
    assert_matches_reference(x[:1].expand(3, -1, -1, -1, -1), layout, EVERY_STREAM)


@on_each_kernel
def test_writes_all_of_its_output_and_nothing_else(device, guard_bands):
    x = random_points((3, 4, 7, 17, 3)).to(device)
    assert_matches_reference(x, get_layout("coco17"), EVERY_STREAM, scored=True)


@on_each_kernel
def test_half_precision_empty_batches_and_repeats(device):
    x = random_points((4, 3, 300, 25, 2)).to(device).bfloat16()
    features = high_order_features(x, "ntu25", EVERY_STREAM)
    assert torch.equal(features, high_order_features(x.float(), "ntu25", EVERY_STREAM).bfloat16())
    assert high_order_features(x[:0], "ntu25", "bone6").shape == (0, 6, 300, 25, 2)


def test_gradients_come_from_the_reference_and_stay_finite():
    x = random_points((1, 3, 3, 5, 1), missing=0).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: high_order_features(x, TINY, EVERY_STREAM), x, fast_mode=True)
    awkward = tiny_clip(3)
    awkward[0, :, 1, FOOT, 0] = torch.nan
    high_order_features(awkward.requires_grad_(), TINY, EVERY_STREAM).sum().backward()
    assert awkward.grad.isfinite().all() and awkward.grad.any()


def test_compiles_as_one_graph():
    x, layout = random_points((2, 3, 4, 17, 1)), get_layout("coco17")
    compiled = torch.compile(high_order_features, backend="eager", fullgraph=True)
    streams = "joint9+bone+reach"
    torch.testing.assert_close(compiled(x, layout, streams), high_order_features(x, layout, streams))


@pytest.mark.parametrize(
    ("x", "streams", "error", "message"),
    [
        (torch.zeros(1, 3, 2, 6, 1), "joint", ValueError, r"\(N, 2 or 3, T, 5, M\)"),
        (torch.zeros(1, 4, 2, 5, 1), "joint", ValueError, "scored=False"),
        (torch.zeros(3, 2, 5), "joint", ValueError, r"not \(3, 2, 5\)"),
        (torch.zeros(1, 3, 2, 5, 1), "joint+bones", ValueError, "unknown stream 'bones'"),
        (torch.zeros(1, 3, 2, 5, 1, dtype=torch.int32), "joint", TypeError, "floating-point"),
    ],
)
def test_bad_input_says_what_was_expected(x, streams, error, message):
    with pytest.raises(error, match=message):
        high_order_features(x, TINY, streams)


def test_without_the_extension_a_named_back_end_raises_and_the_automatic_choice_warns(monkeypatch):
    monkeypatch.setattr(extensions, "_load", lambda name: "a test hid it")
    with astm_fast.use_backend("cpu"), pytest.raises(ValueError, match="a test hid it"):
        high_order_features(tiny_clip(3), TINY, "joint")
    with astm_fast.use_backend(None), pytest.warns(RuntimeWarning, match="a test hid it"):
        assert torch.equal(high_order_features(tiny_clip(3), TINY, "joint"), tiny_clip(3))


def test_forward_mode_ad_keeps_its_tangent():
    x = tiny_clip(3)
    with forward_ad.dual_level():
        out = high_order_features(forward_ad.make_dual(x, 2 * x), TINY, "bone")
        assert torch.equal(forward_ad.unpack_dual(out).tangent, 2 * forward_ad.unpack_dual(out).primal)


def spoil_the_kernel(monkeypatch):
    """Returns the op's module, which has checked no device yet."""
    features = importlib.import_module("astm_fast.ops.high_order_features")
    right = features.launch
    monkeypatch.setattr(features, "launch", lambda *args: right(*args).roll(1, 3))
    monkeypatch.setattr(features, "_verdicts", {})
    return features


def test_the_first_use_check_finds_a_wrong_kernel_and_waits_for_a_capture_to_end(monkeypatch):
    module, device = getattr(extensions.load("_cpu"), cpu.active_isa()), torch.device("cpu")
    assert failure_of(check_features(device, module)) is None
    features = spoil_the_kernel(monkeypatch)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert features._why_untrusted(module, device) is None
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    assert "high_order_features (forward) is off" in features._why_untrusted(module, device)


@pytest.mark.gpu
def test_a_kernel_that_fails_its_check_gives_way_to_the_reference(monkeypatch):
    spoil_the_kernel(monkeypatch)
    x = tiny_clip(3).cuda()
    with pytest.warns(RuntimeWarning, match="failed its check"):
        assert torch.equal(high_order_features(x, TINY, "joint"), x)


@pytest.mark.gpu
def test_offsets_past_two_to_the_31_and_more_clips_than_blocks():
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB of free GPU memory")
    assert extensions.why_not("_cuda") is None
    x = torch.randn(70_000, 3, 16, 25, 2, device="cuda")
    features = high_order_features(x, "ntu25", EVERY_STREAM)
    assert features.numel() > 2**31
    assert torch.equal(features[-2:], high_order_features(x[-2:], "ntu25", EVERY_STREAM))
