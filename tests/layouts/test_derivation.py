import numpy as np

from astm_fast.layouts import derive_layout, draw_tree, get_layout

MOUSE = get_layout(
    {
        "joints": "snout neck back tail_base tail_tip left_paw right_paw",
        "parents": "neck back back back tail_base back back",
    }
)
HEADINGS = [0, 0, 0, np.pi, np.pi, np.pi / 2, -np.pi / 2]


def mouse(rng, size):
    """Bones of one length, which swing about their usual headings."""
    angles = HEADINGS + rng.uniform(-0.4, 0.4, (40, 7)) + rng.uniform(0, 6, (40, 1))
    points = np.zeros((40, 7, 2))
    for joint in (1, 0, 3, 4, 5, 6):
        bone = np.stack([np.cos(angles[:, joint]), np.sin(angles[:, joint])], axis=-1)
        points[:, joint] = points[:, MOUSE.parents[joint]] + bone
    points[rng.random((40, 7)) < 0.2] = np.nan
    return size * points


def test_the_bones_are_found_at_any_size_and_with_gaps():
    rng = np.random.default_rng(0)
    layout = derive_layout(MOUSE.joints, [mouse(rng, size) for size in (1, 30, 900)])
    assert (layout.name, layout.parents, layout.pairs) == ("derived7", MOUSE.parents, ((5, 6),))
    assert layout.neck == layout.hip == (2, 2)
    assert draw_tree(layout) == "back\n  neck - snout\n  tail_base - tail_tip\n  left_paw\n  right_paw"


def test_a_joint_that_is_never_seen_is_a_leaf():
    points = mouse(np.random.default_rng(1), 1)
    points[:, 0] = np.nan
    layout = derive_layout(MOUSE.joints, [points, np.full((3, 7, 2), np.nan)])
    assert layout.parents[1:] == MOUSE.parents[1:] and layout.parents[0] != 0
