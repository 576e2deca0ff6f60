from dataclasses import replace

import numpy as np
import pytest
import torch

import astm_fast
from astm_fast.data.clip import Clip
from astm_fast.data.pipeline.augmentation import NO_AUGMENTATION, Augmentation
from astm_fast.data.pipeline.batches import Batcher
from astm_fast.data.pipeline.corruptions import Corruptor
from astm_fast.data.pipeline.draws import Draws
from astm_fast.data.pipeline.model_input import preprocess
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.store import ClipStore
from astm_fast.layouts import get_layout
from tests.data.feature_paths import KINECT, on_each_kernel, on_each_path, random_clip

SEED = torch.tensor([3, 5])
EVERYTHING = Augmentation(mirror=0.5, rnd=0.3, cfo=0.5, ni=0.5)
NOTHING = NO_AUGMENTATION
STREAMS = "joint+bone_motion+joint9+speed+partner"


def ragged_store(**kind):
    sizes = [(1, 1), (2, 9), (1, 40), (3, 17), (1, 2), (2, 700)]
    clips = [random_clip(*size, missing=0.05 * (i % 2), seed=i, **kind) for i, size in enumerate(sizes)]
    rates = [None, 10, 59.94, 30, 120, 25]
    return ClipStore.from_clips(replace(clip, fps=fps) for clip, fps in zip(clips, rates, strict=True))


def many_draws(clip, count=400, frames=None, **settings):
    """The `joint` stream (count, T, V, C) of as many copies of a one-person clip."""
    store = ClipStore.from_clips([clip] * count)
    preprocessing = Preprocessing(
        frames or clip.points.shape[1], 1, clip.dims, clip.scored, crop=1, repair="off"
    )
    return Batcher(store, preprocessing, "joint", **settings)(torch.arange(count), SEED)[..., 0].movedim(
        1, -1
    )


def missing(batch):
    return (batch == 0).all(-1)


def still(frames, **kind):
    """One pose, held."""
    clip = random_clip(1, 1, **kind)
    return replace(clip, points=clip.points.repeat(frames, 1))


@on_each_path
@pytest.mark.parametrize("crop", [(0, 1), (2, 3)])
def test_a_test_batch_is_what_prediction_makes(device, crop):
    store, preprocessing = ragged_store(), Preprocessing(12, 2, frame_rate=30)
    batch = Batcher(store, preprocessing, STREAMS, device=device, crop=crop)(torch.tensor([5, 0, 3, 3]))
    assert batch.device.type == device
    expected = preprocess([store[i] for i in (5, 0, 3, 3)], KINECT, preprocessing, STREAMS, crop)
    torch.testing.assert_close(batch.cpu(), expected)


@on_each_kernel
@pytest.mark.parametrize(("dims", "scored"), [(2, False), (2, True), (3, False), (3, True)])
def test_augmented_batches_match_the_reference(device, dims, scored):
    store = ragged_store(layout=get_layout("coco17"), dims=dims, scored=scored)
    arguments = (
        store,
        Preprocessing(12, 2, dims, scored, smoothing=scored, frame_rate=30),
        STREAMS,
        EVERYTHING,
    )
    batch = Batcher(*arguments, device=device)(torch.arange(6), SEED)
    with astm_fast.use_backend("reference"):
        torch.testing.assert_close(batch.cpu(), Batcher(*arguments)(torch.arange(6), SEED))


@on_each_kernel
def test_a_clip_depends_on_the_seed_and_not_on_its_batch(device):
    batcher = Batcher(ragged_store(), Preprocessing(12, 2), STREAMS, EVERYTHING, device=device)
    whole = batcher(torch.arange(6), SEED)
    assert torch.equal(whole, batcher(torch.arange(6), SEED))
    torch.testing.assert_close(batcher(torch.tensor([3, 1]), SEED), whole[[3, 1]])
    for seed in ([4, 5], [3, 6]):
        assert (batcher(torch.arange(6), torch.tensor(seed)) != whole).flatten(1).any(1).all()
    assert batcher(torch.arange(0), SEED).shape == (0, batcher.channels, 12, 20, 2)


def test_draws_are_uniform_and_unrelated():
    steps = [Draws.of(torch.tensor([0, step]), torch.arange(4000)).uniform(0, 4) for step in (0, 1)]
    columns = torch.cat([steps[0], steps[1], steps[0].roll(1, 0)], 1)
    assert (torch.corrcoef(columns.T) - torch.eye(12)).abs().max() < 0.06
    assert (columns.sort(0).values - torch.linspace(0, 1, 4000)[:, None]).abs().max() < 0.035


def test_random_crops_keep_70_to_100_percent_anywhere_in_the_clip():
    clip = still(100)
    clip.points[..., 0] += np.arange(100)[:, None]
    batch = many_draws(clip, augmentation=replace(NOTHING, min_crop=0.7))[:, :, 0, 0]
    first, last = (batch[:, [0, -1]] / many_draws(clip, 1)[0, 1, 0, 0]).round().T
    length = last - first + 1
    assert (length.min(), length.max(), first.min(), last.max()) == (70, 100, 0, 99)
    assert first.max() > 25


