import csv
import json

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from siftlake import SiftlakeError
from siftlake.formats.paths.name_matcher import NameMatcher
from siftlake.formats.tables.csv_escaping import format_safe_csv, unescape_cells
from siftlake.formats.tables.label_table import read_label_table
from siftlake.formats.tables.sample_table import read_sample_table
from tests.support.basics import write_file

PATHS = ["day1/a.jpg", "day1/b.jpg", "day2/a.jpg", "day2/café.jpg"]
TABLE_ROWS = [
    ["file", "label", "site"],
    ["day1/a.jpg", "007", "n"],
    ["day1/b.jpg", "NA", "s"],
    ["day2/café.jpg", "a,b", ""],
]
EXPECTED_ROWS = [
    ("day1/a.jpg", "007", {"site": "n"}),
    ("day1/b.jpg", "NA", {"site": "s"}),
    ("day2/café.jpg", "a,b", {}),
]


def create_matcher(paths=PATHS, source="/data/photos"):
    ids = [f"id:{path}" for path in paths]
    origins = [f"{source}/{path}" for path in paths]
    return NameMatcher(pl.DataFrame({"id": ids, "path": paths, "origin": origins}))


def read_table(path, column=None):
    return read_label_table(read_sample_table(path, create_matcher(), label_column=column), column)


def read_rows(path, column=None):
    table = read_table(path, column)
    rows = table.rows.select("sample_id", "label", "meta").rows()
    return [(sample_id.removeprefix("id:"), label, json.loads(meta)) for sample_id, label, meta in rows]


