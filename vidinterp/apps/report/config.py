"""A report's TOML configuration, and the fine-tuning, scan and study jobs that it defines."""

__lazy_modules__ = ["vidinterp.models.classifiers.loading"]

from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, ValidationInfo

import vidinterp as vi
from vidinterp.data.text_files import read_toml
from vidinterp.errors import InputError
from vidinterp.finterp.hierarchy import read_hierarchy
from vidinterp.labeling.studies.grid import read_grid, resolve_encoder_paths
from vidinterp.models.classifiers.loading import load_classifier
from vidinterp.runs.run import ScanRun
from vidinterp.utils.files import resolve_path
from vidinterp.utils.log import logger
from vidinterp.utils.validation import check_choice, check_limit


def _resolve_config_path(path: Path | str, info: ValidationInfo) -> Path:
    """Resolve `path` against the configuration's directory, which is the validation context."""
    directory: Any = info.context
    return (directory / resolve_path(path)).resolve()


def _check_exists(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"there is no {path}. Paths are relative to the configuration")
    return path


def _resolve_model(name: str, info: ValidationInfo) -> str:
    """Resolve a model's directory or Python file as a path, and leave a model name unchanged."""
    file, colon, function = name.rpartition(":") if ".py:" in name else (name, "", "")
    path = _resolve_config_path(file, info)
    is_model = any(path.glob("*.safetensors")) or (path / "config.json").is_file()
    if colon or is_model or path.is_file() or name.startswith((".", "/", "~")):
        return f"{_check_exists(path)}{colon}{function}"
    return name


def _expand_grid(grid: Any, info: ValidationInfo) -> Any:
    if isinstance(grid, str):
        settings = read_grid(_resolve_config_path(grid, info))
    else:
        settings = resolve_encoder_paths(_resolve_config_path("", info), read_grid(grid))
    return [setting._asdict() for setting in settings]


def _resolve_classes(classes: Any, info: ValidationInfo) -> Any:
    is_file = isinstance(classes, str) and classes != "from-labels"
    return str(_check_exists(_resolve_config_path(classes, info))) if is_file else classes


_AS_LIST = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
ConfigPath = Annotated[Path, Field(strict=False), AfterValidator(_resolve_config_path)]
ExistingPath = Annotated[ConfigPath, AfterValidator(_check_exists)]
SizePair = Annotated[list[PositiveInt], Field(min_length=2, max_length=2)]
Model = Annotated[str, AfterValidator(_resolve_model)]


class _Block(pydantic.BaseModel, extra="forbid", strict=True):
    @pydantic.field_validator("*")
    @classmethod
    def _check_limits(cls, value: Any, info: ValidationInfo) -> Any:
        """Reject a value now, rather than after the jobs of earlier blocks."""
        if isinstance(value, int | float):
            check_limit(value, str(info.field_name))
        return value


class FinetuneBlock(_Block):
    """The options of `vidinterp finetune` that a scan lacks. Omitted ones keep its defaults."""

    out: ConfigPath
    head_only: bool | None = None
    epochs: PositiveInt | None = None
    batch: PositiveInt | None = None
    optimizer: Literal["sgd", "adamw"] | None = None
    lr: pydantic.PositiveFloat | None = None
    decay: Literal["cosine", "poly"] | None = None
    seed: pydantic.NonNegativeInt | None = None
    split: str | None = None


class ScanBlock(_Block):
    """The options of `vidinterp scan`, and the hierarchies to apply to the run."""

    videos: ExistingPath
    out: ConfigPath
    model: Model = "xclip"
    classes: Annotated[str | list[str] | None, AfterValidator(_resolve_classes)] = None
    weights: ExistingPath | None = None
    frames: PositiveInt | None = None
    size: PositiveInt | SizePair | None = None
    label_base: Literal[0, 1] | None = None
    steps: PositiveInt = 10
    split: Annotated[list[str], Field(min_length=1), _AS_LIST] = ["all"]
    limit: PositiveInt | None = None
    device: str | None = None
    precision: Literal["auto", "float32"] = "auto"
    probes: bool = False
    gradients: bool = True
    hierarchy: Annotated[list[ExistingPath], _AS_LIST] = []
    finetune: FinetuneBlock | None = None  # Fine-tunes the model before the scan.


