"""One ASTM-Net in float64, worked out apart from this library and its baseline."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from astm_fast import use_backend
from astm_fast.models import ASTMNet
from tests.models import tiny

CASE = load_file(Path(__file__).with_name("astmnet_case.safetensors"))


def group(prefix):
    return {key.removeprefix(prefix): value for key, value in CASE.items() if key.startswith(prefix)}


@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"), [("reference", torch.float64, 1e-9), ("cpu", torch.float32, 1e-4)]
)
def test_logits_gradients_and_statistics(backend, dtype, tolerance):
    model = ASTMNet(5, graph="kinect20", num_person=2, widths=(16, 16, 32)).to(dtype)
    model.load_state_dict(group("state/"))
    x = CASE["input"].to(dtype)
    with use_backend(backend):
        with torch.no_grad():
            evaluated = model.eval()(x)
        got = tiny.outcome(model.train(), x, labels=CASE["labels"])
    got["logits"]["eval"] = evaluated
    got["statistics"] = {key: got["statistics"][key] for key in group("after/")}
    logits = {"logits": CASE["train_logits"], "eval": CASE["eval_logits"]}
    tiny.assert_close(
        got, {"logits": logits, "gradients": group("grad/"), "statistics": group("after/")}, tolerance
    )