def write_csv(path, rows, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_xlsx(path, sheets):
    with xlsxwriter.Workbook(path) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                sheet.write_row(row_index, 0, row)
    return path


@given(
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    line_terminator=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title_rows=st.sampled_from([[], [["Labels, March"]], [["Export", "", ""], []], [["Made by", "Ada"], ["", "", ""]]]),
    path_separator=st.sampled_from("/\\"),
    root=st.sampled_from(["", "./", "photos/", "C:/Users/ada/scans/"]),
    padding=st.sampled_from(["", " "]),
    column_order=st.permutations(range(3)),
)
def test_every_csv_dialect_gives_the_same_rows(
    tmp_path_factory,
    delimiter,
    encoding,
    line_terminator,
    quoting,
    title_rows,
    path_separator,
    root,
    padding,
    column_order,
):
    body = [
        [(root + name).replace("/", path_separator) + padding, label + padding, site]
        for name, label, site in TABLE_ROWS[1:]
    ]
    rows = [[row[index] for index in column_order] for row in [TABLE_ROWS[0], *body]]
    path = tmp_path_factory.mktemp("t") / "t.csv"
    write_csv(
        path,
        [*title_rows, *rows[:2], [], *rows[2:], ["", "", ""]],
        encoding,
        delimiter=delimiter,
        lineterminator=line_terminator,
        quoting=quoting,
    )
    assert read_rows(path) == EXPECTED_ROWS


def test_xlsx_and_parquet_give_the_same_rows_and_digest_as_csv(tmp_path):
    workbook = write_xlsx(tmp_path / "t.xlsx", {"Notes": [["read me"]], "Labels": [["Title"], [], *TABLE_ROWS]})
    pl.DataFrame(TABLE_ROWS[1:], schema=TABLE_ROWS[0], orient="row").write_parquet(tmp_path / "t.parquet")
    paths = [workbook, tmp_path / "t.parquet", write_csv(tmp_path / "t.tsv", TABLE_ROWS, delimiter="\t")]
    assert [read_rows(path) for path in paths] == [EXPECTED_ROWS] * 3
    assert len({read_table(path).digest for path in paths}) == 1


def test_integer_labels_have_no_decimal_point(tmp_path):
    pl.DataFrame({"file": ["b.jpg", "café.jpg"], "label": [3.0, float("nan")]}).write_parquet(tmp_path / "t.parquet")
    workbook = write_xlsx(tmp_path / "t.xlsx", {"Sheet": [["file", "label"], ["b.jpg", 3], ["café.jpg"]]})
    assert (
        read_rows(tmp_path / "t.parquet")
        == read_rows(workbook)
        == [("day1/b.jpg", "3", {}), ("day2/café.jpg", None, {})]
    )


@pytest.mark.parametrize(
    "text", ["b.jpg,cat\n", "Bild,Klasse\nb.jpg,cat\n", ",file,label\n0,b.jpg,cat\n", "sep=;\nfile;label\nb.jpg;cat"]
)
def test_the_header_may_be_missing_non_english_or_have_an_index_column(tmp_path, text):
    assert read_rows(write_file(tmp_path / "t.csv", text)) == [("day1/b.jpg", "cat", {})]


def test_an_unmatched_first_row_is_not_parsed_as_the_header(tmp_path):
    table = read_table(write_file(tmp_path / "t.csv", "gone.jpg,dog\nb.jpg,cat\n"))
    assert (table.rows["label"].to_list(), [problem.name for problem in table.problems]) == (["cat"], ["gone.jpg"])


def test_ambiguous_unmatched_and_conflicting_rows_are_reported(tmp_path):
    text = "file,label\na.jpg,cat\nz.jpg,cat\nb.jpg,cat\nday1/b.jpg,dog\nday2/café.jpg,Cat\ncafé,cat \n"
    table = read_table(write_file(tmp_path / "t.csv", text))
    assert table.rows["sample_id"].to_list() == ["id:day2/café.jpg"]
    assert [(problem.row, problem.reason) for problem in table.problems] == [
        (2, "matches 2 samples"),
        (3, "matches no sample"),
        (4, "its sample has another label in another row"),
        (5, "its sample has another label in another row"),
    ]


@pytest.mark.parametrize(
    ("content", "column", "message"),
    [
        (bytes(range(32)) * 9, None, "not a text file"),
        ("", None, "No row"),
        ("file,label\nz.jpg,cat\n", None, "such as 'day1/a.jpg'"),
        ("file\nb.jpg\n", None, "two columns"),
        ("file,x,y\nb.jpg,1,2\n", None, "--column with one of 'x', 'y'"),
        ("file,label,label\nb.jpg,1,2\n", None, "--column"),
        ("file,label\nb.jpg,cat\n", "kind", "no single column 'kind'"),
        ("file,label\nb.jpg,cat,big\n", None, "row 2 has more cells"),
        ('file,label\nb.jpg,"cat\ncafé.jpg,dog\n', None, "quotation marks"),
    ],
)
def test_the_error_for_an_invalid_table_states_the_cause(tmp_path, content, column, message):
    with pytest.raises(SiftlakeError, match=message):
        read_rows(write_file(tmp_path / "t.csv", content), column)


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.pdf"])
def test_the_error_for_a_corrupt_or_unsupported_file_includes_its_name(tmp_path, name):
    with pytest.raises(SiftlakeError, match=name):
        read_rows(write_file(tmp_path / name, "file,label\nb.jpg,cat\n"))


@pytest.mark.parametrize(
    "name", ["id:day1/b.jpg", "b.jpg", "B.JPG", "b", "day1\\b.jpg", "/data/photos/day1/b.jpg", "D:\\x\\day1\\b.jpg"]
)
def test_a_sample_matches_by_id_file_name_or_path(name):
    assert create_matcher().match([name]) == [["id:day1/b.jpg"]]


def test_a_path_in_another_directory_does_not_match():
    assert create_matcher().match(["day3/b.jpg", "b.png", "cafe\u0301.jpg"]) == [[], [], ["id:day2/café.jpg"]]
    single_day_matcher = create_matcher(["a.jpg", "b.jpg"], "/data/day1")
    assert single_day_matcher.match(["day2/a.jpg", "day1/b.jpg"]) == [[], ["id:b.jpg"]]


@given(st.text("'=+-@\t1a.", min_size=1, max_size=5))
def test_escaped_csv_cells_are_never_formulas_and_round_trip(text):
    header, cell = (row[0] for row in csv.reader(format_safe_csv(pl.DataFrame({text: [text]})).splitlines()))
    assert header == cell
    assert pl.select(unescape_cells(pl.lit(cell))).item() == text
    assert cell[0] not in "=@\t"
    assert cell[0] not in "+-" or set(cell[1:]) <= set("1.")
