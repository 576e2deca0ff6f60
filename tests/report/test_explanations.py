import io
import json
import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image, ImageColor, ImageSequence
from typer.testing import CliRunner

from astm_fast import Recognizer
from astm_fast.cli import app
from astm_fast.data import ClipStore
from astm_fast.inference import Explanation
from astm_fast.report import TrainingExamples, explanation_gif, explanations, write_report
from astm_fast.report.skeletons import OBLIQUE, flatten
from tests.inference import tiny
from tests.training.tiny import clips, train, write_folder

MARK = ImageColor.getrgb(explanations._MARK)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explained")
    return train(
        folder / "run", write_folder(folder / "my #data", names=lambda i: f"p{i // 8}_{i}"), group=r"p\d"
    )


def predict(*arguments):
    return CliRunner().invoke(app, ["predict", *map(str, arguments)], catch_exceptions=False)


def stated(strength=2.0):
    """The right hand decides, around frame 30."""
    clip = clips()[7]
    joints, frames = np.zeros((1, 20)), np.zeros(clip.points.shape[1])
    joints[0, 11], joints[0, 3], frames[29:32] = strength, -5, strength
    return Explanation("<b>", "走る", 3.0, joints, frames, np.array([0]), np.arange(len(frames)), clip)


def test_the_gif_marks_the_joint_and_the_moment():
    why = stated()
    gif = Image.open(io.BytesIO(explanation_gif([why], [clips()[0]])))
    size, top, places = gif.width // 2, explanations._GIF_HEADER, flatten(why.clip, OBLIQUE)[0, :, 11]
    assert gif.n_frames == len(why.frames)
    for place, picture in zip(places, ImageSequence.Iterator(gif), strict=True):
        marked = (np.abs(np.array(picture.convert("RGB"), int) - MARK) < 10).all(2)
        assert np.argwhere(marked[top : top + size]).mean(0)[::-1] / size == pytest.approx(place, abs=0.015)
    assert np.argwhere(marked[top + size + 1 : -2])[:, 1].mean() / size == pytest.approx(
        30 / (len(places) - 1), abs=0.01
    )


@pytest.mark.parametrize(("strength", "joints"), [(2.0, ["right_hand"]), (0.1, [])])
def test_only_what_matters_gets_a_disc(strength, joints):
    why = stated(strength)
    paths = ElementTree.fromstring(explanations.explanation_svg(why)).findall("path")
    assert sum(path.get("stroke") == explanations._MARK for path in paths) == len(joints)
    assert explanations.deciding_joints(why) == joints


def test_the_nearest_example_is_a_training_clip_of_the_class(run):
    recognizer, listed = Recognizer.load(run), run.splits()
    examples = TrainingExamples(run, recognizer)
    for split in ("train", "test"):
        for name, (label, _) in list(listed[split].items())[1:9:3]:
            points = np.load(f"{run.source()}/{name}.npy") + np.float32([1, 0, 0])
            nearest = examples.nearest(recognizer.explain(points, label=label))
            assert nearest.label == label and nearest.name in listed["train"]
            assert (nearest.name == name) == (split == "train")
    more = recognizer.with_class("new", [points] * 3)
    assert examples.nearest(more.explain(points, label="new")) is None


def test_the_command_draws_with_the_data_and_without(run, tmp_path):
    np.save(file := tmp_path / "clip.npy", clips()[0].points[0])
    (label, _), _, (third, _) = Recognizer.load(run).predict(file).top(3)
    result = predict(
        run, file, "--json", "--explain", out := tmp_path / "new" / "why.gif", "--against", third
    )
    assert json.loads(result.stdout) == json.loads(predict(run, file, "--json").stdout)
    assert f"{label} leads {third} by" in result.stderr
    width = Image.open(out).width

    moved = shutil.copytree(run, tmp_path / "moved")
    (moved / "run.json").write_text(json.dumps(run.record() | {"data": str(tmp_path / "gone")}))
    for source in (moved, shutil.copy(run.checkpoint, tmp_path / "alone.safetensors")):
        assert "No training example is drawn" in predict(source, file, "--explain", out).stderr
        assert Image.open(out).width == width // 2


