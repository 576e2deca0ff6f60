"""A checkpoint of format 1 answers clean clips as it did at 9e9a076, and gappy ones just the same."""

from pathlib import Path

import numpy as np
import pytest

from astm_fast import Recognizer

WAVY = np.sin(np.arange(2 * 21 * 12, dtype=np.float32) ** 1.5 / 50).reshape(2, 21, 4, 3)
EVEN = (WAVY[0, 0] + np.arange(21, dtype=np.float32)[:, None, None] * WAVY[0, 5] / 10)[None]
GAPPY = EVEN.copy()
GAPPY[:, 2::3][:, :-1], GAPPY[:, 6:12, 3], GAPPY[:, 15, 1] = 0, np.nan, -1
# Each clip with its log probabilities, as recorded with that release.
RECORDED = {
    "two people": (WAVY, [-1.37036, -1.16843, -0.83211]),
    "three frames": (WAVY[:1, :3], [-1.38467, -1.22598, -0.785]),
    "still at both ends": (WAVY[:1, [0, 0, 0, 1, 2, 3, 4, 5, 5]], [-1.4499, -1.20223, -0.76597]),
    "even motion": (EVEN, [-1.36199, -1.22478, -0.79845]),
}
RECORDED["the same with gaps"] = GAPPY, RECORDED["even motion"][1]
RECORDED["and padded"] = np.pad(GAPPY, [(0, 1), (3, 276), (0, 0), (0, 0)]), RECORDED["even motion"][1]


@pytest.mark.filterwarnings("ignore:.*more people than")
@pytest.mark.parametrize("case", RECORDED)
def test_its_answers(case):
    recognizer = Recognizer.load(Path(__file__).parents[1] / "training" / "version1.safetensors")
    points, expected = RECORDED[case]
    assert np.log(recognizer.predict(points).probabilities) == pytest.approx(expected, abs=1e-4)
