"""The score of the `entropy` strategy (Aghdam et al. 2019), from 8-bit probability maps."""

from functools import cache, reduce

import cv2
import numpy as np

# Larger batches exceed the processor's cache.
_MAPS_PER_BATCH = 64
# A 16-bit lookup key holds the sum of four 8-bit pixels (10 bits) above 6 rounding bits.
_PIXEL_KEY_STRIDE = np.uint16(2**6)
_PROBABILITIES = np.divide(np.arange(256), 255, dtype=np.float32).clip(1e-6, 1 - 1e-6)


def compute_entropy_scores(maps: np.ndarray) -> np.ndarray:
    """Compute a float32 score [n] for each uint8 probability map [n, h, w].

    Around each pixel, take the entropy of the mean minus the mean of the entropies; then the
    maximum in each region, and the mean over regions.
    """
    if not len(maps):
        return np.empty(0, np.float32)
    batches = np.array_split(maps, len(maps) // _MAPS_PER_BATCH + 1)
    return np.concatenate([_score_batch(batch) for batch in batches])


def _score_batch(maps: np.ndarray) -> np.ndarray:
    map_count, height, width = maps.shape
    # A window of one pixel would score every frame 0.
    window_size = max(2, round(min(height, width) / 16))
    region_size = max(1, round(min(height, width) / 8))

    # With the maps on the last axis, each operation below runs over long contiguous rows.
    pixels = cv2.transpose(maps.reshape(map_count, -1)).reshape(height, width, map_count)
    for axis, size in enumerate((height, width)):
        padded_indices = np.arange(size + window_size - 1) - window_size // 2
        pixels = pixels.take(padded_indices, axis, mode="clip")

    sums = _sum_windows(_apply_table(_PROBABILITIES, pixels), window_size)
    if window_size == 2:  # The size for the maps that `uncertainty` stores.
        pixel_sums = _sum_windows(_PIXEL_KEY_STRIDE * pixels, window_size)
        divergence = _apply_table(_build_entropy_table(), _compute_keys(pixel_sums, sums))
    else:
        divergence = _compute_entropy(sums / window_size**2)
    entropies = _compute_entropy(_PROBABILITIES) / window_size**2
    divergence -= _sum_windows(_apply_table(entropies, pixels), window_size)

    for _ in ("rows", "columns"):
        maxima = divergence[::region_size].copy()
        for offset in range(1, region_size):
            part = divergence[offset::region_size]
            np.maximum(maxima[: len(part)], part, out=maxima[: len(part)])
        divergence = maxima.swapaxes(0, 1)
    return np.ascontiguousarray(divergence).mean(axis=(0, 1))


def _compute_entropy(p: np.ndarray) -> np.ndarray:
    return -(p * np.log(p) + (1 - p) * np.log(1 - p))


def _sum_windows(padded: np.ndarray, size: int) -> np.ndarray:
    height, width = (side - size + 1 for side in padded.shape[:2])
    rows = reduce(np.add, (padded[i : i + height] for i in range(size)))
    return reduce(np.add, (rows[:, i : i + width] for i in range(size)))


def _apply_table(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `table[indices]`, in a third of NumPy's time."""
    return cv2.LUT(indices.reshape(len(indices), -1), table).reshape(indices.shape)


def _compute_keys(pixel_sums: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Compute a uint16 key that identifies each float32 sum of four probabilities.

    `pixel_sums`, in steps of `_PIXEL_KEY_STRIDE`, determines `sums` only up to rounding and
    clipping. That would reorder nearly equal scores, so the float32's low bits are added.
    """
    keys = sums.view(np.uint32).astype(np.uint16)
    keys &= _PIXEL_KEY_STRIDE - 1
    keys += pixel_sums
    return keys


@cache
def _build_entropy_table() -> np.ndarray:
    """Tabulate the entropy of the mean of every 2×2 window, by key, to avoid logarithms."""
    pixel_sums, sums = _PIXEL_KEY_STRIDE * np.arange(256, dtype=np.uint8), _PROBABILITIES
    pair_sums, indices = np.unique(np.add.outer(sums, sums), return_index=True)
    pair_pixel_sums = np.add.outer(pixel_sums, pixel_sums).ravel()[indices]
    sums = np.add.outer(pair_sums, pair_sums)
    keys = _compute_keys(np.add.outer(pair_pixel_sums, pair_pixel_sums), sums)
    means = np.full(2**16, 0.5, np.float32)
    means[keys] = sums / 4
    return _compute_entropy(means)
