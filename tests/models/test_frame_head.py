import pytest
import torch

from astm_fast import create_model, use_backend
from astm_fast.models import freeze
from astm_fast.models.frame_head import add_frame_head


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
