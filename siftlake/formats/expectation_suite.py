"""Reads a Great Expectations suite from its JSON file."""

from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from siftlake.errors import SiftlakeError
from siftlake.formats.annotations.documents import Document, translate_parse_errors
from siftlake.formats.annotations.schema import ParsedAnnotations


class ExpectationMeta(Struct):
    query: str | None = None  # the SELECT whose rows are checked


class ExpectationConfig(Struct):
    type: str
    kwargs: dict[str, Any] = {}
    meta: ExpectationMeta | None = None
    severity: Literal["critical", "warning", "info"] = "critical"
    description: str | None = None


class Suite(Struct):
    expectations: list[ExpectationConfig]
    meta: ExpectationMeta | None = None  # the default for expectations that have none


def read_suite(path: Path) -> Suite:
    """Return the suite in the file at `path`. Raise SiftlakeError if it is malformed or empty."""
    with translate_parse_errors(path.name, "a Great Expectations suite"):
        suite = msgspec.convert(Document(path.parent, path.name, ParsedAnnotations()).read_json(), Suite)
    if not suite.expectations:
        raise SiftlakeError(f"{path.name} has no expectations, so it would check nothing.")
    return suite
