"""The max-Gaussian weighted loss."""

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from vidinterp.errors import InputError


def mgw_loss(logits: Tensor, targets: Tensor | ArrayLike, weights: Tensor | ArrayLike) -> Tensor:
    """Compute Σ w·l / max(Σ w, 1) over a batch, where l is a frame's mean binary cross-entropy.

    Args:
        logits: Foreground logits, `[B, T, H, W]` or `[B, 1, T, H, W]`.
        targets: Values in 0..1, in either of those shapes. A frame of weight 0 may hold NaN.
        weights: The frame weights w from `mgw_weights`, `[B, T]`.

    Returns:
        The scalar loss, in at least float32.

    Raises:
        InputError: If the shapes do not match.

    Example:
        >>> weights = vi.mgw_weights(8, labelled=[3])
        >>> vi.mgw_loss(logits, targets, weights[None]).backward()
    """
    # Half precision cannot represent the far tail of a Gaussian.
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    targets, w = (torch.as_tensor(values).to(logits) for values in (targets, weights))
    logits, targets = (maps.squeeze(1) if maps.ndim == 5 else maps for maps in (logits, targets))
    if logits.shape != targets.shape or logits.shape[:-2] != w.shape:
        raise InputError(
            "logits and targets must be [B, T, H, W] with weights [B, T], got "
            f"{list(logits.shape)} and {list(targets.shape)} with {list(w.shape)}."
        )
    targets = targets.where(w[..., None, None] != 0, 0)
    losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean((-2, -1))
    return (w * losses).sum() / w.sum().clamp(min=1)
