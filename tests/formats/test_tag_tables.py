"""Which tables hold tags, and the tags of each row."""

import json

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from siftlake import SiftlakeError
from siftlake.formats.annotations.tag_rules import TagRules
from siftlake.formats.paths.name_matcher import NameMatcher
from siftlake.formats.tables.label_table import read_label_table
from siftlake.formats.tables.reader import FrameTable
from siftlake.formats.tables.sample_table import read_sample_table

PATHS = [f"{number}.jpg" for number in range(60)]
MATCHER = NameMatcher(pl.DataFrame({"path": PATHS, "id": PATHS, "origin": [f"/data/{path}" for path in PATHS]}))


def read_rows(columns, rules=None, known_classes=()):
    frame = pl.DataFrame({"file": PATHS[: len(next(iter(columns.values())))]} | columns)
    table = read_sample_table(FrameTable.from_frame(frame), MATCHER)
    known_classes = {name: name for name in known_classes}
    return read_label_table(table, None, known_classes=known_classes, tag_rules=rules).rows.sort("sample_id")


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"tags": ["haze primary", "primary haze", "clear"]}, [["haze", "primary"], ["primary", "haze"], ["clear"]]),
        ({"label": ["scab rust", "scab", "rust", ""]}, [["scab", "rust"], ["scab"], ["rust"], None]),
        ({"label": ["Mass|Edema", "Mass", "(no tags)"]}, [["Mass", "Edema"], ["Mass"], []]),
        ({"labels": ["cat, hot dog", "cat", "[]"]}, [["cat", "hot dog"], ["cat"], []]),
        ({"tags": ["a;b", "none"]}, [["a", "b"], []]),
        ({"tags": ["a", "b"]}, [["a"], ["b"]]),
        ({"label": ["['glass', \"it's\"]", "[]", "['a, b']"]}, [["glass", "it's"], [], ["a, b"]]),
        ({"label": ["['a' 'b']", "('c',)", "[d, e]"]}, [["a", "b"], ["c"], ["d", "e"]]),
        ({"label": [["a", "b"], [], None]}, [["a", "b"], [], None]),
        ({"choice": ['{"choices": ["a", "b"]}', "c d"]}, [["a", "b"], ["c d"]]),
        ({"target": ["16 0", "7"]}, [["16", "0"], ["7"]]),
        ({"label": [[3, 17], [3]]}, [["3", "17"], ["3"]]),
        ({"cat": ["1", "0", "", "x"], "dog": ["1", "0", "", ""]}, [["cat", "dog"], [], None, ["cat"]]),
    ],
)
def test_tags_are_read(columns, expected):
    rows = read_rows(columns)
    assert (rows["tags"].to_list(), rows["label"].count()) == (expected, 0)


@pytest.mark.parametrize(
    "columns",
    [
        {"label": ["hot dog", "tench, Tinca tinca", "[blank]"]},
        {"label": [["a"], ["b"]]},
        {"cat": [1, 0, 0], "dog": [0, 1, 0]},
        {"label": ["cat", "dog"], "tags": ["holiday, beach", "pets"]},
        {"labels": ["joker"] + [f"{rank} of {suit}" for rank in "abcdefghijklm" for suit in "wxyz"]},
    ],
)
def test_single_classes_are_not_tags(columns):
    assert read_rows(columns)["tags"].count() == 0


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"tags": ["hot dog", "ice cream"]}, "may be one tag or several"),
        ({"label": ["10 20 30 40", "5 6 9 12"]}, "list of numbers"),
        ({"label": [[0, 1, 1], [1, 0, 0]]}, "0/1 vector"),
        ({"label": [[0.2, 0.8]]}, "list of numbers"),
        ({"tags": ['[{"x": 1}]']}, "is a structure"),
        ({"tags": [f"a|{'x' * 1001}"]}, "longer than 1,000 characters"),
    ],
)
def test_ambiguous_cells_are_refused(columns, message):
    with pytest.raises(SiftlakeError, match=message):
        read_rows(columns)


def test_options_and_known_tags_override_the_inference():
    assert read_rows({"label": ["a|b", "a"]}, TagRules("classify"))["label"].to_list() == ["a|b", "a"]
    rules = TagRules.from_options(None, "+", blank_is_empty=True)
    assert read_rows({"label": ["a b+c", ""]}, rules)["tags"].to_list() == [["a b", "c"], []]
    long_table = {"file": ["0.jpg", "0.jpg", "1.jpg"], "label": ["hot dog", "pizza", "pizza"]}
    assert read_rows(long_table, TagRules("tag"))["tags"].to_list() == [["hot dog", "pizza"], ["pizza"]]
    rules = TagRules(known_tags=frozenset({"a", "b"}))
    assert read_rows({"label": ["a", "c"]}, rules, "ab")["tags"].to_list() == [["a"], ["c"]]
    assert read_rows({"label": ["c", "d"]}, rules, "ab")["label"].to_list() == ["c", "d"]
    assert read_rows({"tags": ["a|c", "a, b", "b a"]}, rules, "ab")["tags"].to_list() == [
        ["a", "c"],
        ["a", "b"],
        ["b", "a"],
    ]


@settings(max_examples=12)
@given(st.lists(st.lists(st.text("ab |,;'\"[]\\é", min_size=1), max_size=3), min_size=1, max_size=4))
def test_serialised_lists_keep_any_name(tag_lists):
    for serialise in (json.dumps, repr):
        assert read_rows({"tags": list(map(serialise, tag_lists))})["tags"].to_list() == tag_lists
