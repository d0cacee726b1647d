"""The requests that save and remove subsets."""

import siftlake
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.live_condition import build_live_condition
from siftlake.dashboards.services.sample_query import run_query
from siftlake.dashboards.writes.schema import WriteRequest, WriteResult, format_count
from siftlake.errors import SiftlakeError


def save_subset(view: DatasetView, request: WriteRequest) -> WriteResult:
    """Save the conditions of `request.query`, or freeze its matching samples or `request.samples`."""
    name, query = request.subset.strip(), request.query
    where, sample_ids = None, request.samples
    if query and request.frozen:
        sample_ids = run_query(view, query).list_sample_ids()
    elif query:
        where, sample_ids = build_live_condition(view, query), []
    if where is None and not sample_ids:
        raise SiftlakeError("A frozen subset needs at least one sample.")
    outcome = siftlake.subset(view.reader.lake, "save", name, where=where, samples=sample_ids, dataset=view.dataset)
    if outcome.run is None:
        return WriteResult(message=f"The subset {name} is already saved with this definition.")
    (info,) = outcome.subsets
    description = f"{'frozen' if info.frozen else 'live'} subset {name} of {format_count(info.sample_count or 0)}"
    return WriteResult(run=outcome.run, summary=f"{'Replaced' if outcome.replaced else 'Saved'} the {description}.")


def remove_subset(view: DatasetView, request: WriteRequest) -> WriteResult:
    outcome = siftlake.subset(view.reader.lake, "remove", request.subset, dataset=view.dataset)
    return WriteResult(run=outcome.run, summary=f"Removed the subset {request.subset}.")
