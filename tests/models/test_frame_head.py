import pytest
import torch

from astm_fast import create_model, use_backend
from astm_fast.models import PRESETS, freeze
from astm_fast.models.frame_head import FrameHead, add_frame_head
from tests.models import tiny


@pytest.mark.parametrize("name", ["astmnet", "agcn", "mb-agcn"])
def test_a_frame_head_keeps_the_other_weights_and_freezes_with_absent_people(name):
    torch.manual_seed(0)
    model = create_model(name, num_class=3, graph="coco17", widths=(8, 16)).eval()
    before = {key for key in model.state_dict() if not key.startswith("head.")}
    add_frame_head(model, 11)
    assert {key for key in model.state_dict() if not key.startswith("head.")} == before

    x = torch.randn(3, 3, 11, 17, 2)
    x[1:, ..., 1] = 0
    with use_backend("reference"):
        expected = model(x)
    assert expected.shape == (3, 3, 11) and expected.std(2).min() > 0
    frozen = freeze(model)
    with torch.no_grad():
        for _ in range(3):  # the later calls replay a recording
            torch.testing.assert_close(frozen(x), expected, rtol=1e-3, atol=1e-4)


def test_a_plain_module_is_refused():
    with pytest.raises(ValueError, match="Linear gives one class for a whole clip"):
        add_frame_head(torch.nn.Linear(2, 2), 8)


@pytest.mark.parametrize("prepare", [torch.nn.Module.train, torch.nn.Module.eval, freeze])
@pytest.mark.parametrize("name", PRESETS)
def test_the_embedding_is_the_mean_of_the_features(name, prepare):
    model = prepare(tiny.tiny_model(name))
    x = tiny.tiny_clips(model)
    with torch.no_grad():
        features = model.forward_features(x)
        assert features.shape[:4] == (4, 2, 4, 7)
        torch.testing.assert_close(features.mean((1, 2, 3)), model.embed(x))


@pytest.mark.parametrize("prepare", [torch.nn.Module.eval, freeze])
def test_heads_are_swapped_back_and_forth(prepare):
    model = prepare(tiny.tiny_model())
    x, clip_head = tiny.tiny_clips(model), model.head
    with torch.no_grad():
        features = model.forward_features(x)
        for head, shape in [(clip_head, (4, 11)), (FrameHead(20, 3, 7).eval(), (4, 3, 7))] * 2:
            model.head = head
            assert model(x).shape == shape
            torch.testing.assert_close(model(x), model.forward_head(features))
