import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from astm_fast.data import NobodyError, read_clip
from tests.data.samples import metres, skeleton, write

# As floats, these ids would all be equal.
A, B, C, D = range(72057594037931100, 72057594037931104)
POINTS = metres(30, 25) * np.float32([0.25, 1, 1])  # taller than wide, as people are
TEXT = skeleton([{A: pose} for pose in POINTS[:3]])


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("ntu") / "S001C002P003R001A042.skeleton"
    return lambda text: read_clip(write(path, text))


@pytest.mark.parametrize(
    "text", [TEXT, "\ufeff" + TEXT.replace("\r", "").strip(), TEXT.replace(" ", " \t").replace("\r", " \n")]
)
def test_one_person(read, text):
    clip = read(text)
    assert (clip.layout.name, clip.label, clip.scored) == ("ntu25", "A042", False)
    assert_array_equal(clip.points[0], POINTS[:3])


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.lists(st.floats(-20, 20) | st.floats(-1e-3, 1e-3), min_size=25, max_size=25),
    st.sampled_from(["{!r}", "{:.7G}", "{:.6f}", "{:.14f}", "{:.15f}", "{:+.3f}", "{:.0f}", "{:.2e}"]),
)
def test_numbers_are_as_float_reads_them(read, values, form):
    pose = [[form.format(x), "1", form.format(-x)] for x in values]
    expected = np.array([[float(word) for word in joint] for joint in pose], np.float32)
    assert_array_equal(read(skeleton([{A: pose}])).points[0, 0], expected)


def test_bodies_are_followed_by_id_and_the_two_that_move_most_are_kept(read):
    people = {A: POINTS * 0.01 + 1, B: POINTS * 0.1 + 1, C: POINTS}
    frames = [{body: people[body][t] for body in ([A, B, C] if t % 2 else [C, B, A])} for t in range(30)]
    assert_array_equal(read(skeleton(frames)).points, [people[C], people[B]])


def test_ghosts_are_dropped_and_broken_tracks_joined(read):
    frames = [{A if t < 14 else B: POINTS[t]} for t in range(30)]
    frames[14], expected = {}, POINTS.copy()
    expected[14] = np.nan
    for t in range(11):
        frames[t][D] = POINTS[t] * 9
    assert_array_equal(read(skeleton(frames)).points, expected[None])
    frames[11][D] = POINTS[11]
    assert len(read(skeleton(frames)).points) == 2


@pytest.mark.parametrize("frames", [[], [{}, {}], [{A: POINTS[0] * 0}]])
def test_nobody(read, frames):
    with pytest.raises(NobodyError, match=r"A042.skeleton"):
        read(skeleton(frames))


def edit(number, line):
    lines = TEXT.split("\r\n")
    lines[number - 1 : number] = [] if line is None else [line]
    return "\r\n".join(lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT[:-900], "line \\d+: the file is cut short in frame 3 of 3"),
        (edit(1, "4"), "cut short"),
        (edit(1, "2"), "line 58: the file goes on after its 2 frames"),
        (edit(1, "999999999999"), "line 1: claims '999999999999' frames; the limit"),
        (edit(2, "100000"), "line 2: .*bodies; the limit"),
        (edit(4, "20"), "line 4: expected 25 joints"),
        (edit(9, "1 2 3"), "line 9: 3 fields"),
        (edit(9, None), "line 32: expected the number of bodies"),
        (edit(9, "0.1 0.x 3" + " 1" * 9), "line 9: '0.x' is not a number"),
        (edit(9, "- 1 3" + " 1" * 9), "line 9: '-' is not a number"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files(read, text, message):
    with pytest.raises(ValueError, match=f"A042.skeleton: .*{message}"):
        read(text)


def test_furniture_is_dropped_unless_it_is_all_there_is(read):
    chair = POINTS[::-1] * np.float32([8, 1, 1])
    frames = [{A: chair[t], B: POINTS[t]} for t in range(30)]
    assert_array_equal(read(skeleton(frames)).points, POINTS[None])
    assert_array_equal(read(skeleton([{A: pose} for pose in chair])).points, chair[None])
