import io
import warnings
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.collections import LineCollection
from PIL import Image

from astm_fast import report
from astm_fast.data import Clip
from astm_fast.data.synthetic import synthetic_clips
from astm_fast.layouts import get_layout
from astm_fast.report.skeletons import flatten
from astm_fast.report.style import shorten

NAMES = ["<b>", "=1+1", "$x$", r"$\frac{$", "ходьбы", "走る"]
CONFUSION = np.diag([4, 1, 0, 2, 3, 3]) + np.eye(6, k=-1, dtype=int) * [3, 0, 1, 0, 0, 0]
CLIP = synthetic_clips(train=1, test=1)[7]
HEAD, FOOT = 3, 15


def texts(figure):
    file = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(file, format="svg")
    return [node.text for node in ElementTree.fromstring(file.getvalue()).findall(".//{*}text")]


def test_bars_come_worst_first_and_skip_classes_without_clips():
    found = texts(report.class_accuracy(CONFUSION, NAMES))
    assert found[3:] == ["=1+1", "1/4", NAMES[3], "2/3", "<b>", "4/4", "ходьбы", "3/3", "走る", "3/3"]


def test_the_matrix_has_true_classes_as_rows():
    figure = report.confusion_matrix(CONFUSION, NAMES)
    assert [texts(figure).count(name) for name in NAMES] == [2] * 6
    counts = {text.get_position(): text.get_text() for text in figure.axes[0].texts}
    assert (counts[0, 1], counts[2, 3], (1, 0) in counts) == ("3", "1", False)
    whole = figure.axes[0].images[0].get_array()
    part = report.confusion_matrix(CONFUSION, NAMES, [1, 3]).axes[0].images[0].get_array()
    np.testing.assert_array_equal(part[0, 0], whole[1, 1])


def test_curves_without_validation():
    rows = [
        {"member": "$a$", "epoch": epoch, "train_loss": 1 / epoch, "train_top1": 0.5, "val_loss": None}
        for epoch in (1, 2)
    ]
    figure = report.learning_curves(rows)
    assert [line.get_xydata().tolist() for line in figure.axes[0].lines] == [[[1, 1], [2, 0.5]]]
    assert texts(figure)[-2:] == ["training", "$a$"]


def test_long_names_keep_both_ends():
    assert shorten("pick up a very large and heavy box\nwith one hand") == "pick up a very … with one hand"
    assert shorten("走る" * 10) == "走る走る走る走…走る走る走る"
    assert shorten("not\udce9UTF-8") == "not UTF-8"


def test_links_are_the_strongest_sources_in_each_segment():
    graphs = np.zeros((3, 2, 20, 20))
    graphs[0, 0, 15, 11], graphs[1, 1, 3, 11], graphs[2, :, 11, 7], graphs[0, :, 11, 11] = 0.5, -0.25, 9, 1
    figure = report.strongest_links(CLIP, graphs, joint=11, links=1)
    assert {"left_foot  0.500", "head  -0.250", "Strongest links into right_hand"} <= set(texts(figure))
    assert sum(isinstance(it, LineCollection) for it in figure.axes[0].collections) == 4
    assert "Strongest links into right_hand" in texts(report.strongest_links(CLIP, graphs))  # it waves


@pytest.mark.parametrize(("joints", "segments"), [(2, 1), (50, 3)])
def test_graphs_of_any_size_and_of_one_frame(joints, segments):
    layout = get_layout({"parents": [0] * joints, "joints": [f"${i}$" for i in range(joints)]})
    even = np.full((3, segments, joints, joints), 1 / joints)
    clip = Clip(np.random.default_rng(0).normal(size=(1, 1, joints, 2)), layout)
    assert len(report.adaptive_graphs(even).axes[0].images) == 3 * segments
    assert "child to parent" in texts(report.adaptive_graphs(even))
    assert ("$1$ 1" in texts(report.static_graphs(0 * even[:, 0], layout))) == (joints == 2)
    assert "Strongest links into $0$" in texts(report.strongest_links(clip, even))


@pytest.mark.parametrize(
    ("axes", "scale", "up"),
    [([0, 1, 2], 1, 1), ([0, 1, 2], -1000, 1), ([0, 1], -300, 1), ([0, 2, 1], 1, None)],
)
def test_people_stand_upright(axes, scale, up):
    flat = flatten(Clip(CLIP.points[..., axes] * scale, replace(CLIP.layout, up=up)))
    assert (flat[..., HEAD, 1] + 0.5 < flat[..., FOOT, 1]).all()
    assert 0 < flat.min() < flat.max() < 1


def test_animations_leave_out_what_is_missing():
    points = CLIP.points[:, :6].copy()
    points[:, 1], points[:, 2, 5] = np.nan, np.nan
    clip = replace(CLIP, points=points)
    left = ElementTree.fromstring(report.clip_svg(clip)).findall("path/animate")[1]
    assert [frame.count("L") for frame in left.get("values").split(";")] == [8, 0, 6, 8, 8, 8]

    gif = Image.open(io.BytesIO(report.clip_gif(clip, fps=10, size=200)))
    assert (gif.n_frames, gif.size, gif.info["duration"]) == (6, (400, 200), 100)
    inked = []
    for frame in range(3):
        gif.seek(frame)
        inked.append(bool((np.array(gif.convert("L"))[60:] < 200).any()))
    assert inked == [True, False, True]
