"""The settings that a study compares."""

import os
from collections.abc import Mapping, Sequence
from itertools import pairwise, product
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, StrictFloat, ValidationError

from vidinterp.data.text_files import read_toml
from vidinterp.errors import InputError
from vidinterp.labeling.apu import DEFAULT_LAMBDA, DEFAULT_TAU
from vidinterp.labeling.interpolation.filling import FILL_METHODS
from vidinterp.labeling.mgw import DEFAULT_SIGMA, WEIGHTS
from vidinterp.labeling.selection import parse_budget
from vidinterp.labeling.strategies import parse_strategy
from vidinterp.utils.files import PathLike, resolve_path
from vidinterp.utils.formatting import format_percent
from vidinterp.utils.validation import check_choice, create_value_error
from vidinterp.video.fingerprint import compute_content_digest

type GridSource = PathLike | Mapping[str, Any] | Sequence[Mapping[str, Any]]
MAX_SETTINGS = 1000
_NAMED_WEIGHTS = ("", "kinetics", "imagenet", "random", "tiny")  # Any other encoder is a path.
_PARAMETER_HINTS = {"loss": "sigma", "step": "budgets"}
_BLOCK_HINT = "Write [[grid]], followed by values such as sigma = [0, 1.3, inf]."


class Setting(NamedTuple):
    """One way to label and train, with the paper's defaults. The fields are stored and hashed."""

    strategy: str = "apu"
    sigma: float = DEFAULT_SIGMA
    lam: float = DEFAULT_LAMBDA
    tau: float = DEFAULT_TAU
    budgets: str = "3% 6% 9%"  # of the training frames, labeled after each round
    encoder: str = ""  # the initial weights, if not those of the study
    method: str = "linear"  # how the frames between labels are filled
    weight: str = "gaussian"  # the loss weight of those frames


PARAMETERS = list(Setting._fields)


def read_grid(source: GridSource, source_name: str = "grid") -> list[Setting]:
    """Return the distinct settings of one block, a list of blocks, or a TOML file of blocks."""
    if isinstance(source, str | os.PathLike):
        content = read_toml(source)
        if extra_keys := [key for key in content if key != "grid"]:
            raise InputError(f"{source}: {extra_keys[0]!r} is outside any block. {_BLOCK_HINT}")
        file_settings = read_grid(content.get("grid", []), str(source))
        return resolve_encoder_paths(resolve_path(source).parent, file_settings)
    blocks = [source] if isinstance(source, Mapping) else source
    if not (blocks and _is_list(blocks) and all(isinstance(block, Mapping) for block in blocks)):
        raise InputError(f"{source_name} has no block of settings. {_BLOCK_HINT}")
    settings: list[Setting] = []
    for number, block in enumerate(blocks, 1):
        try:
            values = _parse_block(block)
        except InputError as error:
            raise InputError(f"{source_name}, block {number}: {error}") from None
        if len(settings) + prod(map(len, values.values())) > MAX_SETTINGS:
            raise InputError(f"{source_name} has over {MAX_SETTINGS:,} settings. Use fewer values.")
        rows = product(*values.values())
        settings += [Setting(**dict(zip(values, row, strict=True))) for row in rows]
    return list(dict.fromkeys(settings))


def get_parameter_name(key: str) -> str:
    """Return the field of `Setting` that a grid's `key` sets. `carry` selects a `method`."""
    return "method" if key == "carry" else key


def resolve_encoder_paths(directory: Path, settings: list[Setting]) -> list[Setting]:
    """Return `settings` with each encoder path joined to `directory`."""
    paths = {s.encoder: str(directory / resolve_path(s.encoder)) for s in settings}
    paths |= {name: name for name in _NAMED_WEIGHTS}
    return [setting._replace(encoder=paths[setting.encoder]) for setting in settings]


def name_encoders(settings: list[Setting], default: str) -> tuple[list[Setting], dict[str, Any]]:
    """Return `settings` with a name as each `encoder`, and the weights of each name."""
    names = {}
    for weights in {setting.encoder or default for setting in settings}:
        if weights in _NAMED_WEIGHTS:
            names[weights] = weights
        elif (path := resolve_path(weights)).is_file():  # The name must survive a move.
            names[weights] = f"{path.stem} {compute_content_digest(path)[:6]}"
        else:
            raise create_value_error(weights, "encoder", f"a file or one of {_NAMED_WEIGHTS[1:]}")
    named = [setting._replace(encoder=names[setting.encoder or default]) for setting in settings]
    return list(dict.fromkeys(named)), {name: weights for weights, name in names.items()}


def format_budget(fraction: float) -> str:
    """Format 0.03 as "3%" and 0.005 as "0.5%". The text is stored in `Setting.budgets`."""
    return format_percent(fraction, 8, trim=True)


def _parse_schedule(value: Any) -> str:
    text = " ".join(map(str, value)) if _is_list(value) else str(value)
    budgets = text.replace(" %", "%").replace("%,", "% ").split()
    # The percent sign is required: 3 means three frames to `select`, and 0.03 is ambiguous.
    if all(budget.endswith("%") and parse_budget(budget, 1) for budget in budgets):
        percents = [float(budget[:-1].replace(",", ".")) for budget in budgets]
        if percents and all(a < b for a, b in pairwise(percents)):
            return " ".join(format_budget(percent / 100) for percent in percents)
    raise create_value_error(value, "budgets", 'increasing totals, such as ["3%", "6%", "9%"]')


def _create_choice_validator(name: str, choices: Sequence[str]) -> BeforeValidator:
    return BeforeValidator(lambda value: str(check_choice(value, name, choices)))


class _Block(BaseModel):
    """The values of each parameter. A description completes the error "... must be"."""

    strategy: list[Annotated[str, BeforeValidator(parse_strategy)]] = []
    sigma: list[Annotated[StrictFloat, Field(ge=0)]] = Field([], description="a number, 0 or more")
    lam: list[Annotated[StrictFloat, Field(ge=0, le=1)]] = Field([], description="in [0, 1]")
    tau: list[Annotated[StrictFloat, Field(ge=0, le=0.99)]] = Field([], description="in [0, 0.99]")
    budgets: list[Annotated[str, BeforeValidator(_parse_schedule)]] = []
    encoder: list[Annotated[str, BeforeValidator(lambda path: str(path))]] = []
    carry: list[Literal[False, True]] = Field([], description="true or false, without quotes")
    method: list[Annotated[str, _create_choice_validator("method", FILL_METHODS)]] = []
    weight: list[Annotated[str, _create_choice_validator("weight", WEIGHTS)]] = []


def _parse_block(block: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return the validated values of each parameter, in the order of `block`."""
    if "carry" in block and "method" in block:
        raise InputError('carry = true is short for method = "flow". Keep only method.')
    lists = {}
    for key, value in block.items():
        if hint := _PARAMETER_HINTS.get(key):
            raise InputError(f"there is no parameter {key!r}. Did you mean {hint!r}?")
        # One schedule of budgets is itself a list.
        is_multiple = _is_list(value) and (key != "budgets" or all(map(_is_list, value)))
        check_choice(key, "parameter", _Block.model_fields)
        lists[key] = list(value) if is_multiple else [value]
        if not lists[key]:
            raise InputError(f"{key} has no value. Add one, or delete the line.")
    try:
        parsed = _Block(**lists)
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0])
        default = create_value_error(first["input"], key, str(_Block.model_fields[key].description))
        raise first.get("ctx", {}).get("error", default) from None
    parsed.method += ["flow" if carry else "linear" for carry in parsed.carry]
    return {name: getattr(parsed, name) for name in map(get_parameter_name, block)}


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)
