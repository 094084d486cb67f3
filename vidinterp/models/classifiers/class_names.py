"""The `classes` argument that names a model's outputs. Reading it does not import torch."""

from collections.abc import Mapping, Sequence, Set
from numbers import Integral

from vidinterp.data.class_lists import ClassList, read_class_list
from vidinterp.errors import InputError
from vidinterp.utils.files import PathLike


def parse_classes(classes: PathLike | Sequence[str]) -> ClassList:
    """Validate a `classes` argument whose order matters, and read it if it is a file."""
    if isinstance(classes, Set | Mapping | Integral):
        raise InputError(
            f"classes must be a list of names in order or a file, got a {type(classes).__name__}."
        )
    return read_class_list(classes)
