"""The terms that describe only deleted samples, and their redaction in the rows that remain.

A term is an id or a hash, a path or one of its components, a metadata value or a class name. Only the terms that some
remaining text could quote are kept in memory, so the cost does not depend on the product of the two.
"""

from collections.abc import Callable, Collection, Iterator

import polars as pl

from siftlake.lake.schema import TABLES
from siftlake.pipelines.deletion.redaction import RESERVED_WORDS, SQL_LITERAL, Redactor, split_sql_literal
from siftlake.pipelines.deletion.table_rewrite import TableRewrite, merge_values

JSON_STRING = r'"(?:[^"\\]|\\.)*"\s*:?'  # a key includes its colon
WORD = r"[\p{L}\p{N}]+"
MIN_TERM_LENGTH = 3
MIN_NUMBER_LENGTH = 5  # a shorter number identifies nobody, and occurs everywhere
# Conditions compare with the values of these columns, which therefore count as values of the remaining samples.
ENUMERATED_COLUMNS = ("action", "annotator", "dataset", "kind", "label_set", "source", "status", "task")


def find_private_classes(
    rewrites: Collection[TableRewrite], class_maps: TableRewrite, deletes_dataset: bool
) -> set[str]:
    """Return the class names that only deleted samples have, under their stored names and their later ones."""
    deleted, remaining = (
        set(
            merge_values(batch for table in rewrites for batch in table.iterate_values(table.rule.labels, deleted=side))
        )
        for side in (True, False)
    )
    renames = pl.concat(class_maps.collect_rows(["label", "becomes"], deleted=side) for side in (True, False)).rows()
    for names in (deleted, remaining):
        names.update([new_name for name, new_name in renames if name in names and new_name])
    if deletes_dataset:  # its own class lists are deleted, and the others belong to other data sets
        remaining |= set(_collect_class_names(rewrites))
    return {name for name in deleted - remaining if name.lower() not in RESERVED_WORDS}


def redact_remaining_rows(
    rewrites: Collection[TableRewrite], private_keys: pl.Series, private_classes: set[str], where: str | None
) -> Redactor:
    """Add the edits that remove the private terms from the remaining rows of `rewrites`, and return their Redactor.

    `private_keys` are the deleted ids and hashes. The literals of `where` are candidates for terms too.
    """
    texts = merge_values(
        batch
        for table in rewrites
        for batch in table.iterate_values(
            (*table.rule.free_text, *table.rule.conditions, *table.rule.configurations), deleted=False
        )
    )
    quoted = _extract_strings(texts, with_keys=True)
    quoted_values = quoted["value"].str.to_lowercase()
    redactor = _build_redactor(rewrites, quoted_values.unique(), private_keys, private_classes, where)
    has_term = quoted["value"].is_in(list(private_classes))
    if redactor.terms:
        has_term |= quoted_values.str.contains_any(list(redactor.terms))
    affected_texts = quoted["text"].filter(has_term).unique()
    for table in rewrites:
        _edit_texts(table, redactor, affected_texts)
        if private_classes:
            _rename_classes(table, redactor.class_renames)
    return redactor


def _build_redactor(
    rewrites: Collection[TableRewrite],
    quoted_values: pl.Series,
    private_keys: pl.Series,
    private_classes: set[str],
    where: str | None,
) -> Redactor:
    vocabulary = quoted_values.str.extract_all(WORD).explode().unique().implode()
    fragments = _list_literal_fragments(merge_values([quoted_values, pl.Series([(where or "").lower()])]))
    class_terms = pl.Series(list(private_classes), dtype=pl.String).str.to_lowercase()

    def select_quotable(values: pl.Series) -> pl.Series:
        words = values.str.extract_all(WORD)
        return values.filter(words.list.eval(pl.element().is_in(vocabulary)).list.all())

    def find_fragments(values: pl.Series) -> set[str]:
        return (
            set(values.str.extract_many(fragments, overlapping=True).explode().drop_nulls().unique())
            if fragments
            else set()
        )

    candidates = set(class_terms)
    private_fragments = find_fragments(class_terms)
    for values in _iterate_identifiers(rewrites, deleted=True):
        candidates.update(select_quotable(values))
        private_fragments |= find_fragments(values)

    relevant_values = merge_values([quoted_values, pl.Series([*candidates, *fragments], dtype=pl.String)]).implode()
    retained_values = set(RESERVED_WORDS)
    for values in _iterate_remaining_values(rewrites, private_classes):
        retained_values.update(values.filter(values.is_in(relevant_values)))
        private_fragments -= find_fragments(values)
    terms = set(filter(_is_distinctive, (candidates | private_fragments) - retained_values))
    terms.update(private_keys.filter(private_keys.is_in(vocabulary)))
    return Redactor(frozenset(terms), frozenset(private_classes), frozenset(retained_values))


