import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from astm_fast.cli.evaluate import print_scores
from astm_fast.data.pipeline.model_input import preprocess
from astm_fast.data.store import ClipStore
from astm_fast.inference import Recognizer
from astm_fast.training import Evaluator, evaluate, load_checkpoint
from tests.data.samples import pixels, write
from tests.training.tiny import clips, train, write_folder


def scores(run, data=None, *arguments, **options):
    return Evaluator(run, clips() if data is None else data, device="cpu", **options).scores(*arguments)


@pytest.mark.parametrize("crops", [1, 3])
def test_the_fusion_is_the_weighted_mean_of_each_model_on_each_crop(crops, ensemble):
    checkpoint, found = load_checkpoint(ensemble), scores(ensemble, None, None, crops)
    test = [clips()[i] for i in clips().splits["test"]]
    expected = sum(
        weight
        / crops
        * member.model(
            preprocess(test, checkpoint.layout, checkpoint.preprocessing, member.streams, (k, crops))
        )
        for member, weight in zip(checkpoint.members, (0.6, 0.4), strict=True)
        for k in range(crops)
    )
    assert found.ids == [clip.name for clip in test]
    expected /= checkpoint.temperature
    torch.testing.assert_close(torch.from_numpy(found.logits), expected, rtol=1e-4, atol=1e-5)


def test_clips_and_classes_are_matched_by_name_whatever_their_order(ensemble):
    backwards = [clips()[i] for i in reversed(range(48))]
    splits = {"train": range(16, 48), "test": range(16)}
    other = ClipStore.from_clips(backwards, classes=clips().classes[::-1], splits=splits)
    assert scores(ensemble, other).summary() == ensemble.scores()["test"]


def test_some_members_can_be_scored_alone(ensemble):
    alone = scores(ensemble, members=["bone_motion"])
    np.testing.assert_array_equal(alone.logits, scores(ensemble).members["bone_motion"])
    with pytest.raises(ValueError, match="no member 'bone', only joint, bone_motion"):
        scores(ensemble, members=["bone"])


@pytest.mark.parametrize("corruption", ["rnd", "cfo", "ni"])
def test_corruptions_are_seeded(corruption, ensemble):
    clean, (first, again, other) = (
        scores(ensemble),
        (scores(ensemble, None, corruption, 1, it) for it in (0, 0, 1)),
    )
    np.testing.assert_array_equal(first.logits, again.logits)
    assert (first.logits != other.logits).any() and (first.logits != clean.logits).any()


def test_duplicates_of_training_and_validation_clips_are_also_scored_apart(ensemble):
    seen = [clips().ids.index(next(iter(ensemble.splits()[split]))) for split in ("train", "val")]
    copies = [replace(clips()[i], name=f"copy {i}") for i in seen]
    test = [*copies, *map(clips().__getitem__, clips().splits["test"])]
    summary = scores(ensemble, ClipStore.from_clips(test, splits={"test": range(18)})).summary()
    assert (summary["clips"], summary["duplicates"]) == (18, 2)
    assert summary["duplicate_free"] == ensemble.scores()["test"]["duplicate_free"]


def test_unknown_classes_are_refused(ensemble):
    other = ClipStore.from_clips([replace(clips(1)[0], label="dance")], splits={"test": [0]})
    with pytest.raises(ValueError, match="does not know, such as 'dance'"):
        scores(ensemble, other)


def test_a_drawn_split_does_not_leak_when_the_folder_changes(tmp_path):
    data = write_folder(tmp_path / "data")
    run = train(tmp_path / "run", data, epochs=1, layout="kinect20")
    test = list(run.splits()["test"])
    write_folder(data, clips(1), names=lambda i: f"new{i}")
    assert Evaluator(run).scores().ids == Evaluator(run, data).scores().ids == test

    fresh = write_folder(tmp_path / "fresh", clips(1), names=lambda i: f"new{i}")
    assert evaluate(run, fresh)["clips"] == evaluate(run.checkpoint, fresh)["clips"] == 48

    next(data.glob(f"{test[0].removesuffix('.npy')}.npy")).unlink()
    with pytest.raises(ValueError, match="1 of its test clips have left"):
        evaluate(run)
    summary = evaluate(run, data)
    assert (summary["clips"], summary["duplicates"]) == (48 + len(test) - 1, 0)
    shutil.rmtree(data)
    with pytest.raises(ValueError, match="has gone; name the data"):
        evaluate(run)


