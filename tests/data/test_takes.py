"""Clips of one take stay on one side of a drawn split, and independent clips are not tied together."""

import numpy as np
import pytest

from astm_fast.data import Clip, ClipStore, load_clips
from astm_fast.data.splits import split_caveat
from astm_fast.data.synthetic import synthetic_clips
from astm_fast.data.takes import find_takes
from astm_fast.layouts import LAYOUTS
from tests.data.samples import metres


def store_of(points):
    """`points` has each clip's by its name, whose folder is its class."""
    clips = (
        Clip(np.float32(own[None]), LAYOUTS["kinect20"], name=name, label=name.partition("/")[0])
        for name, own in points.items()
    )
    return ClipStore.from_clips(clips, splits={})


def assert_apart(points, take_of, seed, same_class=False):
    store = load_clips(store_of(points), seed=seed)
    train, test = (
        {(take_of[store.ids[i]], same_class and store.labels[i]) for i in store.splits[split]}
        for split in ("train", "test")
    )
    assert not train & test
    assert set(store.labels[store.splits["test"]]) == set(store.labels)
    assert len(store.splits["test"]) < len(store) / 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("a/IMG_{take}.mp4", lambda points, noise: (points + 30 * noise)[3:]),
        ("a/small_{other}", lambda points, noise: (points + noise) / (640, 480, 1)),
    ],
    ids=["trimmed, in another format", "renamed, resized and estimated anew"],
)
def test_a_conversion_stays_with_its_original(name, convert, seed):
    rng, points, take_of = np.random.default_rng(seed), {}, {}
    for take, other in enumerate(rng.permutation(20)):
        original, names = metres(12, seed=take), (f"a/IMG_{take}.mov", name.format(take=take, other=other))
        points |= {names[0]: original, names[1]: convert(original, rng.normal(0, 0.01, original.shape))}
        take_of |= dict.fromkeys(names, take)
    assert_apart(points, take_of, seed)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["video{video}_{cut}", "video{video}/{cut}", "{number}"])
@pytest.mark.parametrize("cuts", [(5, 9, 12, 4, 8, 6), (30, 6, 6)])
def test_repetitions_that_were_cut_from_one_video_stay_together(name, cuts, seed):
    rng, points, take_of = np.random.default_rng(seed), {}, {}
    for label in ("down", "up"):
        for video, count in enumerate(cuts):
            for cut in range(count):
                clip = f"{label}/" + name.format(video=video, cut=cut, number=len(points))
                points[clip], take_of[clip] = metres(1, seed=video) + rng.normal(0, 0.1, (10, 20, 3)), video
    # Bare numbers cannot tie one class's cuts to another's.
    assert_apart(points, take_of, seed, same_class=name == "{number}")


@pytest.mark.parametrize("cut", ["_{0}0_{1}0", "_{0}.5s-{1}.5s", "-00.{0:02}.500-00.{1:02}.500-seg{0}"])
def test_cuts_that_are_named_by_their_start_and_end_stay_together(cut):
    points, take_of = {}, {}
    for video in range(6):
        for start, label in enumerate(["sit", "stand", "wave"] * 2):
            clip = f"{label}/take_{video}{cut.format(start, start + 1)}"
            points[clip], take_of[clip] = metres(seed=len(points)), video
    assert_apart(points, take_of, seed=0)


@pytest.mark.parametrize("kind", ["moving", "held", "damaged"])
def test_independent_clips_are_takes_of_their_own(kind):
    rng, points = np.random.default_rng(0), {}
    for i, clip in enumerate(synthetic_clips(train=6, test=0)):
        own = metres(1) + rng.normal(0, 0.001, (9, 20, 3)) if kind == "held" else clip.points[0]
        if kind == "damaged":
            own[:, [0, i % 20]] = own[::3] = np.nan
        points[f"{clip.label}/clip_{i}"] = own
    assert len(set(find_takes(store_of(points), np.arange(48)))) == 48


def test_only_a_split_that_is_blind_to_people_has_a_caveat():
    store = store_of({f"a/p{i % 5}_{i}": metres(seed=i) for i in range(10)})
    assert "does not speak for new people" in split_caveat(load_clips(store))
    assert split_caveat(load_clips(store, group=r"p\d")) is split_caveat(synthetic_clips(0, 1, 1)) is None


def test_a_few_clips_of_another_view_do_not_make_all_the_rest_one_take():
    rng = np.random.default_rng(0)
    points = {f"a/{i}": metres(9, seed=i % 6 == 0) + rng.normal(0, 0.005, (9, 20, 3)) for i in range(24)}
    assert np.bincount(find_takes(store_of(points), np.arange(24))).max() <= 5
