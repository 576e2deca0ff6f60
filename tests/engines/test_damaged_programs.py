"""A recording comes from a file that anyone may have written. It is refused, or it runs within its memory."""

import copy
import random

import numpy as np
import pytest

from astm_fast.bindings.int8 import Quantised
from astm_fast.engines.native import NativeModel, processor
from astm_fast.engines.recorder import record_model
from astm_fast.models.frame_head import add_frame_head
from astm_fast.runs.exported import Recording
from tests.models import tiny

WRONG_VALUES = [
    *(None, True, -1, 0, 1, 2, 3, 9, 2**15 - 1, 2**15, 2**31, 2**64, 10**400, 1.0, float("nan")),
    *("", "x0", "x1", "x5", "w0", "w3", "w9", "activate", "frame_mean", [], [1], [[1]], ["x0"], {}),
]


@pytest.fixture(scope="module")
def recording():
    return record_model(tiny.tiny_model(), 7)


def places(value):
    """Each container within JSON data, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def damage(program, weights, rng):
    container, key = rng.choice(list(places(program)))
    kind = rng.randrange(6)
    if kind == 0:
        del container[key]
    elif kind == 1:
        name = rng.choice(list(weights))
        array = weights[name]
        if isinstance(array, Quantised):
            values, scales = array
            others = [Quantised(values[..., :-1], scales), Quantised(values[:, :-1], scales[:, :-1])]
            weights[name] = rng.choice([*others, values])
            return
        weights[name] = rng.choice(
            [array[:-1], array[..., :-1], array.T, array[None], array.astype("f2"), None]
        )
    elif kind == 2 and type(container[key]) is int:
        container[key] += rng.choice([-1, 1])
    else:
        container[key] = copy.deepcopy(rng.choice(WRONG_VALUES))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a sound program may well compute NaN
@pytest.mark.parametrize(
    ("name", "options"),
    [("astmnet", {"graph_fusion": "summed"}), ("ctrgcn", {}), ("stgcnpp", {}), ("mb-agcn", {})],
)
def test_random_damage_is_refused_before_any_kernel_runs_or_is_harmless(name, options, monkeypatch):
    model = tiny.tiny_model(name, widths=(8, 12), **options)
    if name == "stgcnpp":
        add_frame_head(model, 7)
    floats, rng, refused = Recording(*record_model(model, 7)), random.Random(name), 0
    pack, packed = processor.kernels().pack, []
    monkeypatch.setattr(processor.kernels(), "pack", lambda *args: packed.append(pack(*args)))
    for recording in [floats, floats.in_int8()] * 125:
        program, weights = copy.deepcopy(recording[0]), dict(recording[1])
        damage(program, weights, rng)
        packed.clear()
        try:
            engine = NativeModel(program, weights)
        except ValueError:
            refused += 1
            assert not packed  # the first of the kernels
            continue
        logits, embeddings = engine(np.ones((2, *engine.input_shape), np.float32))
        assert logits.shape == (2, *engine.logits_shape) and embeddings.shape == (2, engine.embedding_width)
    assert refused > 150


def steps(program):
    return program["networks"][0]["blocks"]["steps"]


def with_huge_clips(program):
    program["networks"][0]["blocks"]["inputs"]["unread"] = [1, 30000, 30000, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda program: program.update(version=2), "version 2, not 1; export it again"),
        (lambda program: steps(program)[3].update(kernel="pack"), "unknown kernel 'pack'; export it again"),
        (lambda program: program.pop("networks"), "damaged: it lacks 'networks'"),
        (lambda program: program["networks"].clear(), "damaged: it needs one or more networks"),
        (lambda program: steps(program).reverse(), "damaged: it has no float32 weight 'x"),
        (lambda program: steps(program).append(steps(program)[0]), "damaged: it writes 'x1' twice"),
        (lambda program: steps(program)[0]["inputs"].update(stride=2), "damaged: out must have shape"),
        (lambda program: steps(program)[0]["inputs"].update(stride=1.0), "damaged: a kernel cannot take 1.0"),
        (lambda program: steps(program)[0]["inputs"].update(x=4096), "damaged"),
        (with_huge_clips, "damaged: it asks for a workspace of"),
    ],
)
def test_the_refusal_names_its_cause(recording, change, message):
    program = copy.deepcopy(recording[0])
    change(program)
    with pytest.raises(ValueError, match=message):
        NativeModel(program, recording[1])


def test_weights_may_lie_anywhere_in_a_file(recording):
    program, weights = recording
    unaligned = {
        name: np.frombuffer(b"\0" + array.tobytes(), np.float32, offset=1).reshape(array.shape)
        for name, array in weights.items()
    }
    x = np.ones((1, *program["input_shape"]), np.float32)
    np.testing.assert_equal(NativeModel(program, unaligned)(x), NativeModel(program, weights)(x))


@pytest.mark.parametrize(("field", "number"), [("stride", [1]), ("pool", [5]), ("dilations", [1, 3])])
def test_a_weight_cannot_stand_for_a_whole_number(recording, field, number):
    program = copy.deepcopy(recording[0])
    next(step for step in steps(program) if step["kernel"] == "temporal_branches")["inputs"][field] = "number"
    with pytest.raises(ValueError, match="damaged"):
        NativeModel(program, recording[1] | {"number": np.float32(number)})
