"""A directory whose annotations are being read. An unreadable file is recorded, and reading continues."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from siftlake.errors import SiftlakeError
from siftlake.formats.annotations.documents import Document, translate_parse_errors
from siftlake.formats.annotations.schema import ParsedAnnotations
from siftlake.formats.paths.listing import FileListing

CLASS_LIST_PATTERN = re.compile(r"(?i)(^|/)(classes\.txt|[^/]*\.names|_darknet\.labels)$")  # one class name per line


@dataclass
class AnnotatedDirectory:
    root: Path
    listing: FileListing
    parsed_by_format: dict[str, ParsedAnnotations] = field(default_factory=dict)

    def get_parsed(self, format_name: str) -> ParsedAnnotations:
        """Return the results for `format_name`, which are initially empty."""
        return self.parsed_by_format.setdefault(format_name, ParsedAnnotations(format_name))

    @contextmanager
    def open_document(self, name: str, format_name: str) -> Iterator[Document]:
        """Yield the file `name`. If the block raises a parse error, discard its items and record the file as bad."""
        parsed = self.get_parsed(format_name)
        first_new_index = len(parsed.items)
        try:
            with translate_parse_errors(name, format_name):
                yield Document(self.root, name, parsed)
        except SiftlakeError as error:
            del parsed.items[first_new_index:]
            parsed.unreadable_files[os.path.normpath(self.root / name)] = (
                str(error).removeprefix(f"{name} ").rstrip(".")
            )

    def find_documents(self, pattern: re.Pattern[str]) -> list[str]:
        """Return the relative paths of the documents in which `pattern` is found."""
        return [name for name in self.listing.documents if pattern.search(name)]


def find_nearest_file(path: str, candidates: list[str]) -> str | None:
    """Return the candidate with the most ancestor directories in common with `path`; of those, the shallowest."""

    def compute_distance(candidate: str) -> tuple[int, int]:
        common_ancestors = set(PurePosixPath(path).parents) & set(PurePosixPath(candidate).parents)
        return -len(common_ancestors), candidate.count("/")

    return min(candidates, key=compute_distance, default=None)
