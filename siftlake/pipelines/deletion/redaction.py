"""Replacement of private terms by pseudonyms in text, JSON and SQL."""

import hashlib
import json
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS
from siftlake.pipelines.datasets.weight_store import WEIGHT_DIRECTORY_PATTERN

SQL_LITERAL = r"'(?:[^']|'')*'"
SQL_TOKEN_PATTERN = re.compile(rf"{SQL_LITERAL}|\b\d+\b")
RUN_ID_PATTERN = re.compile(r"[a-z_-]+-[0-9a-f]{10}")
# Siftlake gives these words a meaning, so they are never private.
RESERVED_WORDS = frozenset(("train", *HOLDOUT_SPLITS, "excluded", "background", "void"))
# The JSON keys whose strings Siftlake reads back, and which never describe a sample.
STRUCTURAL_KEYS = frozenset((
    "architecture", "backbone", "encoder", "inputs", "kind", "label_set", "method", "model", "policy", "split",
    "status", "strategy", "task", "verb",
))  # fmt: skip


@dataclass(frozen=True)
class Redactor:
    """Equal texts get equal pseudonyms, so keys and groups stay distinct. The salt is never stored."""

    terms: frozenset[str]  # in lower case; replaced wherever they occur as whole words
    class_names: frozenset[str]  # replaced where they are a whole value
    # In lower case. Remaining samples have them, so they stay even if they contain a term.
    retained_values: frozenset[str]
    salt: bytes = field(default_factory=lambda: secrets.token_bytes(16))

    def get_pseudonym(self, text: str) -> str:
        return f"deleted-{hashlib.sha256(self.salt + text.encode(errors='replace')).hexdigest()[:12]}"

    @cached_property
    def class_renames(self) -> dict[str, str]:
        return {name: self.get_pseudonym(name) for name in sorted(self.class_names)}

    def redact_document(self, text: str) -> str:
        """Redact the strings of `text` if it is a JSON object or array, and otherwise `text` itself."""
        return self._rewrite_document(text, self._redact_string, self.redact_condition)

    def erase_document(self, text: str) -> str:
        """Like `redact_document`, but replace every string that Siftlake does not read back."""

        def erase_string(value: str) -> str:
            return value if value.lower() in self.retained_values or not value else self.get_pseudonym(value)

        return self._rewrite_document(text, erase_string, erase_string)

    def redact_configuration(self, text: str) -> str:
        """Rename the `classes` of the JSON object `text`, and change nothing else."""
        configuration = json.loads(text)
        names = configuration.get("classes") or []
        if self.class_names.isdisjoint(names):
            return text
        return json.dumps(configuration | {"classes": [self.class_renames.get(name, name) for name in names]})

    def redact_condition(self, sql: str) -> str:
        """Replace the private literals of `sql`. No remaining sample has them, so it selects the same ones."""

        def redact_token(match: re.Match[str]) -> str:
            if not match[0].startswith("'"):
                return "-1" if match[0] in self.terms else match[0]
            parts = split_sql_literal(match[0])
            parts = [part if part.lower() in self.retained_values else self._redact_string(part) for part in parts]
            return "'" + "%".join(parts).replace("'", "''") + "'"

        return SQL_TOKEN_PATTERN.sub(redact_token, sql)

    @cached_property
    def _term_lengths(self) -> list[int]:
        return sorted(set(map(len, self.terms)), reverse=True)

    def _redact_string(self, text: str) -> str:
        """Replace the longest term at each word boundary."""
        if text in self.class_names:
            return self.class_renames[text]
        if text.lower() in self.retained_values:
            return text
        inner_boundaries = (index for index in range(1, len(text)) if not text[index - 1 : index + 1].isalnum())
        boundaries = {0, *inner_boundaries, len(text)}
        pieces = []
        position = 0
        for start in sorted(boundaries):
            ends = (start + length for length in self._term_lengths if start >= position)
            if end := next((end for end in ends if end in boundaries and text[start:end].lower() in self.terms), 0):
                pieces += [text[position:start], self.get_pseudonym(text[start:end])]
                position = end
        return "".join([*pieces, text[position:]])

    def _rewrite_document(
        self, text: str, rewrite_string: Callable[[str], str], rewrite_condition: Callable[[str], str]
    ) -> str:
        def rewrite_value(value: Any, key: str | None) -> Any:
            if isinstance(value, list):
                return [rewrite_value(element, key) for element in value]
            if isinstance(value, dict):
                # A record's keys are field names. Only a nested mapping with one type of value can have data as keys.
                has_data_keys = key is not None and len({type(element) for element in value.values()}) == 1
                return {
                    self._redact_string(name) if has_data_keys or not name.isidentifier() else name: rewrite_value(
                        element, name
                    )
                    for name, element in value.items()
                }
            if not isinstance(value, str) or key in STRUCTURAL_KEYS or _is_lake_reference(value):
                return value
            return rewrite_condition(value) if key == "where" else rewrite_string(value)

        try:
            document = json.loads(text) if text.startswith(("{", "[")) else None
        except ValueError:
            document = None
        if document is None:
            return rewrite_string(text)
        rewritten = rewrite_value(document, None)
        return text if rewritten == document else json.dumps(rewritten)


def split_sql_literal(literal: str) -> list[str]:
    """Return the text of a quoted SQL string, split at the wildcards of LIKE."""
    return literal[1:-1].replace("''", "'").split("%")


def _is_lake_reference(value: str) -> bool:
    return bool(RUN_ID_PATTERN.fullmatch(value) or WEIGHT_DIRECTORY_PATTERN.fullmatch(value))