def test_the_command_draws_each_action_of_a_recording(tmp_path):
    recognizer = Recognizer(tiny.frame_checkpoint())
    np.save(file := tmp_path / "long.npy", tiny.recording())
    result = predict(recognizer.save(tmp_path / "run"), file, "--explain", tmp_path / "why.gif")
    actions = recognizer.timeline(file)
    assert re.findall(r"^(\S+) leads", result.stderr, re.MULTILINE) == [action.label for action in actions]
    assert Image.open(tmp_path / "why.gif").n_frames == sum(action.end - action.start for action in actions)


def test_the_command_refuses_what_it_cannot_draw(run, tmp_path):
    np.save(file := tmp_path / "clip.npy", clips()[0].points[0])
    before, out = file.read_bytes(), tmp_path / "why.gif"
    for arguments, message in [
        ((file, "--explain", file), "must end in .gif"),
        ((file, file, "--explain", out), "give a single file"),
        (("-", "--explain", out), "give a single file"),
        ((run.source(), "--explain", out), "holds several clips"),
        ((tmp_path / "none.npy", "--explain", out), "none.npy"),
        ((file, "--against", "bow"), "needs --explain"),
        ((file, "--explain", out, "--against", "fly"), "no class 'fly'"),
    ]:
        result = predict(run, *arguments)
        assert result.exit_code == 1 and message in result.stderr
    assert file.read_bytes() == before and not out.exists()


def test_the_page_explains_mistakes_and_links_to_videos_without_holding_them(run, tmp_path):
    data = shutil.copytree(run.source(), tmp_path / "my #data")
    for clip in list(data.glob("*/*.npy")):
        clip.with_suffix(".mp4").write_bytes(b"")
    page = write_report(shutil.copytree(run, tmp_path / "run"), data).read_text(encoding="utf-8")

    cards = re.findall(r'<figure><svg class="skeleton".*?</figure>', page, re.DOTALL)
    recognizer = Recognizer.load(run)
    assert len(cards) >= 6
    for card in cards:
        name, names = re.search(r">([^<]+)</a>", card)[1], re.findall("<bdi>([^<]*)", card)
        against, label = names if "taken for" in card else names[::-1]
        why = recognizer.explain(data / f"{name}.npy", against, label=label)
        assert explanations.explanation_svg(why, recognizer.preprocessing.up) in card
        assert f'<video src="../my%20%23data/{name.replace(" ", "%20")}.mp4#t=' in card
    assert "data:image/jpeg" not in page and str(tmp_path.parent) not in page


def test_the_page_tells_the_split_and_the_settings_and_folds_the_maps_away(run):
    page = write_report(run).read_text(encoding="utf-8")
    sizes = [len(run.splits()[split]) for split in ("train", "val", "test")]
    assert "{} clips trained the run, {} validated it, and {} were set aside".format(*sizes) in page
    assert "Whole groups were drawn" in page and r"<code>p\d</code>" in page
    assert "<dt>widths</dt><dd><bdi>8, 16</bdi>" in page and "<dt>mirror *</dt>" in page
    assert f"<b>{run.scores()['test']['unknown']:.1%}</b>called unknown" in page
    assert re.search(r"<details><summary>Show the maps</summary>\s*<h3>A \+ B", page)
    assert "<video" not in page


def test_a_run_with_one_action_gets_its_page(tmp_path):
    source = clips()
    two = (replace(clip, label="wave" if clip.label == "wave" else "unknown") for clip in source)
    store = ClipStore.from_clips(two, splits=source.splits)
    page = write_report(train(tmp_path, store, model="pose-tcn"), store).read_text(encoding="utf-8")
    assert page.count('class="skeleton"') == 2 and "of 14 clips of the class unknown" in page
