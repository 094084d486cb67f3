import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vidinterp as vi
from vidinterp.labeling.interpolation.linear import interpolate_boxes, rasterize_boxes


def create_tracks(rows):
    """Create tracks from (frame, track, x): a box 10 wide at x, or none."""
    table = pd.DataFrame(rows, columns=["frame", "track", "x1"]).astype({"x1": float})
    x = table["x1"]
    return vi.read_tracks(table.assign(video="v", y1=x * 0, x2=x + 10, y2=x * 0 + 10))


def interpolate_positions(rows, frame_count, track):
    dense = interpolate_boxes(create_tracks(rows), frame_count)
    return dense[dense["track"] == track].set_index("frame")["x1"].to_dict()


def test_interpolate_boxes_is_linear_then_constant():
    dense = interpolate_boxes(create_tracks([(1, "a", 0), (5, "a", 8)]), 7)
    assert dense["x2"].tolist() == [10, 10, 12, 14, 16, 18, 18]
    assert dense["frame"][dense["drawn"]].tolist() == [1, 5]


def test_interpolate_boxes_holds_box_up_to_labeled_frame():
    rows = [(1, "a", 0), (4, "b", 50), (7, "a", 6)]
    assert interpolate_positions(rows, 9, "b") == dict.fromkeys(range(2, 7), 50)
    assert interpolate_positions(rows, 9, "a")[4] == 3


def test_interpolate_boxes_splits_tracks_at_absences():
    both = [(0, "a", 0), (4, "a", 8), (0, "b", 40), (4, "b", 48)]
    assert interpolate_positions([*both, (2, "a", None)], 5, "a") == {0: 0, 1: 0, 3: 8, 4: 8}
    assert interpolate_positions([*both, (2, "a", None)], 5, "b")[2] == 44
    assert interpolate_positions([*both, (2, None, None)], 5, "b") == {0: 40, 1: 40, 3: 48, 4: 48}


def test_interpolate_boxes_returns_no_rows_without_boxes():
    assert interpolate_boxes(create_tracks([(2, None, None)]), 5).empty
    assert interpolate_boxes(create_tracks([]), 5).empty


@pytest.mark.slow
@given(
    st.dictionaries(
        st.tuples(st.integers(0, 11), st.sampled_from(["a", "b", None])),
        st.none() | st.integers(0, 90),
    )
)
def test_interpolate_boxes_equals_frame_by_frame_reference(x_by_key):
    x_by_key = {key: x if key[1] else None for key, x in x_by_key.items()}
    labeled = {frame for frame, _ in x_by_key}
    box_frames = {frame for (frame, _), x in x_by_key.items() if x is not None}
    decisive_frames = {
        f for f, track in x_by_key if track == "a" or (track is None and f not in box_frames)
    }
    drawn = {f: x for (f, track), x in x_by_key.items() if track == "a" and x is not None}

    def find_nearest_box_frame(frames):
        nearest = next((f for f in frames if f in decisive_frames), None)
        return nearest if nearest in drawn else None

    expected = {}
    for frame in range(12):
        left, right = (
            find_nearest_box_frame(range(frame, -1, -1)),
            find_nearest_box_frame(range(frame, 12)),
        )
        if left is not None and right is not None:
            expected[frame] = np.interp(frame, [left, right], [drawn[left], drawn[right]])
        elif (end := right if left is None else left) is not None:
            crossed = set(range(min(frame, end), max(frame, end) + 1))
            if crossed & labeled == {end}:
                expected[frame] = drawn[end]
    assert interpolate_positions([(*key, x) for key, x in x_by_key.items()], 12, "a") == expected


@given(st.integers(-8, 30), st.integers(-8, 20), st.integers(1, 40), st.integers(1, 30))
def test_rasterize_boxes_equals_mean_of_pixels(x, y, width, height):
    pixels = np.zeros((24, 32))
    pixels[max(y, 0) : max(y + height, 0), max(x, 0) : max(x + width, 0)] = 1
    covered = rasterize_boxes([[x, y, x + width, y + height]], (32, 24), (6, 4))
    np.testing.assert_allclose(covered, pixels.reshape(6, 4, 4, 8).mean(axis=(1, 3)), atol=1e-6)


def test_rasterize_boxes_counts_overlap_once():
    assert rasterize_boxes([[0, 0, 4, 4]] * 2, (8, 4), (1, 2)).tolist() == [[1, 0]]
    assert rasterize_boxes([], (8, 4), (1, 2)).tolist() == [[0, 0]]
