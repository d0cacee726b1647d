"""The CSV files in a lake's `batches` directory, which an annotator fills in and passes to `label`."""

import hashlib

import polars as pl

from siftlake.formats.tables.csv_escaping import format_safe_csv
from siftlake.formats.tables.headers import TAG_HEADER
from siftlake.lake.store import make_safe_file_name
from siftlake.lake.writing import Run
from siftlake.tasks import TAG


def write_label_sheet(
    run: Run, rows: pl.DataFrame, label_set: str, name_suffix: str = "", task: str | None = None
) -> str | None:
    """Write `rows` as a CSV file with an empty column: `tags` for the `task` tag, and otherwise `label`.

    Return its local path, or None if there are no rows.
    The file is named by a hash of its sample ids. An existing one is never overwritten, as it may be partly filled in.
    """
    if rows.is_empty():
        return None
    column = "label"
    if task == TAG:
        column, name_suffix = TAG_HEADER, f"-tags{name_suffix}"
    digest = hashlib.sha256((label_set + rows["sample_id"].str.join().item()).encode()).hexdigest()[:6]
    name = f"batches/{make_safe_file_name(str(run.record.dataset))}{name_suffix}-{digest}.csv"
    path = run.lake.root / name
    if not (path.exists() or run.lake.fetch_file(name).exists()):
        text = format_safe_csv(rows.with_columns(pl.lit(None, pl.String).alias(column)))
        run.lake.store_file(path, text.encode("utf-8-sig"))
    return str(path)
