import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from astm_fast.data.clip import Clip
from astm_fast.data.pipeline.model_input import preprocess, preprocess_reference
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.store import ClipStore
from astm_fast.layouts import Layout, get_layout
from tests.data.feature_paths import KINECT, on_the_cpu, random_clip

NAN = np.nan
CHAIN = Layout.from_dict({"parents": [0, 0, 1], "hip": 0})


def walking(*hip_x):
    """A chain of two bones of length 0.5, so the unit is 2, whose hip is at (x, 7) in each frame."""
    return np.array([[[[x, 7], [x, 7.5], [x, 8]] for x in hip_x]], np.float32)


def joints(points, frames, **settings):
    """The `joint` stream as (M, T, V, C)."""
    preprocessing = Preprocessing(frames, len(points), dims=2, **{"crop": 1, "repair": "off", **settings})
    return preprocess([Clip(points, CHAIN)], CHAIN, preprocessing, "joint")[0].permute(3, 1, 2, 0).numpy()


@on_the_cpu
def test_centres_scales_and_interpolates(device):
    found = joints(walking(10, 12, 20), 5)[0]
    assert found[:, 0, 0].tolist() == [0, 0.5, 1, 3, 5]
    assert found[2].tolist() == [[1, 0], [1, 0.25], [1, 0.5]]


@on_the_cpu
def test_a_missing_point_is_never_blended_and_spares_the_frames_beside_it(device):
    points = walking(10, 12, 20)
    points[0, 1, 2] = NAN
    assert joints(points, 5)[0, :, 2].tolist() == [[0, 0.5], [0, 0], [0, 0], [0, 0], [5, 0.5]]


@on_the_cpu
def test_the_origin_is_the_hip_of_the_first_complete_frame(device):
    points = walking(10, 12, 20)
    points[0, 0, 2] = NAN
    assert joints(points, 3)[0, :, 0, 0].tolist() == [-1, 0, 4]
    points[0, :, 0] = NAN  # with no hip at all, it is that frame's mean
    assert joints(points, 3)[0, 1].tolist() == [[0, 0], [0, -0.125], [0, 0.125]]


@on_the_cpu
def test_smoothing_is_a_mean_of_three_frames(device):
    assert joints(walking(0, 6, 6, 18), 4, smoothing=True)[0, :, 0, 0] == pytest.approx([0, 1, 4, 6])


@on_the_cpu
def test_the_person_who_moves_most_leads_and_the_distance_to_others_survives(device):
    found = joints(np.concatenate([walking(30, 30), walking(NAN, NAN), walking(10, 12)]), 2)
    assert found[:, :, 0, 0].tolist() == [[0, 1], [10, 10], [0, 0]]
    assert not found[2].any()


@on_the_cpu
@pytest.mark.parametrize(
    "hidden", [[], [0], [0, 1, 2, 4, 6, 8, 10, 12, 14, 16, 18]], ids=["all", "no hip", "no bone"]
)
def test_neither_place_nor_unit_matters(device, hidden):
    points = random_clip(2, 23, missing=0.1).points
    points[:, :, hidden] = NAN
    clips = [Clip(points), Clip(points * 1000 + np.float32([2000, -500, 3000]))]
    first, second = preprocess(clips, KINECT, Preprocessing(16, 2), "joint+joint9+bone9+motion9")
    assert first.any()
    torch.testing.assert_close(first, second, atol=2e-4, rtol=0)


@on_the_cpu
@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    layout=st.sampled_from(["kinect20", "coco17"]).map(get_layout),
    preprocessing=st.builds(
        Preprocessing, st.integers(1, 20), st.integers(1, 3), st.integers(2, 3), st.booleans(), st.booleans()
    ),
    size=st.tuples(st.integers(1, 4), st.integers(1, 40)),
    missing=st.sampled_from([0, 0.05, 0.4]),
    crop=st.sampled_from([(0, 1), (0, 3), (2, 3)]),
)
def test_prediction_equals_the_float64_reference_for_export(
    device, layout, preprocessing, size, missing, crop
):
    kind = {"layout": layout, "dims": preprocessing.dims, "scored": preprocessing.scored}
    clips = [random_clip(*size, missing=missing, seed=seed, **kind) for seed in range(2)]
    points = torch.from_numpy(np.stack([clip.points for clip in clips])).double()
    arguments = layout, preprocessing, "joint+joint9+bone_motion", crop
    expected = preprocess_reference(points, *arguments)
    torch.testing.assert_close(preprocess(clips, *arguments).double(), expected, atol=2e-6, rtol=0)


def test_test_crops_are_centred_or_spread_from_end_to_end():
    preprocessing = Preprocessing()
    assert preprocessing.window(200) == (5, 190)
    assert [preprocessing.window(200, (k, 3)) for k in range(3)] == [(0, 170), (15, 170), (30, 170)]
    assert preprocessing.window(1, (1, 2)) == (0, 1)


@pytest.mark.parametrize(
    ("pairs", "slots"),
    [([], 1), ([0], 1), ([0, 10, 20, 30, 40], 2), ([0, 1, 2], 2)],
    ids=["none", "a stray body", "one clip in twenty", "a rare class"],
)
def test_slots_are_those_that_training_clips_really_fill(pairs, slots):
    labels = ["rare"] * 4 + ["common"] * 97
    people = [3 if i == 100 else 1 + (i in pairs) for i in range(101)]
    clips = [
        Clip(walking(1).repeat(m, 0), CHAIN, label=label) for m, label in zip(people, labels, strict=True)
    ]
    found = Preprocessing.for_store(ClipStore.from_clips(clips), np.arange(100), frames=32)
    assert found == Preprocessing(32, slots, dims=2, up=1) == Preprocessing.from_dict(found.to_dict())


def test_bad_input_names_the_clip_and_the_cause():
    with pytest.raises(
        ValueError, match=r"a\.npy has 2D points without a confidence, but the model takes 3D"
    ):
        preprocess([Clip(walking(1), name="a.npy")], CHAIN, Preprocessing(), "joint")
    with pytest.raises(ValueError, match=r"a\.npy: expected points \(M, T, 20, 2\)"):
        preprocess([Clip(walking(1), name="a.npy")], KINECT, Preprocessing(dims=2), "joint")
    with pytest.raises(ValueError, match=r"a\.npy: nobody"):
        preprocess([Clip(walking(NAN), name="a.npy")], CHAIN, Preprocessing(dims=2), "joint")
    with pytest.raises(ValueError, match="frames must be a whole number"):
        Preprocessing(frames=0)
