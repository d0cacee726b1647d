"""`compact`: merge small table files and delete the replaced ones."""

from dataclasses import dataclass

from siftlake.commands.definition import define_command
from siftlake.commands.maintenance import CompactOptions
from siftlake.lake.schema import TABLES
from siftlake.lake.store import Lake, LakeLike
from siftlake.lake.views_script import write_views_script
from siftlake.lake.write_access import hold_write_access
from siftlake.progress import track_progress


@dataclass(frozen=True)
class CompactResult:
    """The result of `compact`."""

    files_before: int  # the number of table files before compaction
    files_after: int  # the number of table files after compaction
    bytes_before: int  # the size of the tables before compaction
    bytes_after: int  # the size of the tables after compaction
    reclaimed: bool  # False if replaced files were left for a later compaction, because a reader may be using them


@define_command(CompactOptions)
def compact(lake: LakeLike, options: CompactOptions) -> CompactResult:
    """Merge each table's small files, and delete the files that they replace.

    No row is dropped, so the history is preserved. It is safe to run alongside readers and writers. A write also
    compacts a table automatically once it has many small files.
    """
    lake = Lake.open(lake)
    with hold_write_access(lake, options.progress):
        bytes_before = lake.get_size_bytes()
        files_before = files_after = 0
        for table in track_progress(TABLES, "Compacting tables", len(TABLES), options.progress):
            files_before += len(lake.list_table_file_names(table))
            lake.compact(table)
            files_after += len(lake.list_table_file_names(table))
        write_views_script(lake)
        reclaimed = lake.reclaim(list(TABLES))
        return CompactResult(files_before, files_after, bytes_before, lake.get_size_bytes(), reclaimed)
