import csv
import io
import shutil

import numpy as np
import pytest
from scipy import stats

from astm_fast.cli.tables import latex, markdown
from astm_fast.evaluation import Evaluator, compare
from astm_fast.evaluation.metrics import mcnemar_test, paired_test, wilson_interval
from astm_fast.evaluation.pooling import pseudo_values
from astm_fast.evaluation.segment_metrics import Timelines
from astm_fast.inference.segments import Segment
from astm_fast.models import count_flops
from astm_fast.training import load_checkpoint
from tests.cli.test_training_commands import cli
from tests.training.tiny import FOLDED, few_clips, train, write_people


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two seeds under `a`, and as `b0` and `b1`; and `folded`, with the same data."""
    folder = tmp_path_factory.mktemp("runs")
    data, single = write_people(folder / "data"), FOLDED | {"folds": None}
    for name, seed in (("a/x", 1), ("a/y", 0)):
        train(folder / name, data, seed=seed, streams="joint", **single | {"epochs": 6, "optimizer": "adamw"})
        train(folder / f"b{seed}", data, seed=seed, streams="bone,pose", **single)
    train(folder / "folded", data, **FOLDED)
    return folder


def test_groups_are_paired_by_seed(runs):
    scores = [
        [Evaluator(runs / name).summary()["top1"] for name in side] for side in (["a/y", "a/x"], ["b0", "b1"])
    ]
    expected = {"metric": "top1", "seeds": [0, 1], "a": scores[0], "b": scores[1]} | paired_test(*scores)
    for b in ([runs / "b0", runs / "b1"], runs / "b*", f"{runs / 'b1'},{runs / 'b0'}"):
        assert expected.items() <= compare(runs / "a", b, device="cpu").items()
    with pytest.warns(UserWarning, match=r"same seeds, and have \[0, 1\] and \[0\]"):
        assert "p" not in compare(runs / "a", runs / "b0")
    with pytest.raises(ValueError, match="have the same seed"):
        compare([runs / "a", runs / "b0"], runs / "b*")
    with pytest.raises(ValueError, match="found no runs"):
        compare(runs / "c*", runs / "b*")


@pytest.mark.parametrize("metric", ["top1", "mean_class"])
def test_two_single_runs_are_paired_by_clip(metric, runs):
    a, b = (Evaluator(runs / name, split="all").scores() for name in ("a/x", "b0"))
    result = compare(runs / "a/x", runs / "b0", split="all", metric=metric)
    assert result["difference"] == pytest.approx(a.summary()[metric] - b.summary()[metric])
    assert result["rows"][1]["against_first"]["difference"] == pytest.approx(-result["difference"])
    right_a, right_b = (scores.logits.argmax(1) == scores.labels for scores in (a, b))
    assert (right_a != right_b).any()
    if metric == "top1":
        assert (result["only_a"], result["only_b"]) == (sum(right_a & ~right_b), sum(right_b & ~right_a))
    else:  # the classes have as many clips each
        assert result["p"] == pytest.approx(stats.ttest_rel(1.0 * right_a, 1.0 * right_b).pvalue)


@pytest.mark.parametrize("metric", ["top1", "mean_class"])
def test_clips_that_trained_a_run_are_counted_and_scored_apart(metric, runs):
    summary = Evaluator(runs / "a/x", split="all").summary()
    (row,) = compare(runs / "a/x", split="all", metric=metric)["rows"]
    assert row["duplicates"] == summary["duplicates"] == 12
    assert row["duplicate_free"] == pytest.approx(summary["duplicate_free"][metric])
    assert "| duplicates | without them, % |" in cli("compare", runs / "a/x", "--split", "all").stdout
    assert "duplicates" not in cli("compare", runs / "a/x").stdout


def test_the_interval_of_the_mean_over_unequal_classes(runs):
    labels = few_clips().labels
    data = few_clips().subset((labels == 0) | ((labels == 1) & (np.cumsum(labels == 1) <= 2)))
    (row,) = compare(runs / "a/x", data=data, split="all", metric="mean_class")["rows"]
    # The mean of two shares, of 6 and of 2 clips, varies as one share of 4 / (1 / 6 + 1 / 2) = 6 clips does.
    assert (row["scored"], *row["interval"]) == pytest.approx((8, *wilson_interval(6 * row["score"], 6)))


def test_mcnemars_test():
    a, b = np.repeat([[1, 1, 0, 0], [1, 0, 1, 0]], [80, 9, 1, 10], axis=1).astype(bool)
    expected = {"difference": 0.08, "low": 0.01654, "high": 0.14032, "only_a": 9, "only_b": 1, "p": 22 / 1024}
    assert mcnemar_test(a, b) == pytest.approx(expected, abs=1e-4)
    assert mcnemar_test(a, a)["p"] == 1


def test_the_pseudo_values_of_a_mean_are_its_own_values():
    true = [Segment(0, 10, "wave")]
    timelines = [Timelines(str(end), true, [Segment(0, end, "wave")], 0, 10) for end in (2, 5, 9)]
    np.testing.assert_allclose(pseudo_values(timelines, "frame_accuracy"), [0.2, 0.5, 0.9])


def test_folds_are_pooled_whoever_made_them(runs):
    ours, by_hand = compare(runs / "folded", runs / "folded/folds")["rows"]
    summary = Evaluator(runs / "folded").summary()
    for row in (ours, by_hand):
        assert (row["folds"], row["scored"], row["interval"]) == (3, 18, summary["interval"])
        assert (row["score"], row["sd"]) == pytest.approx((summary["top1"], summary["spread"]["sd"]))
    assert by_hand["against_first"]["p"] == 1


def test_the_table_of_any_runs(runs, monkeypatch):
    monkeypatch.chdir(runs)
    shutil.copytree("b0", "=b_0")
    names = ["a/y", "=b_0", "folded"]
    result = cli("compare", *names, "--format", "csv")
    assert "a/y and folded get no paired test: they are scored on different clips" in result.stderr
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert [(row["run"], row["test"]) for row in rows] == [("a/y", ""), ("'=b_0", "mcnemar"), ("folded", "")]
    models = [member.model for member in load_checkpoint("b0").members]
    parameters = sum(tensor.numel() for model in models for tensor in model.parameters())
    assert (int(rows[1]["parameters"]), int(rows[1]["flops"])) == (
        parameters,
        sum(count_flops(m, 6) for m in models),
    )
    lines = cli("compare", *names).stdout.splitlines()
    assert len(lines) == 5 and f" {parameters:,} |" in lines[3]
    assert r"=b\_0" in cli("compare", *names, "--format", "latex").stdout
    assert "McNemar's exact test" in cli("compare", *names[:2]).stdout


def test_a_name_stays_text():
    table = [["run", "top-1, %"], ["[a]_b|<i>\n\\x{&}", "-1.5"]]
    assert markdown(table).splitlines()[2] == r"| \[a\]\_b\|\<i\> \\x{\&} |     -1.5 |"
    assert latex(table).splitlines()[4].split() == [
        r"{[}a]\_b\textbar{}\textless{}i\textgreater{}",
        r"\textbackslash{}x\{\&\}",
        "&",
        "$-$1.5",
        r"\\",
    ]
