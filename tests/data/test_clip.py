import numpy as np
import pytest
from numpy.testing import assert_array_equal

from astm_fast.data import Clip
from tests.data.samples import walkers


def test_frames_are_numbered_and_timed_as_in_the_file():
    clip = Clip(walkers()[:, :4], frame_numbers=np.array([1, 5, 10, 15]), times=2 + np.arange(4) / 8, fps=8)
    assert clip.frame_number(np.arange(5)).tolist() == [1, 5, 10, 15, 20]
    assert [clip.frame_index(number) for number in (0, 5, 6, 99)] == [0, 1, 2, 4]
    assert (clip.seconds(1), clip.seconds(4)) == (2.125, 2.5)
    bare = Clip(walkers())
    assert (bare.frame_number(12), bare.frame_index(3), bare.seconds(3)) == (12, 3, None)


def test_people_keep_their_ids():
    points = walkers()[:, :4]
    clip = Clip(points, person_ids=np.array([["1", "1", "", "3"], ["2"] * 4], object))
    assert [clip.person_id(0, frame) for frame in range(5)] == ["1", "1", "1", "3", "3"]
    assert clip.take_people([1]).person_id(0) == "2"
    alone = clip.person("3").points
    assert np.isnan(alone[0, :3]).all()
    assert_array_equal(alone[:, 3], points[:1, 3])
    with pytest.raises(ValueError, match="id '9'"):
        clip.person("9")
