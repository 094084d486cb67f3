"""Parsing a file of class names: lines, a table, JSON, YAML or a Python literal."""

import ast
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from vidinterp.data.tables import find_table_header, normalize_header, read_table
from vidinterp.data.text_files import parse_json, read_text, split_list_lines
from vidinterp.errors import InputError
from vidinterp.utils.files import PathLike

TITLE_HINT = "If it is a title, delete it. If it is a class, put the header 'name' above it."
# In order of preference. Beside another name column, `category` is the class's group.
_NAME_KEYS = (
    *("name", "classname", "labelname", "actionname", "label", "class", "action"),
    *("names", "classes", "labels", "classnames", "key", "activity", "verb", "tag", "category"),
)
_KEYS_THAT_MAY_BE_CLASSES = {"key", "activity", "verb", "tag"}
_INDEX_KEYS = ("index", "id", "idx", "classid", "labelid", "classindex", "number")
_CONTAINER_KEYS = ("id2label", "names", "classes", "labels", "class_names")
_NUMBER_FIRST = re.compile(r"(?P<number>\d{1,9})[.:)]?[\s,;]+(?P<name>.+)")
_NUMBER_LAST = re.compile(r"(?P<name>.+?)\s*[\t,;:=]\s*(?P<number>\d{1,9})")
_NUMBER_AFTER_SPACE = re.compile(r"(?P<name>.*\S)\s+(?P<number>\d{1,9})")
_BULLET = re.compile(r"^[-*+•–·]\s+")
_PYTHON_LITERAL = re.compile(
    r"(?m)\A(?:\s*#.*\n)*\s*(?:\w+(?::.*?)? *= *)?[\[({]\s*(?:['\"#]|\d+:)"
)
_YAML_CONTAINER = re.compile(rf"(?m)^(?:{'|'.join(_CONTAINER_KEYS)}):(?: *[\[{{]|.*\n(?: +\S|- ))")
_TITLE_MARKER = re.compile(
    r"(?i)\b(classes|labels|actions|activities|categories|dataset|list of|(class|label) list)\b"
    r"|^(index|id)$|^(#|//|[=*_-]{2})|:$"
)
_MAX_LITERAL_LENGTH = 1_000_000
_LITERAL_ERRORS = (SyntaxError, TypeError, ValueError, RecursionError, MemoryError, yaml.YAMLError)


def is_json(text: str, path: PathLike) -> bool:
    return str(path).lower().endswith(".json") or bool(re.match(r'\s*(\{|\[\s*["\[\]{])', text))


def read_class_file(path: PathLike) -> tuple[list[str], bool]:
    """Return the class names in `path` in index order, and whether the first may be a title."""
    text = read_text(path)
    if (content := _parse_structured(text, path)) is not None:
        return _extract_names(content, path), False
    header = find_table_header(path, [*_NAME_KEYS, *_INDEX_KEYS])
    is_one_row = "\n" not in text.strip() and len(text) < 50_000
    lines = {} if is_one_row else split_list_lines(text, str(path))
    # A single word such as "action" is a header only at the top: further down it may be a class.
    is_at_top = len(header.keys) > 1 or header.line not in lines
    name_keys = header.keys.intersection(_NAME_KEYS)
    if is_one_row or len(header.keys) == 1:
        name_keys -= _KEYS_THAT_MAY_BE_CLASSES
    if is_at_top and name_keys:
        if header.keys == {"action"}:
            raise InputError(f"{path}: 'action' may be a class or a header. Use the header 'name'.")
        return _read_class_table(path), False
    if is_one_row:
        names = [_unquote(cell) for cell in header.cells if cell.strip()]
        if [":" in name for name in names[:2]] == [True, False]:  # "Sports: archery, bowling"
            raise InputError(f"{path}: the start of {names[0]!r} may be a title. Delete the title.")
        return names, False
    lines = {row: line for row, line in lines.items() if line.strip('-=_*" ')}
    if names := _parse_bullets(lines, text, path) or _parse_numbered_lines([*lines.values()], path):
        return names, False
    return _parse_bare_names({row: _unquote(line) for row, line in lines.items()}, path), True


def _parse_structured(text: str, path: PathLike) -> Any:
    """Return the content of JSON, YAML or a Python literal, or None for any other text."""
    is_yaml = str(path).lower().endswith((".yaml", ".yml")) or _YAML_CONTAINER.search(text)
    is_python = not str(path).lower().endswith(".json") and _PYTHON_LITERAL.match(text)
    if is_json(text, path):
        try:
            return parse_json(text, path)
        except InputError:
            if not is_python:
                raise
    if not (is_python or is_yaml):
        return None
    if len(text) > _MAX_LITERAL_LENGTH:
        raise InputError(f"{path} has over {_MAX_LITERAL_LENGTH:,} characters. Save it as JSON.")
    try:
        if is_python:
            (statement,) = ast.parse(text.strip()).body
            return ast.literal_eval(statement.value)  # type: ignore[attr-defined]
        return yaml.load(text, yaml.BaseLoader)  # Scalars stay strings: "no" is a name.
    except _LITERAL_ERRORS as error:
        syntax = "valid JSON or one Python literal" if is_python else "valid YAML"
        raise InputError(f"{path} is not {syntax}: {error!s:.200}.") from None


