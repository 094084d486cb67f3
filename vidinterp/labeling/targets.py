"""The options that give the frames between labels their training targets and loss weights."""

from typing import Any, NamedTuple

from vidinterp.errors import InputError
from vidinterp.labeling.interpolation.filling import FILL_METHODS
from vidinterp.labeling.mgw import WEIGHTS
from vidinterp.labeling.propagation.job import get_propagation_settings
from vidinterp.models.sam2.tracker import Tracker, load_tracker
from vidinterp.utils.files import PathLike
from vidinterp.utils.validation import check_choice

# With weight="confidence", clips are also placed around the frames that reach this weight.
MIN_ANCHOR_WEIGHT = 0.5


class TargetOptions(NamedTuple):
    """The validated `method` and `weight`. `tracker` is set if the method is "sam2"."""

    method: str | None = None  # None is "linear" for boxes, and "flow" for masks.
    weight: str = "gaussian"
    tracker: Tracker | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """The entries of a training's record. They are hashed, so the defaults have none."""
        if self.tracker:
            tracker_settings = get_propagation_settings(self.tracker)
            return {"method": self.method, "weight": self.weight, "tracker": tracker_settings}
        return {"carry": True} if self.method == "flow" else {}


def parse_target_options(
    method: str | None,
    weight: str,
    checkpoint: PathLike | None,
    tracker_size: int | None,
    device: Any,
) -> TargetOptions:
    """Validate these parameters of `train_detector`, and load the tracker if `method` needs one."""
    is_sam2 = method is not None and check_choice(method, "method", FILL_METHODS) == "sam2"
    if check_choice(weight, "weight", WEIGHTS) == "confidence" and not is_sam2:
        raise InputError(f"weight='confidence' needs method='sam2', got method={method!r}.")
    tracker = load_tracker_if(is_sam2, "method='sam2'", checkpoint, tracker_size, device)
    return TargetOptions(method, weight, tracker)


def load_tracker_if(
    is_required: bool, condition: str, checkpoint: PathLike | None, size: int | None, device: Any
) -> Tracker | None:
    """Load the tracker if `is_required`. Otherwise its options are an error: see `condition`."""
    if is_required:
        return load_tracker(checkpoint, size, device)
    for name, value in {"checkpoint": checkpoint, "tracker_size": size}.items():
        if value is not None:
            raise InputError(f"{name}={value!r} needs {condition}. Add that, or omit {name}.")
    return None
