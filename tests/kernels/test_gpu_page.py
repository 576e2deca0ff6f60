"""The loop that docs/inside/gpu.md shows."""

import re
from pathlib import Path

import pytest

from astm_fast import use_backend


@pytest.mark.gpu
def test_the_models_step_replays_from_a_cuda_graph():
    page = (Path(__file__).parents[2] / "docs" / "inside" / "gpu.md").read_text(encoding="utf-8")
    (code,), names = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    with use_backend("triton"):
        exec(code, names)
    before = names["model"].head.weight.clone()
    names["graph"].replay()
    assert names["loss"].isfinite() and (names["model"].head.weight != before).any()
