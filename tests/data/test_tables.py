import csv
import io
import re
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from vidinterp.data import columns, tables
from vidinterp.data.tables import format_csv, read_table, write_table
from vidinterp.errors import InputError

CLEAN = "video,frame,top_score\n00123,1,0.5\nNA,20,1250.25\nçà 日本,3000,-0.001\n"
EXPECTED = {
    "video": ["00123", "NA", "çà 日本"],
    "frame": [1, 20, 3000],
    "top_score": [0.5, 1250.25, -0.001],
}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": EUROPEAN,
    "tabs and decimal commas": EUROPEAN.replace(";", "\t"),
    "quoted decimal commas": '"' + EUROPEAN.strip().replace(";", '","').replace("\n", '"\n"') + '"',
    "thousands": CLEAN.replace("3000", '"3,000"').replace("1250", '"1,250').replace(".25", '.25"'),
    "european thousands": EUROPEAN.replace("3000", "3.000").replace("1250", "1.250"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac lines": CLEAN.replace("\n", "\r"),
    "header spelling": CLEAN.replace("video,frame,top_score", " Video ,FRAME,Top Score"),
    "padding": CLEAN.replace(",", " ,  "),
    "quotes": '"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "padded quotes": CLEAN.replace(",20,", ', "20",'),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "title": "Scores, by video, frame, and more, for May\n\n" + CLEAN,
    "title of two lines": '"Video\nscores",,\n' + CLEAN,
    "sep line": "sep=;\n" + EUROPEAN,
    "trailing commas": CLEAN.replace("\n", ",,\n").replace(",,", "", 1),
    "index column": pd.DataFrame(EXPECTED).to_csv(),
    "joined files": CLEAN.replace("NA,", "video,frame,top_score\nNA,"),
    "integers with points": CLEAN.replace(",20,", ",20.0,"),
}


def read_content(directory, content):
    path = directory / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, required=["video", "frame"], numeric=["top_score"], integer=["frame"])


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_read_table_parses_every_variant(tmp_path, variant):
    table = read_content(tmp_path, VARIANTS[variant])
    assert table.to_dict("list") == EXPECTED
    assert table["frame"].dtype == np.int64


@pytest.mark.parametrize("last", ["b,2", '"b",2', "b,2,"])
def test_read_table_indexes_by_file_row(tmp_path, last):
    assert list(read_content(tmp_path, f"Title\n\nvideo,frame\na,1\n\n{last}\n").index) == [4, 6]


def test_read_table_keeps_other_columns_as_text(tmp_path):
    table = read_content(tmp_path, "video,frame,Camera ID\na,1,007\nb,2\n")
    assert table["Camera ID"].fillna("missing").tolist() == ["007", "missing"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("video,frame\ncafé,1\n".encode("cp1252"), "not UTF-8"),
        ("video,frame\na,1\n".encode("utf-16"), "not UTF-8"),
        ("video,frame\na,1\n".encode("utf-16-le"), "not UTF-8"),
        (" \n,,\n", "is empty"),
        ("video,time\na,1\n", "no column 'frame'.*'video, time'"),
        ("video,frame,Frame\na,1,2\n", "two columns named 'frame'"),
        ("Title\nvideo,frame\na,1\nb,\n", "row 4: frame has no value"),
        (
            "video,frame\na,1.5\nb,2.5\n",
            r"row 2 \(and 1 more\): frame is 1.5, but must be an integer",
        ),
        ("video,frame\na,inf\n", "row 2: frame is inf"),
        ("video,frame\na,1e30\n", "row 2: frame is 1e.30"),
        ("video,frame\na,1\nb,#REF!\n", "row 3: frame is '#REF!', but must be a number"),
        ("video;frame;top_score\na;1;1,234\n", "row 2: top_score is '1,234', which may have"),
        ("video;frame;top_score\na;1;0,5\nb;1;0.5\nc;1;1.234\n", "row 4: top_score is '1.234'"),
        ("video;frame\na;950\nb;1.000\n", "row 3: frame is '1.000', which may have"),
        ("video,frame\na,\uff11\n", "row 2: frame is '\uff11', but must be a number"),
        ('video,frame,note\na,1,"open\nb,2,x\n', "row 2: a quote is never closed"),
        pytest.param('video,frame\n"a,1\n' + "b,2\n" * 50_000, "row 2: a quote", id="long quote"),
        pytest.param("video" + "," * 999 + "\n" * 10**6, "100,000,000 cells", id="cells"),
        ("video,frame,top_score\na,1,0,5\n", "row 2: more cells than the header"),
        ("Title\nvideo,frame\na,1\nb,1,2,3,4,5,6,7\n", "row 4: more cells than the header"),
        ('Title\nvideo,frame\na,1\n"b,2\nc,3\n', "row 4: a quote is never closed"),
    ],
)
def test_read_table_reports_invalid_or_ambiguous_content(tmp_path, content, message):
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        read_content(tmp_path, content)