def _is_distinctive(term: str) -> bool:
    has_letter = any(character.isalpha() for character in term)
    return len(term.encode()) >= (MIN_TERM_LENGTH if has_letter else MIN_NUMBER_LENGTH)


def _list_literal_fragments(texts: pl.Series) -> list[str]:
    """Return the parts of the quoted strings in `texts`. A condition can name a person by part of a value."""
    literals = texts.str.extract_all(SQL_LITERAL).explode().drop_nulls().unique()
    return sorted({part for literal in literals for part in split_sql_literal(literal) if _is_distinctive(part)})


def _extract_strings(texts: pl.Series, with_keys: bool) -> pl.DataFrame:
    """Return each `text` with a `value` for itself and for every string in it if it is JSON."""
    rows = texts.to_frame("text")
    literal = pl.col("value")
    strings = (
        rows.filter(pl.col("text").str.contains(r"^[\[{]"))
        .with_columns(value=pl.col("text").str.extract_all(JSON_STRING))
        .explode("value")
        .filter(pl.lit(with_keys) | ~literal.str.ends_with(":"))
        .with_columns(literal.str.strip_chars_end(": ").str.json_path_match("$"))
    )
    return pl.concat([rows.with_columns(value="text"), strings]).drop_nulls()


def _iterate_identifiers(rewrites: Collection[TableRewrite], *, deleted: bool) -> Iterator[pl.Series]:
    """Yield the identifiers in lower case, with their long numbers, path components and file name stems."""
    for table in rewrites:
        for texts in table.iterate_values(table.rule.identifiers, deleted=deleted):
            values = _extract_strings(texts, with_keys=not deleted)["value"].str.to_lowercase()
            numbers = values.str.extract_all(rf"\d{{{MIN_NUMBER_LENGTH},}}").explode()
            components = values.str.split("/").explode().unique()
            stems = components.str.replace(r"\.\w{1,5}$", "")
            yield merge_values([values, numbers, components, stems]).drop_nulls()


def _iterate_remaining_values(rewrites: Collection[TableRewrite], private_classes: set[str]) -> Iterator[pl.Series]:
    yield from _iterate_identifiers(rewrites, deleted=False)
    class_names = _collect_class_names(rewrites)
    yield class_names.filter(~class_names.is_in(list(private_classes))).str.to_lowercase()
    yield merge_values(
        batch
        for table in rewrites
        if not table.rule.outlives_dataset
        for batch in table.iterate_values(TABLES[table.table].keys() & ENUMERATED_COLUMNS, deleted=False)
    ).str.to_lowercase()


def _collect_class_names(rewrites: Collection[TableRewrite]) -> pl.Series:
    return merge_values(
        batch
        for table in rewrites
        for batch in table.iterate_values((*table.rule.labels, *table.rule.classes), deleted=False)
    )


def _edit_texts(table: TableRewrite, redactor: Redactor, affected_texts: pl.Series) -> None:
    rule = table.rule
    redactions: dict[str, Callable[[str], str]] = {
        **dict.fromkeys(rule.free_text, redactor.redact_document),
        **dict.fromkeys(rule.conditions, redactor.redact_condition),
        **dict.fromkeys(rule.configurations, redactor.redact_configuration),
    }
    for column, redact in redactions.items():
        texts = merge_values(table.iterate_values([column], deleted=False))
        pairs = ((text, redact(text)) for text in texts.filter(texts.is_in(affected_texts.implode())))
        if not (replacements := {text: redacted for text, redacted in pairs if redacted != text}):
            continue
        if rule.drops_redacted_rows:
            table.delete_rows(pl.col(column).is_in(list(replacements)))
        else:
            table.edits[column] = pl.col(column).replace(replacements)


def _rename_classes(table: TableRewrite, renames: dict[str, str]) -> None:
    for column in table.rule.classes:
        name, _, field_name = column.partition(".")
        if field_name:
            renamed_entry = pl.element().struct.with_fields(pl.field(field_name).replace(renames))
            table.edits[name] = pl.col(name).list.eval(renamed_entry)
        elif TABLES[table.table][name] == pl.List:
            table.edits[name] = pl.col(name).list.eval(pl.element().replace(renames))
        else:
            table.edits[name] = pl.col(name).replace(renames)
