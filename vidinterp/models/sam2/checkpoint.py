"""Locating a SAM 2 checkpoint in the format of transformers, without loading it."""

__lazy_modules__ = ["huggingface_hub", "vidinterp.models.downloads"]  # The latter imports torch.

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import try_to_load_from_cache

from vidinterp.data.text_files import parse_json, read_text
from vidinterp.models.downloads import download_hub_file, is_hub_id
from vidinterp.utils.files import PathLike, resolve_path
from vidinterp.utils.validation import check_positive_integer, create_value_error

DEFAULT_CHECKPOINT = "facebook/sam2.1-hiera-tiny"
DEFAULT_SIZE = 512
MAX_SIZE = 2048  # Attention's memory grows with the fourth power of the size.
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
_SIZE_MULTIPLE = 32  # the stride of the encoder's last stage


class Checkpoint(NamedTuple):
    """A checkpoint's `directory`, and the `size` in pixels to which both sides of a frame scale."""

    directory: Path
    size: int


def is_checkpoint_available(checkpoint: PathLike | None = None) -> bool:
    """Return whether the files of `checkpoint` are on disk. The network is not contacted."""
    name = str(checkpoint or DEFAULT_CHECKPOINT)
    return all(_find_local_file(name, file_name) for file_name in (CONFIG_FILE, WEIGHTS_FILE))


def resolve_checkpoint(
    checkpoint: PathLike | None, size: int | None, default_size: int = DEFAULT_SIZE
) -> Checkpoint:
    """Validate the parameters `checkpoint` and `size`, and download the files if necessary."""
    if size is not None:
        size = check_positive_integer(size, "size")
        if size % _SIZE_MULTIPLE or size > MAX_SIZE:
            expected = f"a multiple of {_SIZE_MULTIPLE} up to {MAX_SIZE}"
            raise create_value_error(size, "size", expected)
    name = str(checkpoint or DEFAULT_CHECKPOINT)
    config_path = _find_file(name, CONFIG_FILE)
    config: Any = parse_json(read_text(config_path), config_path)
    model_type = config.get("model_type") if isinstance(config, dict) else None
    if model_type not in ("sam2_video", "sam2"):
        expected, hint = f"a SAM 2 model ({DEFAULT_CHECKPOINT})", f"Its type is {model_type!r}."
        raise create_value_error(name, "checkpoint", expected, hint)
    directory = _find_file(name, WEIGHTS_FILE).parent.absolute()
    return Checkpoint(directory, size or min(config.get("image_size", default_size), default_size))


def _find_local_file(name: str, file_name: str) -> Path | None:
    if (path := resolve_path(name) / file_name).is_file():
        return path
    with suppress(ValueError):  # `name` is not a valid Hub id.
        if isinstance(cached_path := try_to_load_from_cache(name, file_name), str):
            return Path(cached_path)
    return None


def _find_file(name: str, file_name: str) -> Path:
    if path := _find_local_file(name, file_name):
        return path
    if not is_hub_id(name) or Path(name).exists():
        expected = (
            f"a Hugging Face id such as {DEFAULT_CHECKPOINT}, or a directory with {CONFIG_FILE} "
            f"and {WEIGHTS_FILE}"
        )
        raise create_value_error(name, "checkpoint", expected)
    return download_hub_file(name, file_name)
