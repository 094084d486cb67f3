"""Cache-first downloads of checkpoints and of files on the Hugging Face Hub."""

__lazy_modules__ = ["huggingface_hub", "transformers.utils"]

import http.client
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers.utils import logging

from vidinterp.errors import InputError
from vidinterp.models.checkpoints import read_checkpoint
from vidinterp.utils.files import atomic_write
from vidinterp.utils.log import logger


def download_checkpoint(url: str) -> Path:
    """Return the path of `url` in the cache of `torch.hub`, after downloading it if necessary."""
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if path.exists():
        return path
    logger.info(f"Downloading {url}")
    digest = re.search(r"-([0-9a-f]{8,})\.", path.name)  # torchvision's names contain a SHA-256.
    try:
        with atomic_write(path) as temporary_path:
            torch.hub.download_url_to_file(
                url, str(temporary_path), digest and digest[1], progress=sys.stderr.isatty()
            )
            read_checkpoint(temporary_path)  # Never cache a truncated file or a proxy's HTML page.
    except (OSError, RuntimeError, http.client.HTTPException, InputError) as error:
        cause = "the response is not a checkpoint" if isinstance(error, InputError) else error
        raise InputError(
            f"Cannot download {url}: {cause}.\nDownload it on another machine, then pass it as "
            f"weights (--weights FILE) or copy it to {path.parent}."
        ) from error
    return path


def is_hub_id(name: str) -> bool:
    """Return whether `name` has the form "owner/model" and is not a local directory."""
    return name.count("/") == 1 and not name.startswith(("/", ".", "~")) and not Path(name).is_dir()


def download_hub_file(name: str, file_name: str) -> Path:
    """Return the path of a file of the Hub id `name`, after downloading it if necessary."""
    download = partial(hf_hub_download, name, file_name)
    return Path(load_cache_first(name, f"file {file_name}", download))


def load_cache_first[T](source: str, component: str, load: Callable[..., T]) -> T:
    """Call `load(local_files_only=True)`, and contact the Hub only if that fails.

    A cached model thus loads offline, and keeps its revision while a run is unfinished.

    Args:
        source: The Hub id or the directory that `load` reads.
        component: What `load` reads, for messages: "weights", "tokenizer".
        load: `from_pretrained` or `hf_hub_download`, with its other arguments bound.
    """
    try:
        return load(local_files_only=True)
    except Exception as error:  # The libraries raise many types for a missing or damaged file.
        if Path(source).is_dir():
            raise InputError(
                f"Cannot read the {component} in {source}: {_summarize_error(error)}\n"
                "Write the directory with save_pretrained, for the model and for its processor."
            ) from error
    logger.info(f"Downloading the {component} of {source}")
    try:
        return load(local_files_only=False)
    except Exception as error:
        raise InputError(
            f"{source} is not a directory, and its {component} cannot be downloaded from Hugging "
            f"Face: {_summarize_error(error)}\nCheck the name, or run `hf download {source} "
            "--local-dir DIR` on another machine and pass DIR instead."
        ) from error


def _summarize_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__


@contextmanager
def suppress_transformers_logging() -> Iterator[None]:
    """Hide the progress bars and loading reports of transformers. Callers check the reports."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    previous_hook = logging.set_tqdm_hook(
        lambda create_bar, args, options: create_bar(*args, **options | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(previous_hook)
