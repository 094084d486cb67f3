"""The columns of the prefixes table that follow from the logits, for scans and for imports."""

import numpy as np
from scipy.special import entr, softmax

_TOP_CLASS_COUNT = 5  # With no more classes than this, the label's rank is of no use.


def compute_prefix_columns(
    logits: np.ndarray, labels: np.ndarray, classes: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each column as an array [videos, steps].

    Args:
        logits: float32 [videos, steps, classes].
        labels: The class index of each video, or -1 to substitute its prediction at x = 1.
        classes: The class names.
    """
    step_count, predicted = logits.shape[1], logits.argmax(axis=2)
    targets = np.where(labels < 0, predicted[:, -1], labels)[:, None, None]
    probabilities = softmax(logits.astype(np.float64), axis=2)
    columns = {
        "x": np.arange(1, step_count + 1) / step_count,
        "label": classes[targets[:, 0]],
        "predicted": classes[predicted],
        "p_label": np.take_along_axis(probabilities, targets, axis=2)[..., 0],
        "p_predicted": probabilities.max(axis=2),
        "entropy": entr(probabilities).sum(axis=2),
        "labelled": labels[:, None] >= 0,
    }
    if len(classes) > _TOP_CLASS_COUNT:
        label_logits = np.take_along_axis(logits, targets, axis=2)
        wins_tie = np.arange(len(classes)) < targets  # The lower index wins, as in argmax.
        is_ahead = (logits > label_logits) | (logits == label_logits) & wins_tie
        columns["label_rank"] = 1 + is_ahead.sum(axis=2)
    return {name: np.broadcast_to(values, predicted.shape) for name, values in columns.items()}