@pytest.mark.parametrize(("up", "dims", "widest"), [(1, 3, 1.05), (None, 3, 0.3), (1, 2, 0.3)])
def test_rotation_suits_the_data_and_keeps_the_shape(up, dims, widest):
    clip = still(1, layout=replace(KINECT, up=up), dims=dims, scored=True)
    plain = many_draws(clip, 1)[0, 0]
    turned = many_draws(clip, augmentation=replace(NOTHING, rotation=0.3, yaw=1.05, scale=0.1))[:, 0]
    assert (turned[..., dims] == plain[:, dims]).all(), "the confidence is left alone"
    matrices = torch.linalg.lstsq(plain[None, :, :dims].expand(400, -1, -1), turned[..., :dims]).solution.mT
    scales = torch.linalg.svdvals(matrices)
    assert (scales[:, 0] - scales[:, -1]).max() < 1e-5 and (torch.linalg.det(matrices) > 0).all()
    assert [scales.min(), scales.max()] == pytest.approx([0.9, 1.1], abs=0.01)
    swing = torch.atan2(matrices[:, -1, 0], matrices[:, 0, 0])
    assert [swing.min(), swing.max()] == pytest.approx([-widest, widest], abs=0.08)
    if dims == 3:
        assert (matrices[:, 1, 1] / scales[:, 0]).min() > np.cos(0.3) ** 2 - 0.03, "nobody is laid down"


def test_mirroring_swaps_left_and_right():
    clip = still(1)
    plain, mirrored = many_draws(clip, 1), many_draws(clip, 1, augmentation=replace(NOTHING, mirror=1))
    left, right = map(list, zip(*KINECT.pairs, strict=True))
    torch.testing.assert_close(mirrored[:, :, left], plain[:, :, right] * torch.tensor([-1, 1, 1]))
    with pytest.raises(ValueError, match="pairs"):
        many_draws(still(1, layout=get_layout([0, 0])), 1, augmentation=Augmentation(mirror=0.5))


def test_rnd_drops_30_percent_of_the_joints_in_every_frame():
    lost = missing(many_draws(random_clip(1, 30, scored=True), 50, corruption="rnd"))
    assert (lost.sum(2) == 6).all()
    assert (lost.float().mean((0, 1)) - 0.3).abs().max() < 0.05


@pytest.mark.parametrize(
    ("layout", "frames", "hands"), [(KINECT, 30, [6, 7, 10, 11]), (get_layout([0, 0, 1, 0]), 4, [2, 3])]
)
def test_cfo_hides_the_hands_in_ten_frames(layout, frames, hands):
    lost = missing(many_draws(random_clip(1, frames, layout=layout, scored=True), 50, corruption="cfo"))
    assert (lost[:, :, hands].all(2).sum(1) == min(frames, 10)).all()
    assert lost.sum() == 50 * min(frames, 10) * len(hands)


def test_ni_shakes_20_percent_of_the_joints_by_half_a_bone_in_any_unit():
    pose = np.cumsum(np.full((20, 3), 0.2 / 3**0.5), 0)  # a chain with bones of 0.2 m
    corrupt = Corruptor({"ni": 1}, get_layout([0, *range(19)]), 3, torch.device("cpu"))
    for unit in (1, 1000):
        points = torch.from_numpy(pose * unit).float().expand(20, 1, 50, -1, -1)
        noise = corrupt(points, torch.full((20,), 50), Draws.of(SEED, torch.arange(20))) - points
        assert (noise.any(-1).sum(-1) == 4).all()
        assert noise[noise != 0].std() == pytest.approx(0.1 * unit, rel=0.03)


def test_a_corruption_as_augmentation_hits_its_share_of_clips():
    lost = missing(many_draws(random_clip(1, 3, scored=True), augmentation=replace(NOTHING, rnd=0.25)))
    assert lost.flatten(1).any(1).float().mean() == pytest.approx(0.25, abs=0.06)


def test_bad_settings_and_stores_are_refused():
    store = ClipStore.from_clips([Clip(random_clip(1, 3).points, KINECT, name="a.npy")])
    with pytest.raises(ValueError, match="unknown corruption 'fog'"):
        Batcher(store, Preprocessing(), "joint", corruption="fog")
    with pytest.raises(ValueError, match="the model takes 2D"):
        Batcher(store, Preprocessing(dims=2), "joint")
    with pytest.raises(ValueError, match=r"a\.npy is empty or lies outside"):
        Batcher(replace(store, offsets=store.offsets + 1), Preprocessing(), "joint")
    with pytest.raises(IndexError):
        Batcher(store, Preprocessing(), "joint")(torch.tensor([1]))
    with pytest.raises(ValueError, match=r"rotation must be from 0 to 6\.28 radians"):
        Augmentation(rotation=30)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("augmentation", [Augmentation(), EVERYTHING], ids=["default", "corrupted"])
def test_a_cuda_graph_follows_its_indices_and_seed(backend, augmentation):
    batcher = Batcher(ragged_store(), Preprocessing(12, 2), STREAMS, augmentation, device="cuda")
    indices, seed, graph = torch.arange(3, device="cuda"), SEED.cuda(), torch.cuda.CUDAGraph()
    assert batcher.resident
    with astm_fast.use_backend(backend):
        batcher(indices, seed)
        with torch.cuda.graph(graph):
            batch = batcher(indices, seed)
        indices += 3
        seed += 1
        graph.replay()
        assert torch.equal(batch, batcher(indices, seed))


@pytest.mark.gpu
def test_clips_that_do_not_fit_are_staged(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 1000))
    arguments = ragged_store(), Preprocessing(12, 2), STREAMS, EVERYTHING
    staged = Batcher(*arguments, device="cuda")
    batch = staged(torch.arange(6, device="cuda"), SEED.cuda())
    assert batch.is_cuda and not staged.resident
    assert torch.equal(batch.cpu(), Batcher(*arguments)(torch.arange(6), SEED))