def test_read_table_rejects_missing_or_oversized_file(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"Cannot read .*absent\.csv"):
        read_table(tmp_path / "absent.csv")
    monkeypatch.setattr("vidinterp.data.text_files.MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="over the limit"):
        read_content(tmp_path, CLEAN)


def test_read_table_does_not_modify_dataframe():
    source = pd.DataFrame({"Video": [7, 8], "frame": [1.0, 2.0], "label": [3, None], "n": 1})
    original = source.copy()
    table = read_table(source, required=["video"], integer=["frame"])
    expected = {"video": ["7", "8"], "frame": [1, 2], "label": ["3", "-"], "n": [1, 1]}
    assert table.fillna("-").to_dict("list") == expected
    pd.testing.assert_frame_equal(source, original)
    indexed = table.set_index("video")
    assert read_table(indexed, required=["video"])["video"].tolist() == ["7", "8"]


cell_texts = st.text("'=+-@\t\n\r \u00a0,;\"a1.é", min_size=1, max_size=5)


@pytest.mark.slow
@settings(max_examples=20)
@given(st.lists(st.tuples(cell_texts, st.floats(allow_nan=False)), min_size=1, max_size=30))
@example(
    rows=[("\u00a0", 0.0), ("a\u3000", 1.0), ('a;"=1', 2.0), ("a\t'-\n@", 3.0), ("\uff1d1", 4.0)]
)
def test_write_table_escapes_formulas_and_round_trips(tmp_path_factory, rows):
    table = pd.DataFrame(rows, columns=["video", "=score"])
    cells = list(csv.reader(io.StringIO(format_csv(table), newline="")))
    assert len(cells) == len(rows) + 1
    assert not any(text[0] in "=+-@\t\r" for text in [cells[0][1], *(row[0] for row in cells)])
    # A spreadsheet may split the cells elsewhere than at commas.
    assert not re.search('[;\t\n][" ]*[-=+@\uff1d]', format_csv(table[["video"]]))
    path = tmp_path_factory.getbasetemp() / "written.csv"
    write_table(table, path)
    restored = read_table(path, numeric=["=score"])
    # Line breaks of every kind are read as newlines.
    expected = [(text.replace("\r\n", "\n").replace("\r", "\n"), number) for text, number in rows]
    assert list(restored.itertuples(index=False, name=None)) == expected


def read_or_get_error(path, **options):
    """Return the table's columns, index and values, or the error message."""
    try:
        table = read_table(path, **options)
    except InputError as error:
        return str(error)
    return repr(table.to_dict("split"))  # repr, because NaN differs from itself


def read_with_slow_paths(path, **options):
    with (
        patch.object(tables, "_split_cells_with_arrow", side_effect=pa.ArrowInvalid),
        patch.object(columns, "_parse_numbers", columns._parse_formatted_numbers),
    ):
        return read_or_get_error(path, **options)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_fast_and_slow_paths_agree_on_variants(tmp_path, variant):
    (path := tmp_path / "table.csv").write_bytes(VARIANTS[variant].encode())
    options = {"numeric": ["top_score"], "integer": ["frame"]}
    assert read_or_get_error(path, **options) == read_with_slow_paths(path, **options)


number_texts = st.one_of(
    st.floats().map(repr),
    st.from_regex(r"[-+]?[0-9]{1,4}([.,][0-9]{1,4})?", fullmatch=True),
    st.sampled_from(["", "NA", "-nan", "Infinity", "1e3", ".5", "5.", "0x10", "1_0", "1 000"]),
)


@pytest.mark.slow
@given(
    st.lists(st.tuples(cell_texts, number_texts), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
@example(rows=[(" '=a", "1")], delimiter=",", quoting=csv.QUOTE_MINIMAL)
def test_fast_and_slow_paths_agree_on_random_tables(tmp_path_factory, rows, delimiter, quoting):
    path = tmp_path_factory.getbasetemp() / "random.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(
            [("video", "score"), *rows]
        )
    assert read_or_get_error(path, numeric=["score"]) == read_with_slow_paths(
        path, numeric=["score"]
    )


def test_plain_table_takes_fast_paths(tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "_parse_formatted_numbers", pytest.fail)
    monkeypatch.setattr(tables.io, "TextIOWrapper", pytest.fail)
    assert read_content(tmp_path, CLEAN).to_dict("list") == EXPECTED
