"""Each model's `paper` preset on the CPU kernels and as the eager baseline, on dense two-person clips."""

import functools

import pytest

from astm_fast.models import PRESETS
from benchmarks.contenders import Step
from benchmarks.workloads import Case


@functools.lru_cache(1)
def models_and_outputs(case):
    models = case.models()
    return models, Step("eager", case, models).first_outputs()


@pytest.mark.parametrize("contender", ["eager", "ours"])
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(("frames", "batch"), [(64, 4), (300, 1)])
@pytest.mark.parametrize("model", PRESETS)
def test_model(benchmark, model, frames, batch, training, contender):
    case = Case(training, batch, model=model, frames=frames)
    benchmark.group = f"{case.shape}, {case.name}"
    models, expected = models_and_outputs(case)
    step = Step(contender, case, models)
    assert step.first_outputs().match_in_float32(expected)
    benchmark.pedantic(step, rounds=3)
