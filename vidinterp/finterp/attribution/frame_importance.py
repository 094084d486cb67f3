"""Each frame's contribution to a score, by ablation and by Shapley sampling."""

from collections.abc import Callable

import numpy as np
import torch
from captum.attr import FeatureAblation, ShapleyValueSampling

from vidinterp.utils.log import track_progress

EMPTY_FRAME = -1  # The index of a frame of zeros.

# A round of sampling costs the square of this in forward passes, so longer clips go in groups.
MAX_PLAYERS = 16


@torch.no_grad()
def compute_frame_importance(
    score: Callable[[np.ndarray], torch.Tensor], frames: np.ndarray, rounds: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the ablation and Shapley values [T] of a clip's positions, in the score's units.

    Args:
        score: Maps clips [B, T] to scores [B]. A clip is given as indices into the original
            clip's positions, or as `EMPTY_FRAME` throughout. No clip is scored twice.
        frames: The source frame number [T] at each position. A frame that fills several positions
            is removed from all of them at once, and its value is divided among them.
        rounds: The number of Williams squares to sample.
        seed: The seed of the sampled orders.
    """
    unique_frames, first_positions, unique_indices, repeat_counts = np.unique_all(frames)
    scores: dict[bytes, float] = {}

    def build_clip(is_kept: np.ndarray) -> np.ndarray:
        if not is_kept.any():
            return np.full(len(frames), EMPTY_FRAME)
        # The nearest kept frame replaces a removed one. A blank frame would be out of distribution.
        distances = np.abs(frames[:, None] - unique_frames[is_kept])
        return first_positions[is_kept][distances.argmin(axis=1)]

    def score_coalitions(masks: torch.Tensor) -> torch.Tensor:
        coalitions = masks.bool().numpy()
        new_rows = [row for row in coalitions if row.tobytes() not in scores]
        if clips := {row.tobytes(): build_clip(row) for row in new_rows}:
            scores.update(zip(clips, score(np.stack([*clips.values()])).tolist(), strict=True))
        return torch.tensor([scores[row.tobytes()] for row in coalitions])

    full_coalition = torch.ones(1, len(unique_frames))
    player_count = min(len(unique_frames), MAX_PLAYERS)
    player_indices = torch.arange(len(unique_frames)) * player_count // len(unique_frames)
    orders = sample_balanced_orders(player_count, rounds, seed)
    sampler = ShapleyValueSampling(score_coalitions)
    # The default generator uses the global RNG.
    sampler.permutation_generator = lambda *_: track_progress(orders, "Shapley sampling", "order")
    options = {"feature_mask": player_indices[None], "perturbations_per_eval": player_count}
    shapley = sampler.attribute(full_coalition, n_samples=len(orders), **options)[0]
    shapley /= player_indices.bincount()[player_indices]
    ablator = FeatureAblation(score_coalitions)
    ablation = ablator.attribute(full_coalition, perturbations_per_eval=len(unique_frames))[0]
    ablation, shapley = (values.numpy() / repeat_counts for values in (ablation, shapley))
    return ablation[unique_indices], shapley[unique_indices]


def sample_balanced_orders(player_count: int, rounds: int, seed: int) -> list[list[int]]:
    """Sample permutations that put every player at every position once in each round.

    The first frame has the largest marginal contribution, so independent permutations would have
    a high variance. Each round is a Williams square: 0, 1, −1, 2, −2, ... and its shifts.
    """
    positions = np.arange(player_count)
    zigzag = (positions + 1) // 2 * np.where(positions % 2, 1, -1)
    square = (positions[:, None] + zigzag) % player_count
    rng = np.random.default_rng(seed)
    return np.concatenate([rng.permutation(player_count)[square] for _ in range(rounds)]).tolist()
