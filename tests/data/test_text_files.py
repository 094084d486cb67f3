"""Limits on TOML files."""

import pytest

from vidinterp.data.text_files import read_toml
from vidinterp.errors import InputError


@pytest.mark.parametrize("depth", [25, 200, 5000])
@pytest.mark.parametrize("style", ["array", "inline_table", "dotted_key", "header"])
def test_read_toml_raises_when_nested_too_deeply(tmp_path, style, depth):
    key = ".".join("a" * depth)
    texts = {
        "array": "a = " + "[" * depth + "]" * depth,
        "inline_table": "a = " + "{a = " * depth + "1" + "}" * depth,
        "dotted_key": f"{key} = 1",
        "header": f"[{key}]",
    }
    (path := tmp_path / "deep.toml").write_text(texts[style])
    with pytest.raises(InputError, match=r"deep\.toml is nested too deeply"):
        read_toml(path)


@pytest.mark.parametrize("text", ["a = " + "9" * 5000, "a = 1\n" + "#\n" * 600_000], ids=len)
def test_read_toml_raises_when_value_or_file_is_too_long(tmp_path, text):
    (path := tmp_path / "long.toml").write_text(text)
    with pytest.raises(InputError, match=r"long\.toml"):
        read_toml(path)


def test_read_toml_reads_nested_blocks(tmp_path):
    (path := tmp_path / "a.toml").write_text('[[study]]\n[[study.grid]]\nbudgets = [["3%"]]')
    assert read_toml(path) == {"study": [{"grid": [{"budgets": [["3%"]]}]}]}


def test_read_toml_shows_an_invisible_character(tmp_path):
    (path := tmp_path / "a.toml").write_text("a = 1\nb =\xa02\n", encoding="utf-8")
    with pytest.raises(InputError, match=r"line 2.*'b =\\xa02'"):
        read_toml(path)