def test_a_group_stays_out_of_training_in_validation_too(tmp_path):
    data = write_folder(tmp_path / "data", names=lambda i: f"person{i // 8}_{i}")
    run = train(tmp_path / "run", data, epochs=1, layout="kinect20", group=r"person\d", seed=3)
    people = [{clip.split("/")[-1][:7] for clip in split} for split in run.splits().values()]
    assert all(people) and sum(map(len, people)) == len(set.union(*people)) == 6


def test_a_group_that_can_hold_nothing_out_is_refused(tmp_path):
    with pytest.raises(ValueError, match="leaves no test clips, because each group holds all of some class"):
        train(tmp_path / "run", write_folder(tmp_path / "data"), group="^[^/]+")


def test_other_data_is_read_as_predict_reads_it(tmp_path):
    def folder(name, points, classes):
        for i in range(8):
            write(tmp_path / name / classes[i % 2] / f"{name}{i}.npy", points(i))
        return tmp_path / name

    data = folder("yolo", lambda i: pixels(seed=i), ("sit", "wave"))
    run = train(tmp_path / "run", data, epochs=1)
    write(folder("own", lambda i: pixels(seed=i), ("sit", "wave")) / "parents", "0 " * 17)
    own = train(tmp_path / "own run", tmp_path / "own", epochs=1)
    for trained, other in [
        (run, folder("plain", lambda i: pixels(seed=9 + i)[..., :2], ("Sit", "WAVE"))),
        (run, folder("mediapipe", lambda i: pixels(joints=33, seed=i)[..., [0, 1, 0, 2]], ("sit", "wave"))),
        (own, folder("bare", lambda i: pixels(seed=9 + i) / (2000, 2000, 1), ("sit", "wave"))),
    ]:
        found, recognizer = scores(trained, other), Recognizer.load(trained)
        expected = [recognizer.predict(other / f"{name}.npy").probabilities for name in found.ids]
        assert found.labels.tolist() == [0] * 4 + [1] * 4
        np.testing.assert_allclose(torch.from_numpy(found.logits).softmax(1), expected, atol=1e-5)


def test_clips_that_trained_an_earlier_run_count_as_seen_after_fine_tuning(ensemble, tmp_path):
    swapped = replace(clips(), splits={"train": clips().splits["test"], "test": clips().splits["train"]})
    tuned = train(tmp_path / "tuned", swapped, epochs=1, init=ensemble)
    again = train(tmp_path / "again", swapped, epochs=1, init=tuned)
    assert again.scores()["test"]["duplicates"] == scores(tuned, swapped).summary()["duplicates"] == 32


def test_clips_that_may_have_trained_are_not_scored_as_a_test(tmp_path):
    data = write_folder(tmp_path / "data")
    run = train(tmp_path / "run", data, epochs=1)
    alone = shutil.copy(run.checkpoint, tmp_path / "alone.safetensors")
    with pytest.raises(ValueError, match="training clips cannot be left out"):
        evaluate(alone, data)
    assert evaluate(alone, data, split="all")["clips"] == 48
    with pytest.warns(UserWarning, match="other points under the run's clip names"):
        assert evaluate(run, write_folder(tmp_path / "namesakes", clips(1)))["clips"] == 8


def test_classes_without_a_test_clip_are_named_in_the_score(ensemble, capsys):
    assert ensemble.scores()["test"]["untested"] == []
    summary = scores(
        ensemble, ClipStore.from_clips(map(clips(1).__getitem__, range(33, 39)), splits={"test": range(6)})
    ).summary()
    assert summary["untested"] == ["bow", "wave"]
    print_scores(summary, "test")
    assert "in no scored clip: bow, wave" in capsys.readouterr().out
