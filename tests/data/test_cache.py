import shutil

import numpy as np
import pytest

from astm_fast.data import load_clips, prepare


@pytest.fixture
def stores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ASTM_FAST_CACHE", str(tmp_path / "cache"))
    for label in "ab":
        (tmp_path / "data" / label).mkdir(parents=True)
        for i in range(3):
            np.save(f"data/{label}/{i}.npy", np.random.default_rng([i, ord(label)]).normal(size=(5, 20, 3)))
    return lambda: len(list(tmp_path.glob("cache/*/points.f32")))


def test_options_that_change_nothing_share_one_store(stores, monkeypatch):
    alike = [{}, {"layout": "kinect20"}, {"skip_bad": True}]
    assert len({load_clips("data", **options).path for options in alike}) == stores() == 1
    assert load_clips("data", layout=[0] * 20).layout.parents == (0,) * 20
    assert stores() == 2
    monkeypatch.setattr("astm_fast.data.loading.load.convert", None)
    assert [len(load_clips("data", **options)) for options in alike] == [6] * 3


def test_options_that_come_to_matter_part_again(stores, tmp_path):
    load_clips("data", skip_bad=True)
    load_clips("data")
    (tmp_path / "data/a/0.npy").write_text("broken")
    with pytest.raises(ValueError, match=r"0\.npy"):
        load_clips("data")
    with pytest.warns(UserWarning, match="1 clips are left out"):
        assert len(load_clips("data", skip_bad=True)) == 5


def test_a_shared_store_does_not_impose_its_options_on_changed_data(stores, tmp_path):
    load_clips("data")
    load_clips("data", skip_bad=True)
    (tmp_path / "data/a/0.npy").write_text("broken")
    with pytest.warns(UserWarning, match="1 clips are left out"):
        assert len(load_clips("data", skip_bad=True)) == 5
    assert stores() == 1


def test_the_store_of_data_that_has_gone_goes_too_but_not_a_prepared_one(stores, tmp_path):
    load_clips("data")
    prepare("data", "cache/mine")
    load_clips(shutil.move("data", "moved"))
    assert stores() == 2 and (tmp_path / "cache/mine/points.f32").exists()
