import shutil
import sys

import pytest
import torch

from astm_fast.backends.cpu_guard import pointer
from astm_fast.bindings import extensions

CPU = torch.device("cpu")
load_afresh = extensions._load.__wrapped__


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A package with nothing compiled in it, which is the one that Python imported."""
    package = tmp_path / "checkout" / "astm_fast"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    monkeypatch.setattr(extensions, "_PACKAGE", package)
    monkeypatch.setattr(sys, "path", [str(package.parent), str(tmp_path / "site")])
    monkeypatch.delenv("ASTM_FAST_EXTENSIONS", raising=False)
    return package


def test_the_guard_passes_only_exactly_what_is_asked_for():
    x = torch.zeros(2, 3)
    assert pointer("x", x, torch.float32, [2, 3], CPU) == x.data_ptr()
    assert pointer("x", None, torch.float32, [2, 3], CPU) == 0
    for wrong, error, message in [
        (x.double(), TypeError, "x must be torch.float32"),
        (x.to("meta"), ValueError, "x must be on cpu"),
        (x[:1], ValueError, r"x must have shape \(2, 3\)"),
        (x[:1].expand(2, 3), ValueError, "x must be contiguous"),
    ]:
        with pytest.raises(error, match=message):
            pointer("x", wrong, torch.float32, [2, 3], CPU)


def test_a_checkout_says_which_install_it_hides_and_borrows_nothing(checkout):
    assert "`pip install -e .` builds it" in load_afresh("_cpu")
    installed = shutil.copytree(checkout, checkout.parents[1] / "site" / "astm_fast")
    (installed / "_cpu.py").write_text("answer = 42")
    assert f"hides the package installed in {installed.resolve()}" in load_afresh("_cpu")


def test_a_damaged_module_is_a_reason_and_not_a_crash(checkout):
    (checkout / "_cpu.so").write_text("not a library")
    assert "astm_fast._cpu does not load" in load_afresh("_cpu")