def _extract_names(content: Any, path: PathLike) -> list[str]:
    """Return the names in a parsed list, or in a mapping between names and indices."""
    if isinstance(content, dict):
        nested = (content.get(key) for key in _CONTAINER_KEYS)
        content = next((value for value in nested if isinstance(value, list | dict)), content)
    if isinstance(content, list | tuple):
        # Diving-48 gives each name as a list of its parts.
        names = [item if isinstance(item, list) else [item] for item in content]
        if all(isinstance(part, str) for parts in names for part in parts):
            return [" ".join(parts).strip() for parts in names]
    elif isinstance(content, dict):
        for indices, texts in ((content, content.values()), (content.values(), content)):
            if all(map(_is_index, indices)) and all(isinstance(text, str) for text in texts):
                return _sort_by_index([*map(int, indices)], [*map(_unquote, texts)], path)
    raise InputError(f"{path} must hold a list of names, or a mapping between names and numbers.")


def _is_index(value: object) -> bool:
    return isinstance(value, str | int) and bool(re.fullmatch(r"\d{1,9}", str(value)))


def _read_class_table(path: PathLike) -> list[str]:
    """Read a table. A name column that holds integers, such as `label`, is the index."""
    table = read_table(path, aliases=dict.fromkeys((*_NAME_KEYS, *_INDEX_KEYS), ()))
    keys = [key for key in _NAME_KEYS if key in table]
    integer_keys = [key for key in keys if table[key].dropna().map(_is_index).all()]
    name_key = next((key for key in keys if key not in integer_keys), keys[0])
    index_keys = [key for key in _INDEX_KEYS if key in table]
    index_keys += [key for key in integer_keys if key != name_key and table[key].is_unique]
    table = read_table(path, required=[name_key], integer=index_keys[:1])
    names = table[name_key].tolist()
    return _sort_by_index(table[index_keys[0]].tolist(), names, path) if index_keys else names


def _parse_bullets(lines: dict[int, str], text: str, path: PathLike) -> list[str]:
    """Return the items of a bullet list, without the title above it. Empty if there is none."""
    items = {row: _BULLET.sub("", line) for row, line in lines.items() if _BULLET.match(line)}
    if not items:
        return []
    raw_lines, first_row = text.split("\n"), min(items)
    indents = {row: len(raw_lines[row - 1]) - len(raw_lines[row - 1].lstrip()) for row in items}
    for row, line in lines.items():
        if row > first_row and indents.get(row) != indents[first_row]:
            problem = f"{line!r} is not an item of the bullet list above it"
            raise InputError(f"{path}, row {row}: {problem}. List only class names, at one level.")
    return [_unquote(item) for item in items.values()]


def _parse_numbered_lines(lines: list[str], path: PathLike) -> list[str]:
    """Return the names in "number name" or "name number" lines. Empty if they are not numbered."""
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST, _NUMBER_AFTER_SPACE):
        matches = [match for line in lines if (match := pattern.fullmatch(line))]
        title_count = len(lines) - len(matches)
        if len(matches) <= 1 + title_count or any(map(pattern.fullmatch, lines[:title_count])):
            continue
        indices = [int(match["number"]) for match in matches]
        names = [_unquote(match["name"]) for match in matches]
        if pattern is _NUMBER_AFTER_SPACE and (len(set(names)) < len(names) or min(indices) > 1):
            continue  # The numbers are part of the names: "kata 1", "kata 2", "Apollo 13".
        # A title such as "Kinetics 400" or "3 classes" has the number that follows the last index.
        is_count = indices == [len(names) - 1, *range(len(names) - 1)]
        if is_count and (len(names) > 4 or _TITLE_MARKER.search(names[0])):
            raise InputError(f"{path}: {matches[0][0]!r} may be a title. {TITLE_HINT}")
        return _sort_by_index(indices, names, path)
    return []


def _parse_bare_names(lines: dict[int, str], path: PathLike) -> list[str]:
    """Return one name for each line, or raise if the layout marks the first line as a title."""
    rows, names = list(lines), list(lines.values())
    if not names:
        return names
    if all(re.search(r"\t|[,;]\S", name) for name in names):
        raise InputError(f"{path} has several columns. Name the column of classes 'name'.")
    gaps = [i for i, (above, below) in enumerate(pairwise(rows), 1) if below > above + 1]
    is_separated = len(gaps) == 1 and gaps[0] <= min(2, len(names) - 2)
    has_header = bool(names[1:]) and normalize_header(names[1]) in ("name", "label", "class")
    is_above_row = len(names) == 2 and names[1].count(",") > 1
    is_file_name = normalize_header(names[0]) == normalize_header(Path(path).stem)
    if is_separated or has_header or is_above_row or is_file_name or _TITLE_MARKER.search(names[0]):
        raise InputError(f"{path}, row {rows[0]}: {names[0]!r} may be a title. {TITLE_HINT}")
    return names


def _unquote(name: str) -> str:
    match = re.fullmatch(r"""(["'])(.*)\1""", name.strip())
    return match[2].replace(match[1] * 2, match[1]) if match else name.strip()


def _sort_by_index(indices: list[int], names: list[str], path: PathLike) -> list[str]:
    first = min(1, *indices) if indices else 0
    if missing := set(range(first, first + len(indices))) - set(indices):
        raise InputError(
            f"{path} has no class with the number {min(missing)}. Number the classes with no gaps "
            "or repeats, or list the names alone under the header 'name'."
        )
    return [name for _, name in sorted(zip(indices, names, strict=True))]
