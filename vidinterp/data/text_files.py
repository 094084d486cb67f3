"""Reading text, JSON and TOML files within size limits."""

import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vidinterp.errors import InputError
from vidinterp.utils.files import PathLike

MAX_TOML_CHARACTERS = 1_000_000
MAX_TOML_DEPTH = 20
MAX_FILE_BYTES = 2**30
MAX_LINE_LENGTH = 4096


def read_text(path: PathLike, max_characters: int = -1) -> str:
    """Return up to `max_characters` of a non-empty UTF-8 file, with newlines normalized."""
    file = Path(path).expanduser()
    encoding_message = f"{path} is not UTF-8 text. Save it as UTF-8, or as 'CSV UTF-8'."
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB. Split it.")
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(max_characters)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(encoding_message) from None
    if "\0" in text:
        raise InputError(encoding_message)
    if not re.search(r'[^\s,;"]', text):
        raise InputError(f"{path} is empty.")
    return text


def parse_json(text: str, path: PathLike) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{path} is not valid JSON: {cause}.") from None


@contextmanager
def translate_parse_errors(location: object, problem: str = "is damaged") -> Iterator[None]:
    """Convert lookup and conversion errors in the block to an InputError for `location`."""
    try:
        yield
    except InputError:
        raise
    except (AttributeError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{location} {problem} ({error!r:.200}). Get a new copy.") from None


def split_list_lines(text: str, source_name: str) -> dict[int, str]:
    """Return the stripped lines by row number from 1, without blank lines and comments."""
    lines = {}
    for row, line in enumerate(text.split("\n"), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise InputError(f"{source_name}, row {row}: over {MAX_LINE_LENGTH:,} characters long.")
        if (line := line.strip().rstrip(",;\t")) and not line.startswith(("# ", "```", "sep=")):
            lines[row] = line
    return lines


def read_toml(path: PathLike) -> dict[str, Any]:
    """Parse the file at `path`. Raises InputError if it is invalid or over a limit."""
    text = read_text(path, MAX_TOML_CHARACTERS + 1)
    if len(text) > MAX_TOML_CHARACTERS:
        raise InputError(f"{path} is over the limit of {MAX_TOML_CHARACTERS:,} characters.")
    depth_error = InputError(f"{path} is nested too deeply: the limit is {MAX_TOML_DEPTH} levels.")
    try:
        content = tomllib.loads(text)
    except RecursionError:
        raise depth_error from None
    except ValueError as error:  # An integer with too many digits is not a TOMLDecodeError.
        # The repr of the line reveals invisible characters, such as a no-break space.
        match = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(match[1]) - 1][:100] if match else ""
        location = f" in {line!r}" if line else ""
        raise InputError(f"{path} is not valid TOML: {error}{location}.") from None
    # Dotted keys nest without recursion in the parser, but not in the code that uses the result.
    values: list[Any] = [content]
    for _ in range(MAX_TOML_DEPTH + 1):
        lists = [[*value.values()] if isinstance(value, dict) else value for value in values]
        values = [item for items in lists if isinstance(items, list) for item in items]
    if values:
        raise depth_error
    return content
