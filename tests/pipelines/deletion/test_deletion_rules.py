"""A table, a column or a directory that `delete` does not know would keep a deleted sample's data."""

import re
from dataclasses import astuple
from pathlib import Path

import polars as pl
import pytest

import siftlake
from siftlake.lake.deletion_rules import ENTRY_RULES, TABLE_RULES
from siftlake.lake.schema import SHARED_TABLES, TABLES
from siftlake.pipelines.deletion.redaction import Redactor

LAKE_PATH_PATTERN = re.compile(r"""(?:lake\.root /|store_file\(|store_content\(|get_content_path\() ?f?"(\w[\w.]*)""")


def list_columns(table):
    """Return the columns of `table`, and `column.field` for the fields of its lists of structs."""
    struct_fields = [
        f"{name}.{field.name}"
        for name, dtype in TABLES[table].items()
        if dtype == pl.List and dtype.inner == pl.Struct
        for field in dtype.inner.fields
    ]
    return {*TABLES[table], *struct_fields}


def test_every_table_has_a_rule():
    assert set(TABLE_RULES) == set(TABLES)
    assert {table for table, rule in TABLE_RULES.items() if rule.shared_key} == set(SHARED_TABLES)


@pytest.mark.parametrize("table", TABLES)
def test_a_rule_covers_the_columns_that_name_samples_or_classes(table):
    rule = TABLE_RULES[table]
    columns = list_columns(table)
    declared = {column for role in astuple(rule) if isinstance(role, tuple) for column in role}
    assert declared <= columns
    assert {"sample_id", "other_id"} & columns <= set(rule.owners)
    sensitive = {name for name in columns if re.search(r"(label|classes|content_hash|path|uri|condition)$", name)}
    assert sensitive <= {*declared, rule.shared_key}


def test_every_directory_that_the_source_writes_to_has_a_rule():
    sources = (path.read_text() for path in Path(siftlake.__file__).parent.rglob("*.py"))
    entries = {entry for source in sources for entry in LAKE_PATH_PATTERN.findall(source)}
    assert {"cache", "masks", "reports"} <= entries <= set(ENTRY_RULES)


REDACTOR = Redactor(frozenset({"jane doe", "jane", "123456", "probe"}), frozenset({"7"}), frozenset({"jane austen"}))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a/JANE DOE/jane_1.png, janet", "a/X/X_1.png, janet"),
        ("Jane Austen", "Jane Austen"),
        ('{"classes": {"7": 1, "8": 2}, "note": "7 of 8"}', '{"classes": {"X": 1, "8": 2}, "note": "7 of 8"}'),
        (
            '{"probe": 1, "architecture": "probe", "name": "probe"}',
            '{"probe": 1, "architecture": "probe", "name": "X"}',
        ),
        ("""{"where": "jane ILIKE '%jane%' OR n = 123456"}""", """{"where": "jane ILIKE '%X%' OR n = -1"}"""),
        ("[jane] is no JSON", "[X] is no JSON"),
    ],
)
def test_redaction_replaces_whole_terms_and_keeps_the_structure(text, expected):
    assert re.sub("deleted-[0-9a-f]{12}", "X", REDACTOR.redact_document(text)) == expected
