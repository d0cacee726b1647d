"""Removal of samples from the sheets in `batches`, which a spreadsheet application may have saved again."""

import io
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping

SAMPLE_ID_PATTERN = re.compile(rb"s[0-9a-f]{19}")


def filter_sheet(data: bytes, is_deleted: Callable[[str], bool], class_renames: Mapping[str, str]) -> bytes | None:
    """Return the sheet `data` without the rows of deleted samples, and with the cells in `class_renames` replaced.

    Return None if no sample remains, or if a workbook or a UTF-16 file, which cannot be edited, has a deleted sample.
    """
    deleted_flags = [is_deleted(sample_id) for sample_id in find_sample_ids(data)]
    if b"\0" in data:
        return None if any(deleted_flags) else data
    if deleted_flags and all(deleted_flags):
        return None
    data = b"".join(row for row in _split_rows(data) if not any(map(is_deleted, find_sample_ids(row))))
    header, separator, body = data.partition(b"\n")
    for name, replacement in class_renames.items():
        cell = re.escape(name.replace('"', '""').encode())
        body = re.sub(rb"""(?<=[,;\t"'])%s(?=[,;\t"\r\n])""" % cell, replacement.encode(), body)
    return header + separator + body


def find_sample_ids(data: bytes) -> set[str]:
    """Return the sample ids in a text file or an .xlsx workbook."""
    if zipfile.is_zipfile(io.BytesIO(data)):
        with zipfile.ZipFile(io.BytesIO(data)) as workbook:
            data = b" ".join(map(workbook.read, workbook.namelist()))
    return {match.decode() for match in SAMPLE_ID_PATTERN.findall(data.replace(b"\0", b""))}


def _split_rows(data: bytes) -> Iterator[bytes]:
    """Yield the CSV rows of `data` unchanged, whatever their delimiter. A quoted cell can span lines."""
    row = b""
    for line in data.splitlines(keepends=True):
        row += line
        if row.count(b'"') % 2 == 0:
            yield row
            row = b""
    yield from row.splitlines(keepends=True)
