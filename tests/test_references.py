"""The generated references are up to date."""

import pytest

from docs import generate


@pytest.mark.parametrize("name", generate.PAGES)
def test_the_page_is_up_to_date(name):
    written = (generate.FOLDER / name).read_text(encoding="utf-8")
    assert written == generate.page(name), f"docs/reference/{name} is stale: run `python docs/generate.py`"