class StudyBlock(_Block):
    """The arguments of `study`. Omitted ones keep its defaults."""

    videos: ExistingPath
    truth: ExistingPath
    out: ConfigPath
    grid: Annotated[Any, AfterValidator(_expand_grid)]
    seeds: PositiveInt | list[int] | None = None
    network: Literal["light", "capsule", "convlstm", "sam2"] | None = None
    encoder: Model | None = None
    categories: ExistingPath | None = None
    size: PositiveInt | None = None
    steps: PositiveInt | None = None
    batch: PositiveInt | None = None
    lr: float | None = None
    device: str | None = None


class ReportConfig(_Block):
    title: str = "vidinterp report"
    runs: Annotated[list[ExistingPath], _AS_LIST] = []  # Existing runs and studies.
    scan: Annotated[list[ScanBlock], _AS_LIST] = []
    study: Annotated[list[StudyBlock], _AS_LIST] = []
    parameters: dict[str, Any] = {}

    @property
    def classifier_directories(self) -> list[Path]:
        return [scan.finetune.out for scan in self.scan if scan.finetune]


def read_config(path: Path) -> ReportConfig:
    """Read a configuration, and validate its keys, paths and hierarchies."""
    try:
        config = ReportConfig.model_validate(read_toml(path), context=path.parent)
    except pydantic.ValidationError as error:
        # A misspelled key also causes a missing key, and is the more useful of the two errors.
        details = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
        _raise_config_error(path, details)
    outputs = [scan.out for scan in config.scan] + [study.out for study in config.study]
    outputs += config.classifier_directories
    if repeated := [output for output in outputs if outputs.count(output) > 1]:
        raise InputError(f"{path}: two blocks have out = {repeated[0]}. Change one of them.")
    for scan in config.scan:
        for hierarchy in scan.hierarchy:
            read_hierarchy(hierarchy)
    return config


def run_configured_jobs(config: ReportConfig) -> list[ScanRun]:
    """Run or resume the fine-tuning, scan and study jobs of `config`. Return the scans."""
    runs = []
    for scan in config.scan:
        logger.info(f"Scanning into {scan.out}")
        videos = vi.read_manifest(scan.videos)
        model_options = scan.weights, scan.frames, scan.size
        if scan.finetune:
            model = vi.load_model(scan.model, None, *model_options)
            options = scan.model_dump(include={"classes", "device", "label_base"})
            options |= scan.finetune.model_dump(exclude_unset=True)
            model = vi.finetune(model, videos, **options)
        else:
            model = load_classifier(videos, scan.model, scan.classes, *model_options)
        options = scan.model_dump(
            include={"steps", "limit", "device", "precision", "probes", "label_base", "gradients"}
        )
        runs += [vi.scan(model, videos, scan.out, split=split, **options) for split in scan.split]
    for study in config.study:
        logger.info(f"Running the study in {study.out}")
        vi.study(**study.model_dump(exclude_unset=True))
    return runs


def _raise_config_error(path: Path, details: Any) -> NoReturn:
    """Raise the `details` of a pydantic error as an InputError that names the block and key."""
    location = details["loc"]
    block: type[_Block] = ReportConfig
    prefix, key = f"{path}:", location[0]
    if key in ("scan", "study") and len(location) > 2:
        block = ScanBlock if key == "scan" else StudyBlock
        prefix, key = f"{prefix} [[{key}]] {location[1] + 1}:", location[2]
    if key == "finetune" and len(location) > 3:
        block, prefix, key = FinetuneBlock, f"{prefix} finetune:", location[3]
    if details["type"] == "extra_forbidden":
        check_choice(key, f"{prefix} each key", block.model_fields)
    if details["type"] == "missing":
        raise InputError(f"{prefix} {key} is missing. Add it.")
    if details["type"] == "value_error":
        raise InputError(f"{prefix} {key}: {str(details['ctx']['error']).rstrip('.')}.")
    raise InputError(f"{prefix} {key} is {details['input']!r}. {details['msg']}.")
