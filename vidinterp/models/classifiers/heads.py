"""Naming, restricting and replacing a classifier's head."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vidinterp.data.class_lists import ClassList
from vidinterp.data.class_matching import match_classes
from vidinterp.errors import InputError
from vidinterp.models import torch_utils
from vidinterp.models.classifiers.base import Classifier
from vidinterp.models.classifiers.xclip import XClip
from vidinterp.utils.formatting import format_count

_CONVOLUTION_TYPES = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class ClassSubset(nn.Module):
    """Selects the logits of `network` at `class_indices`."""

    def __init__(self, network: nn.Module, class_indices: list[int]) -> None:
        super().__init__()
        self.network, self.training = network, network.training
        self.kept = nn.Buffer(torch.tensor(class_indices))

    def forward(self, clips: Tensor) -> Tensor:
        return self.network(clips).index_select(1, self.kept)


def unwrap_class_subset(module: nn.Module) -> nn.Module:
    return unwrap_class_subset(module.network) if isinstance(module, ClassSubset) else module


def resolve_output_names(
    output_count: int, published_names: list[str], requested: ClassList | None, source: object
) -> list[str]:
    """Return the class name of each output of the head in `source`.

    `requested` is the user's list if the head was retrained, since it may then have any classes in
    any order. A complete, ordered list takes precedence over `published_names`.
    """
    problem = f"{source} has a head of {format_count(output_count, 'output')}"
    if requested and requested.ordered:
        if len(requested.names) == output_count:
            return requested.names
        if len(requested.names) == output_count + 1:
            raise InputError(
                f"{problem}, and the class list has one line more. "
                f"Delete {requested.names[0]!r} if it is a title, or else the extra class."
            )
    if len(published_names) == output_count:
        return published_names
    raise InputError(
        f"{problem} and no class names. Pass all {output_count} in training order, "
        "as classes=[...] or --classes FILE."
    )


def restrict_classes(model: Classifier, requested: ClassList | None) -> Classifier:
    """Return `model` with only the logits of the `requested` classes, in their order."""
    if requested is None or requested.names == model.classes:
        return model
    hint = "Correct the name, or delete it if it is a title." * requested.title_possible
    indices = match_classes(requested.drop_title(len(model.classes)), model.classes, hint)
    if indices == list(range(len(model.classes))):
        return model
    names = [model.classes[index] for index in indices]
    return replace(model, module=ClassSubset(model.module, indices), classes=names)


def copy_with_new_head(
    model: Classifier, classes: list[str], device: torch.device
) -> tuple[Classifier, Any]:
    """Return a copy of `model` on `device` with a new head for `classes`, and that head.

    The head is initialized to zero, so that it propagates no noise to the pretrained layers.
    """
    module = torch_utils.copy_for_inference(model.module, device)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        module.requires_grad_()  # A network with no trainable layer was frozen for inference only.
    if isinstance(module, XClip):
        if classes != model.classes:
            if model.load_for_classes is None:
                raise InputError(f"{model.name} is for other classes. Start from xclip itself.")
            text: Any = model.load_for_classes(ClassList(classes)).module
            module.class_embeddings, module.text_digest = text.class_embeddings, text.text_digest
        path, input_width = "head", module.class_embeddings.shape[1]
    else:
        model.trace(device)  # Raises if the outputs are probabilities.
        module = unwrap_class_subset(module)
        path, input_width = _find_head(module, model.create_example_clips(2).to(device))
    module, head = attach_head(module, path, input_width, len(classes))
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    # A model that was fine-tuned before keeps its entry, which describes the original network.
    blueprint = {"head": [path, input_width]} | model.blueprint
    name = model.name.removesuffix(" (fine-tuned)") + " (fine-tuned)"
    torch_utils.convert_for_inference(module, device)
    return Classifier(module, classes, model.frames, model.preprocess, name, blueprint), head


def attach_head(
    module: nn.Module, path: str, input_width: int, output_count: int
) -> tuple[nn.Module, Any]:
    """Replace the layer at `path`, or append one if it is "". Return the module and the layer."""
    head: nn.Module = nn.Linear(input_width, output_count)
    if not path:
        return nn.Sequential(module, head), head
    parent_path, _, name = path.rpartition(".")
    parent = module.get_submodule(parent_path)
    for layer_type in _CONVOLUTION_TYPES:
        if isinstance(getattr(parent, name), layer_type):
            head = layer_type(input_width, output_count, 1)
    setattr(parent, name, head)
    return module, head


@torch.no_grad()
def capture_head_inputs(module: nn.Module, head: Any, clips: Tensor) -> tuple[Tensor, Tensor]:
    """Return the input of `head` [B, features], averaged over positions, and the logits [B, K]."""
    captured: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0])):
        logits = module(clips.clone())
    features = captured[-1] if isinstance(head, nn.Linear) else captured[-1].movedim(1, -1)
    return features.reshape(len(clips), -1, features.shape[-1]).mean(1), logits


@torch.no_grad()
def _find_head(module: nn.Module, clips: Tensor) -> tuple[str, int]:
    """Return the path and input width of the last layer to run, if the logits are its mean output.

    For any other network, such as one that sums two heads, return "" and the number of logits.
    """
    head_types = (nn.Linear, *_CONVOLUTION_TYPES)
    paths = {layer: path for path, layer in module.named_modules() if isinstance(layer, head_types)}
    called_layers: list[Any] = []
    with torch_utils.register_forward_hooks(paths, lambda layer, *_: called_layers.append(layer)):
        output_count = module(clips.clone()).shape[1]
    with suppress(RuntimeError, IndexError):
        path, input_width = paths[called_layers[-1]], called_layers[-1].weight.shape[1]
        # A different output count exposes any other layer that depends on it.
        module_copy = torch_utils.copy_for_inference(module)
        module_copy, head = attach_head(module_copy, path, input_width, output_count + 1)
        module_copy.to(clips.device)
        features, logits = capture_head_inputs(module_copy, head, clips)
        expected = features @ head.weight.flatten(1).T + head.bias
        if (logits.log_softmax(1) - expected.log_softmax(1)).abs().max() < 0.05 * expected.std():
            return path, input_width
    return "", output_count
