"""A video classifier: a network, its class names and its preprocessing."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vidinterp.data.class_lists import ClassList
from vidinterp.errors import InputError, ModelError
from vidinterp.models.classifiers.callables import FunctionModule, Transform
from vidinterp.models.classifiers.class_names import parse_classes
from vidinterp.models.classifiers.preprocessing import Preprocess, parse_normalization, parse_size
from vidinterp.models.output_checks import check_logits
from vidinterp.models.torch_utils import compute_fingerprint, copy_for_inference
from vidinterp.models.validation import ModuleTrace, create_fixed_input
from vidinterp.utils.files import PathLike
from vidinterp.utils.validation import check_clip_memory, check_positive_integer

_UNUSED_PREPROCESS = Preprocess(1, 1, (0.0,) * 3, (1.0,) * 3)  # Of a classifier with a transform.


@dataclass(repr=False)
class Classifier:
    """A network with its class names and preprocessing. `load_model` and `wrap` return one.

    Attributes:
        module: Maps clips [B, 3, frames, crop, crop] to logits [B, len(classes)].
        blueprint: JSON from which a fine-tuned classifier rebuilds `module`.
        load_for_classes: Loads an open-vocabulary network, such as X-CLIP, for other classes.
        title_possible: Whether `classes[0]` may be the title of the file that listed them.
    """

    module: nn.Module
    classes: list[str]
    frames: int
    preprocess: Preprocess
    name: str
    blueprint: dict[str, Any] = field(default_factory=dict)
    load_for_classes: Callable[[ClassList], "Classifier"] | None = None
    needs_weights: bool = False
    title_possible: bool = False
    transform: Transform | None = None  # It replaces `preprocess`.

    def __post_init__(self) -> None:
        if len(self.classes) < 2:
            raise InputError(f"{self.name} needs two classes or more, got classes={self.classes}.")

    def __repr__(self) -> str:
        size = f"of {self.preprocess.crop}×{self.preprocess.crop}"
        clip = f"{self.frames} frames {'through a transform' if self.transform else size}"
        return f"Classifier({self.name!r}, {len(self.classes)} classes, {clip})"

    @property
    def open_vocabulary(self) -> bool:
        return self.load_for_classes is not None

    @property
    def class_list(self) -> ClassList:
        return ClassList(self.classes, title_possible=self.title_possible)

    @property
    def is_function(self) -> bool:
        """Whether the model is a callable other than a torch module."""
        return any(isinstance(layer, FunctionModule) for layer in self.module.modules())

    @property
    def clip_shape(self) -> tuple[int, ...]:
        if self.transform and self.transform.shape is not None:
            return self.transform.shape
        return 3, self.frames, self.preprocess.crop, self.preprocess.crop

    def compute_fingerprint(self) -> str:
        """Hash the current weights. The result is the same on every machine."""
        return compute_fingerprint(self.module)

    def compute_settings(self) -> dict[str, object]:
        """Return everything that determines the logits, as the JSON that a run stores."""
        weights = None if self.is_function else self.compute_fingerprint()
        preprocess = {"transform": self.clip_shape} if self.transform else asdict(self.preprocess)
        settings = {"weights": weights, "classes": self.classes, "frames": self.frames}
        return json.loads(json.dumps(settings | {"preprocess": preprocess}))

    def create_example_clips(self, clip_count: int) -> Tensor:
        """Return seeded Gaussian noise [clip_count, *clip_shape] on the CPU."""
        return torch.randn(clip_count, *self.clip_shape, generator=torch.Generator().manual_seed(0))

    def create_fixed_clips(self, clip_count: int) -> Tensor:
        """Return inputs [clip_count, *clip_shape] that are the same on every machine."""
        values = create_fixed_input([clip_count, *self.clip_shape])
        if self.transform:  # Integers other than pixels may be indices, so they are all 0.
            return (values * (255 if self.transform.dtype == torch.uint8 else 1)).to(
                self.transform.dtype
            )
        mean, std = torch.tensor([self.preprocess.mean, self.preprocess.std])[..., None, None, None]
        return ((values - mean) / std).float()

    def check_output(self, output: object) -> None:
        """Raise ModelError unless `output` is a tensor of logits [B, len(classes)]."""
        expected = f"logits [batch, {len(self.classes)}]"
        if not isinstance(output, Tensor):
            raise ModelError(
                f"{self.name} returns a {type(output).__name__}, not {expected}. "
                "Wrap a module whose forward returns only that tensor."
            )
        if output.ndim != 2 or output.shape[1] != len(self.classes):
            raise ModelError(
                f"{self.name} returns shape {list(output.shape)}, not {expected}. "
                "Pass one class name for each output, and pool any other axis inside the module."
            )
        check_logits([output], self.name)

    @torch.no_grad()
    def check_forward_pass(self) -> None:
        """Raise InputError unless the module returns logits for one clip of zeros on the CPU."""
        if self.transform and self.transform.shape is None:
            return  # Only a video gives the shape of the input. `bind_transform` checks it then.
        clips = self.create_fixed_clips(1).zero_()
        try:
            output = self.module(clips)
        except InputError:
            raise
        except (RuntimeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"{self.name} fails on input of shape {list(clips.shape)}: {cause}\n"
                f"Check frames and {'transform' if self.transform else 'size'}."
            ) from error
        self.check_output(output)

    @torch.inference_mode(False)
    def trace(self, device: torch.device, *, gradients: bool = True) -> ModuleTrace:
        """Run a copy of the module on a fixed clip, and check that it returns logits."""

        def forward(module: nn.Module, clips: Tensor) -> list[Tensor]:
            with torch.set_grad_enabled(gradients and torch.is_grad_enabled()):
                self.check_output(logits := module(clips))
            return [logits]

        module_copy, clips = copy_for_inference(self.module, device), self.create_fixed_clips(1)
        return ModuleTrace(self.module, module_copy, clips.to(device), self.name, forward)


@dataclass(frozen=True)
class LoadOptions:
    """The validated optional arguments of `load_model`."""

    class_list: ClassList | None
    weights: PathLike | None
    frames: int | None
    size: tuple[int, int] | None


def wrap(
    module: nn.Module | Callable[[Tensor], Any],
    *,
    classes: PathLike | Sequence[str],
    frames: int,
    size: int | tuple[int, int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    transform: Callable[[np.ndarray], Any] | None = None,
) -> Classifier:
    """Create a classifier from any network or function that maps video clips to logits.

    Pass either `size`, `mean` and `std`, or `transform`.

    Args:
        module: Maps a tensor of clips [B, 3, frames, crop, crop] to logits [B, classes]. It is not
            copied or modified. A callable that is no `nn.Module` may return a NumPy array, and
            needs `scan(..., gradients=False)`.
        classes: The class names in the order of the logits, or a file that lists them.
        frames: The number of frames in a clip.
        size: (short side, crop) in pixels, or one number for both. The crop is central.
        mean: Subtracted from pixels in 0..1. One number, or one for each of R, G and B.
        std: The divisor applied after `mean`, in the same form.
        transform: Maps a clip's RGB frames, a uint8 array [frames, H, W, 3] at the video's size,
            to one input of `module`: an array or tensor of any fixed shape, with no batch axis.

    Returns:
        A classifier for `scan`. `attribute` and `finetune` need an `nn.Module` with no `transform`.

    Raises:
        InputError: An argument is invalid, or `module` has uninitialized parameters.

    Example:
        >>> model = vi.wrap(net, classes=["sit", "stand"], frames=8, size=224, mean=0.45, std=0.225)
        >>> model = vi.wrap(flow_net, classes=["sit", "stand"], frames=11, transform=compute_flow)
    """
    name = getattr(module, "__name__", type(module).__name__)
    if not callable(module) or isinstance(module, type):
        raise InputError(f"module must be a torch.nn.Module or a function, got {module!r:.60}.")
    module = module if isinstance(module, nn.Module) else FunctionModule(module)
    if any(nn.parameter.is_lazy(weight) or weight.is_meta for weight in module.parameters()):
        raise InputError(f"{name} has no weights yet. Load them before calling wrap.")
    frames = check_positive_integer(frames, "frames")
    # A title among the names is detected later, by the number of logits.
    model = Classifier(module, parse_classes(classes).names, frames, _UNUSED_PREPROCESS, name)
    if transform is not None and size is None and mean is None and std is None:
        if not callable(transform):
            raise InputError(f"transform must be a function, got {transform!r:.60}.")
        return replace(model, transform=Transform(transform))
    if transform is not None or size is None or mean is None or std is None:
        raise InputError(
            "wrap takes either size, mean and std, or a transform that does all preprocessing, "
            f"got size={size}, mean={mean}, std={std} and transform={transform!r:.40}."
        )
    side, crop = parse_size(size)
    check_clip_memory(frames, (crop, crop))
    return replace(model, preprocess=Preprocess(side, crop, *parse_normalization(mean, std)))


def check_classifier(model: object, function_name: str, *, allow_callables: bool = False) -> None:
    """Raise InputError unless `model` is a classifier that the function can use."""
    if not isinstance(model, Classifier):
        raise InputError(
            f"{function_name} takes the result of load_model or wrap, got a {type(model).__name__}."
        )
    if not allow_callables and (model.is_function or model.transform):
        raise InputError(
            f"{function_name} needs a torch.nn.Module on RGB clips, and {model.name} "
            f"{'is a function' if model.is_function else 'has a transform'}. Wrap a module with "
            "size, mean and std, and do any further preprocessing in its forward method."
        )
