import numpy as np
import pytest
import torch
from scipy import stats

from astm_fast.evaluation.metrics import (
    accuracy,
    calibration_error,
    class_scores,
    confusion_matrix,
    cross_entropy,
    paired_test,
    per_class_accuracy,
    wilson_interval,
)
from astm_fast.training.sampling import epoch_order


def test_accuracies_worked_by_hand():
    logits = np.tile(np.arange(7.0, 0, -1), (4, 1))  # every clip ranks the classes 0, 1, 2, ...
    labels = np.array([0, 0, 4, 5])
    assert accuracy(logits, labels) == pytest.approx({"top1": 0.5, "top5": 0.75, "mean_class": 1 / 3})
    assert confusion_matrix(logits, labels)[:, 0].tolist() == [2, 0, 0, 0, 1, 1, 0]
    np.testing.assert_equal(per_class_accuracy(logits, labels), [1, np.nan, np.nan, np.nan, 0, 0, np.nan])
    expected = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(labels))
    assert cross_entropy(logits, labels) == pytest.approx(expected.item())


def test_class_scores_worked_by_hand():
    # The second class is never predicted, the third has no clips, and the fourth is both.
    confusion = np.array([[3, 0, 1, 0], [2, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
    found = [(it["clips"], it["precision"], it["recall"], it["f1"]) for it in class_scores(confusion)]
    assert found == [(4, 0.6, 0.75, 2 / 3), (2, None, 0, 0), (0, 0, None, 0), (0, None, None, None)]


@pytest.mark.parametrize(("right", "clips"), [(0, 1), (8, 8), (7, 10), (418, 464)])
def test_the_interval_is_scipys(right, clips):
    expected = stats.binomtest(right, clips).proportion_ci(0.95, "wilson")
    assert wilson_interval(right, clips) == pytest.approx(list(expected), abs=1e-6)


def test_the_calibration_error_worked_by_hand():
    logits = np.log([[0.75, 0.25]] * 4 + [[0.05, 0.95]] * 4)
    assert calibration_error(logits, np.array([0, 0, 0, 1, 0, 0, 1, 1])) == pytest.approx((0 + 0.45) / 2)
    assert calibration_error(np.array([[999.0, 0]]), np.array([1])) == 1


def test_equal_scores_are_not_all_right():
    assert accuracy(np.zeros((3, 3)), np.arange(3))["top1"] == pytest.approx(1 / 3)


def test_the_paired_test_is_scipys():
    a, b = [0.91, 0.93, 0.90, 0.94], [0.90, 0.90, 0.91, 0.91]
    expected = stats.ttest_rel(a, b)
    low, high = expected.confidence_interval(0.95)
    assert paired_test(a, b) == pytest.approx(
        {"difference": 0.015, "low": low, "high": high, "t": expected.statistic, "p": expected.pvalue}
    )


def test_pairs_without_spread_get_no_p_value():
    assert paired_test([0.3, 0.7], [0.2, 0.6])["p"] is None
    with pytest.raises(ValueError, match="two or more"):
        paired_test([0.3], [0.2])


def test_an_epoch_sees_every_clip_in_a_new_order():
    labels = np.zeros(10, int)
    first, second = (epoch_order(labels, 4, False, 0, epoch) for epoch in (0, 1))
    assert first.shape == (3, 4)
    assert set(first.flat) == set(second.flat) == set(range(10))
    assert (first != second).any()


def test_balanced_sampling_gives_each_class_the_same_places():
    labels = np.repeat([0, 1, 5], [50, 8, 2])
    order = epoch_order(labels, 6, True, 0, 0)
    assert np.bincount(labels[order].ravel())[[0, 1, 5]].tolist() == [20, 20, 20]
    assert len(set(order.flat)) == 20 + 8 + 2
