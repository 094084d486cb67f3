import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vidinterp.labeling import entropy
from vidinterp.labeling.entropy import compute_entropy_scores


def compute_entropy(p):
    return -(p * np.log(p) + (1 - p) * np.log(1 - p))


@settings(max_examples=25)
@given(
    seed=st.integers(0, 10**6),
    shape=st.sampled_from([(70, 32, 53), (1, 57, 32), (3, 48, 54), (2, 5, 3), (2, 1, 1)]),
    levels=st.sampled_from([range(256), [0, 1, 254, 255]]),
)
def test_compute_entropy_scores_matches_float64_definition(seed, shape, levels):
    maps = np.random.default_rng(seed).choice(levels, shape).astype(np.uint8)
    window, region = {32: (2, 4), 48: (3, 6)}.get(min(shape[1:]), (2, 1))
    padding = [(0, 0), (1, window - 2), (1, window - 2)]
    p = np.pad(maps / 255, padding, "edge").clip(1e-6, 1 - 1e-6)
    windows = np.lib.stride_tricks.sliding_window_view(p, (window, window), axis=(1, 2))
    divergence = compute_entropy(windows.mean((3, 4))) - compute_entropy(windows).mean((3, 4))
    maxima = [
        divergence[:, y : y + region, x : x + region].max((1, 2))
        for y in range(0, shape[1], region)
        for x in range(0, shape[2], region)
    ]

    assert compute_entropy_scores(maps) == pytest.approx(np.mean(maxima, 0), abs=5e-6)


def test_entropy_table_is_bit_exact_for_every_window():
    pixels = np.arange(256)
    p = (pixels.astype(np.float32) / 255).clip(1e-6, 1 - 1e-6)
    pairs = {(a + b, p[a] + p[b]) for a in range(256) for b in range(a + 1)}
    pixel_sums, sums = (np.add.outer(column, column) for column in zip(*pairs, strict=True))

    keys = entropy._compute_keys((pixel_sums * 64).astype(np.uint16), sums)

    np.testing.assert_array_equal(entropy._build_entropy_table()[keys], compute_entropy(sums / 4))


def test_compute_entropy_scores_accepts_no_maps():
    assert compute_entropy_scores(np.zeros((0, 32, 32), np.uint8)).shape == (0,)
