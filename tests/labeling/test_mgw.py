import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vidinterp as vi
from vidinterp.labeling.mgw import compute_confidence_weights


@given(st.lists(st.integers(-5, 25), min_size=1), st.floats(0.2, 9), st.integers(1, 4))
def test_mgw_weights_equals_maximum_over_one_gaussian_per_label(labeled_frames, sigma, stride):
    expected = [
        max(
            math.exp(-(((frame - label) / stride) ** 2) / (2 * sigma**2))
            for label in labeled_frames
        )
        for frame in range(20)
    ]
    np.testing.assert_allclose(
        vi.mgw_weights(20, labeled_frames, sigma, stride), expected, atol=1e-300
    )


def test_mgw_weights_gives_masking_and_interpolation_at_limits_of_sigma():
    assert vi.mgw_weights(4, [1, 9], sigma=0).tolist() == [0, 1, 0, 0]
    assert vi.mgw_weights(4, [1], sigma=math.inf).tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("sigma", [0, 1.3, math.inf])
def test_mgw_weights_is_zero_without_labels(sigma):
    assert vi.mgw_weights(3, [], sigma).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1], -1), "sigma .* -1"),
        (([1], math.nan), "sigma .* nan"),
        (([1], 1, 0), "stride .* 0"),
        (([True, False],), "labelled"),
    ],
)
def test_mgw_weights_raises_when_argument_is_invalid(arguments, message):
    with pytest.raises(vi.InputError, match=message):
        vi.mgw_weights(2, *arguments)


def test_mgw_weights_raises_when_frame_count_exceeds_limit():
    with pytest.raises(vi.InputError, match="n_frames=1000000000000 "):
        vi.mgw_weights(10**12, [0])


@given(st.lists(st.tuples(st.integers(0, 5), st.floats(0, 1))))
def test_compute_confidence_weights_takes_lowest_confidence_or_gaussian(rows):
    gaussian = vi.mgw_weights(6, [2])
    expected = [min((c for f, c in rows if f == i), default=gaussian[i]) for i in range(6)]
    frames, confidence = [f for f, _ in rows], [c for _, c in rows]
    assert compute_confidence_weights(frames, confidence, gaussian).tolist() == expected
