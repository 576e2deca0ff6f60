"""What each of the kernel's augmentations does to a clip, on the reference and on every kernel."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from astm_fast.data.clip import Clip
from astm_fast.data.pipeline.augmentation import NO_AUGMENTATION
from astm_fast.data.pipeline.batches import Batcher
from astm_fast.data.pipeline.corruptions import corruptions_for
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.pipeline.resampling import BONES_PER_UNIT
from astm_fast.data.store import ClipStore
from astm_fast.layouts import get_layout, parts
from tests.data.feature_paths import KINECT, on_each_path, random_clip

COUNT = 600
SEED = torch.tensor([3, 5])
HIPS_DOWN = [0, *range(12, 20)]


def held_pose(frames=1, **kind):
    clip = random_clip(1, 1, **kind)
    return replace(clip, points=clip.points.repeat(frames, 1))


def copies(clip, device="cpu", streams="joint", frames=None, corruption=None, **augmentation):
    """(COUNT, T, V, C): as many draws on one clip, with only the named augmentations."""
    store = ClipStore.from_clips([clip])
    # Each clip draws by its index, so the one clip is listed many times.
    rows = {key: getattr(store, key).repeat(COUNT) for key in ("offsets", "people", "frames", "labels")}
    store = replace(store, ids=list(map(str, range(COUNT))), **rows)
    settings = Preprocessing(frames or clip.points.shape[1], 1, clip.dims, clip.scored, crop=1, repair="off")
    varied = replace(NO_AUGMENTATION, **augmentation) if augmentation else None
    batch = Batcher(store, settings, streams, varied, corruption, device)(torch.arange(COUNT), SEED)
    return batch[..., 0].movedim(1, -1).cpu()


def missing(batch):
    return (batch == 0).all(-1)


@on_each_path
def test_no_augmentation_changes_nothing(device):
    clip = random_clip(1, 9, scored=True, missing=0.1)
    torch.testing.assert_close(copies(clip, device, frames=6, mirror=0), copies(clip, device, frames=6))


@on_each_path
def test_stretching_changes_each_bones_length_and_not_its_direction(device):
    clip, bones = held_pose(2), [joint for joint, parent in enumerate(KINECT.parents) if joint != parent]
    plain, stretched = (copies(clip, device, "bone", stretch=it)[:, :, bones] for it in (0, 0.2))
    factors = stretched.norm(dim=-1) / plain.norm(dim=-1)
    torch.testing.assert_close(stretched, plain * factors[..., None])
    torch.testing.assert_close(factors[:, 0], factors[:, 1])
    assert [factors.min(), factors.max()] == pytest.approx([0.8, 1.2], abs=0.01)
    assert (torch.corrcoef(factors[:, 0].T) - torch.eye(len(bones))).abs().max() < 0.2


@on_each_path
def test_a_missing_elbow_does_not_take_the_stretched_hand_with_it(device):
    clip = held_pose(scored=True)
    clip.points[:, :, 5] = np.nan
    assert missing(copies(clip, device, stretch=0.2))[:, 0].any(0).nonzero().tolist() == [[5]]


@on_each_path
@pytest.mark.parametrize("dims", [2, 3])
def test_a_shear_adds_to_each_coordinate_a_share_of_the_others(device, dims):
    clip = held_pose(dims=dims)
    plain, sheared = copies(clip, device)[:, 0], copies(clip, device, shear=0.3)[:, 0]
    added = torch.linalg.lstsq(plain, sheared).solution - torch.eye(dims)
    torch.testing.assert_close(added.abs().amax(0), 0.3 * (1 - torch.eye(dims)), atol=0.01, rtol=0)


@on_each_path
def test_a_warp_keeps_both_ends_and_never_runs_backwards(device):
    clip = held_pose(200)
    clip.points[..., 0] += np.arange(200)[:, None]
    plain, warped = (copies(clip, device, frames=21, warp=it)[:, :, 0, 0] for it in (0, 0.8))
    torch.testing.assert_close(warped[:, [0, -1]], plain[:, [0, -1]])
    speeds = warped.diff() / plain.diff()
    assert 0.19 < speeds.min() < 0.3 and 1.7 < speeds.max() < 1.81


@on_each_path
def test_noise_reaches_a_fifth_of_the_points_in_half_of_the_clips(device):
    clip = held_pose(30, scored=True)
    noise = copies(clip, device, noise=0.5) - copies(clip, device, noise=0)
    assert not noise[..., 3].any(), "the confidence is left alone"
    noisy = noise.any(-1)
    hit = noisy.flatten(1).any(1)
    assert hit.float().mean() == pytest.approx(0.5, abs=0.06)
    assert noisy[hit].float().mean() == pytest.approx(0.2, abs=0.01)
    sigmas = [clip[points][:, :3].std() for clip, points in zip(noise[hit], noisy[hit], strict=True)]
    assert max(sigmas) * BONES_PER_UNIT == pytest.approx(0.5, rel=0.1)


@on_each_path
def test_hidden_legs_look_exactly_like_legs_that_were_never_seen(device):
    clip = random_clip(1, 5, scored=True)
    cut = replace(clip, points=clip.points.copy())
    cut.points[:, :, HIPS_DOWN] = np.nan
    never_seen = copies(cut, device, "joint+pose+reach")
    hidden = copies(clip, device, "joint+pose+reach", hide_legs=0.4)
    lost = missing(hidden).all(1)
    assert lost[:, 13].float().mean() == pytest.approx(0.4, abs=0.06)
    assert lost[:, 12].float().mean() == pytest.approx(0.3, abs=0.06), "some clips keep their hips"
    torch.testing.assert_close(hidden[lost[:, 0]], never_seen[lost[:, 0]])
    torch.testing.assert_close(copies(clip, device, "joint+pose+reach", corruption="legs"), never_seen)


@on_each_path
def test_the_face_goes_as_a_whole_and_single_joints_for_a_whole_clip(device):
    clip = random_clip(1, 3, layout=get_layout("coco17"), scored=True)
    lost = missing(copies(clip, device, hide_face=0.3)).float()
    assert lost.mean((0, 1)).tolist() == pytest.approx([0.3] * 5 + [0] * 12, abs=0.06)
    assert (lost[:, :, :5] == lost[:, :1, :1]).all()
    lost = missing(copies(clip, device, hide_joints=0.2))
    assert (lost == lost[:, :1]).all()
    assert lost.float().mean() == pytest.approx(0.1, abs=0.02)


def test_a_layout_without_legs_trains_and_refuses_the_test_that_hides_them():
    layout = get_layout([0, 0, 1, 0])
    clip = Clip(random_clip(1, 3, layout=layout, scored=True).points, layout, True)
    assert not missing(copies(clip, hide_legs=1, hide_face=1)).any()
    assert "legs" in corruptions_for(KINECT) and "legs" not in corruptions_for(layout)
    with pytest.raises(ValueError, match="custom4 has no legs to hide"):
        copies(clip, corruption="legs")


@pytest.mark.parametrize(
    ("name", "tips", "legs"),
    [
        ("ntu25", [15, 19, 21, 23, 2], HIPS_DOWN),
        ("kinect20", [15, 19, 7, 11, 3], HIPS_DOWN),
        ("coco17", [15, 16, 9, 10, 0], range(11, 17)),
        ("openpose18", [10, 13, 4, 7, 0], range(8, 14)),
        ("body25", [20, 23, 4, 7, 0], [*range(8, 15), *range(19, 25)]),
        ("mediapipe33", [29, 30, 17, 18, 0], range(23, 33)),
        ("smarthome15", [11, 12, 5, 6, 0], [*range(7, 13), 14]),
        # A hand: the wrist, and five fingers of two joints.
        ((0, 0, 1, 0, 3, 0, 5, 0, 7, 0, 9), [2, 4, 6, 8, 10], []),
        ((0,), [0] * 5, []),
    ],
)
def test_the_tips_that_stored_models_read_and_the_legs(name, tips, legs):
    layout = get_layout(name)
    assert (parts.tips(layout), parts.legs(layout)) == (tips, list(legs))
