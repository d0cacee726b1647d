"""Permanent deletion from Explore, and the reaction of a running dashboard to a deletion by any process."""

import gc
import time
from contextlib import suppress
from typing import Annotated

import msgspec

import siftlake
from siftlake.cli.summaries import format_summary
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.dataset_view import DatasetView, build_id_filter
from siftlake.dashboards.writes.log import clear_write_log
from siftlake.errors import SiftlakeError

POLL_INTERVAL_SECONDS = 1


class DeletionRequest(msgspec.Struct, forbid_unknown_fields=True):
    samples: Annotated[list[str], msgspec.Meta(min_length=1)]
    confirmation: str | None = None  # what the user typed; None requests a preview


def delete_samples(view: DatasetView, request: DeletionRequest) -> dict[str, object]:
    """Preview or perform the deletion. Return its `summary` lines, and the `confirmation` that it requires."""
    confirmation = f"delete {len(request.samples)}"
    if request.confirmation not in (None, confirmation):
        raise SiftlakeError(f'Type "{confirmation}" to confirm. Nothing was deleted.')
    is_confirmed = request.confirmation is not None
    where = build_id_filter(request.samples)
    result = siftlake.delete(view.reader.lake, where=where, dataset=view.dataset, yes=is_confirmed)
    if result.warnings:
        raise SiftlakeError(" ".join(["The samples were deleted.", *result.warnings]))
    # The last line of a preview is advice for the command line.
    summary = format_summary("delete", result, {"lake": None}).splitlines()[: None if is_confirmed else -1]
    return {"summary": summary, "confirmation": confirmation}


def watch_deletions(reader: CachedReader) -> None:
    """Discard everything that this server has read whenever a deletion is announced. This never returns.

    That also releases the server's reader leases, for which `delete` waits.
    """
    last_token = reader.lake.read_deletion_token()
    while True:
        with suppress(SiftlakeError, OSError):  # the next poll tries again
            if (token := reader.lake.read_deletion_token()) and token != last_token:
                reader.discard_snapshots()
                reader.lake.discard_deleted_data(token)
                clear_write_log()
                gc.collect()
                last_token = token
        time.sleep(POLL_INTERVAL_SECONDS)
