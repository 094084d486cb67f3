"""The file format of trained models: safetensors weights, with JSON metadata and a checksum."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from vidinterp.errors import InputError
from vidinterp.utils.files import CHECKSUM_PLACEHOLDER, atomic_write, verify_checksum
from vidinterp.utils.job_directory import JobDirectory

CHECKPOINT_FILE_NAME = "unfinished.safetensors"


@dataclass(frozen=True)
class ModelFormat:
    """The directory in which `command` saves a `kind` of model. `version` is the latest format."""

    kind: str
    command: str
    version: int

    def get_weights_path(self, directory: Path) -> Path:
        return directory / f"{self.kind}.safetensors"

    def get_job_directory(self, directory: Path) -> JobDirectory:
        return JobDirectory(directory, self.kind, self.version)

    def check_output_directory(self, directory: Path) -> None:
        """Raise InputError if training into `directory` would replace a user's file."""
        for path in (self.get_weights_path(directory), directory / CHECKPOINT_FILE_NAME):
            self.get_job_directory(directory).check_ownership(
                is_owned=_is_vidinterp_tensor_file(path), file_names=[path.name]
            )

    def write_model(
        self, directory: Path, tensors: dict[str, Tensor], metadata: dict[str, Any]
    ) -> None:
        text = json.dumps({"format": self.version} | metadata)
        write_tensors(self.get_weights_path(directory), tensors, vidinterp=text)

    def read_metadata(self, directory: Path) -> dict[str, Any]:
        """Return the metadata of the weights file, after checking its version and checksum."""
        path, job_directory = self.get_weights_path(directory), self.get_job_directory(directory)
        if not path.is_file():
            if (directory / CHECKPOINT_FILE_NAME).exists():
                raise InputError(f"The training of {directory} is unfinished. Rerun it to resume.")
            cause = f"it has no {path.name}" if directory.is_dir() else "there is no such directory"
            raise InputError(
                f"{directory} is not a {self.kind}: {cause}. Pass the --out directory of "
                f"`{self.command}`."
            )
        try:
            with safe_open(path, "pt") as file:
                metadata = json.loads(file.metadata()["vidinterp"])
            version = int(metadata["format"])
        except (SafetensorError, KeyError, TypeError, ValueError, RecursionError):
            raise job_directory.create_header_error(path) from None
        job_directory.check_format(version)
        if verify_checksum(path) is False:
            raise InputError(f"{path} is damaged. Copy it again, or retrain the {self.kind}.")
        return metadata

    def read_skipped_videos(self, directory: Path) -> list[str]:
        """Return the ids of the videos that the training could not read."""
        return self.read_metadata(directory)["training"].get("skipped", [])


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    """Write a safetensors file with a checksum, which that format lacks."""
    # Safetensors accepts only contiguous tensors that share no memory.
    copies = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    with atomic_write(path, with_checksum=True) as temporary_path:
        # save_file would ignore the umask, and make the file readable by its owner alone.
        temporary_path.write_bytes(save(copies, metadata | {"checksum": CHECKSUM_PLACEHOLDER}))


def _is_vidinterp_tensor_file(path: Path) -> bool:
    """Return whether `write_tensors` wrote `path`, even if the file has been truncated since."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(4096)
    return not header or (b'"__metadata__"' in header and b'"vidinterp' in header)
