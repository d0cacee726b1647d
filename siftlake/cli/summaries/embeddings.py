"""Summaries of `embed` and `search`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from siftlake.cli.formatting import Lines, SummaryContext, format_count, format_reasons, format_table, pluralise

if TYPE_CHECKING:
    from siftlake.pipelines.embeddings.embed import EmbedResult
    from siftlake.pipelines.embeddings.search import SearchResult


def format_embed(result: EmbedResult, context: SummaryContext) -> Lines:
    speed = f" ({result.images_per_second:,.0f} images/s, {result.precision})" if result.images_per_second else ""
    yield f"Embedded {pluralise(result.embedded, 'new image')} with {result.encoder}{speed}."
    if result.worst_cosine:
        yield f"  Lowest cosine similarity to fp32 in the precision check: {result.worst_cosine:.4f}"
    yield from format_count(result.resumed, "Reused from an interrupted run")
    yield from format_count(result.without_vector, "Samples without an embedding from this encoder")
    if result.objects_embedded:
        crops = f" ({result.objects_cropped:,} with a crop of their own)" if result.objects_cropped else ""
        yield f"Embedded {pluralise(result.objects_embedded, 'new object')}{crops}."
    yield from format_count(result.objects_without_vector, "Objects without an embedding from this encoder")
    yield from format_reasons(result.skipped)


def format_search(result: SearchResult, context: SummaryContext) -> Lines:
    has_objects = any(match.box for match in result.matches)
    rows = [
        (f"{match.similarity:.3f}", match.object_id or match.sample_id, match.dataset, match.path, match.label or "")
        + ((" ".join(f"{coordinate:.0f}" for coordinate in match.box),) if match.box else ())
        for match in result.matches
    ]
    header = ["similarity", "object_id" if has_objects else "sample_id", "dataset", "path", "label"]
    yield format_table([*header, "x1 y1 x2 y2"] if has_objects else header, rows)
    subject = "Objects" if has_objects else "Samples"
    yield from format_count(result.not_searched, f"{subject} not searched (no embedding from {result.encoder})")
