"""The audit's drift check, which compares splits, domains and ingest batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS, encode_categories
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool

MAX_BATCHES = 3  # the latest
MAX_DOMAINS = 12  # the largest


@dataclass(frozen=True)
class Drift:
    kind: str  # split, domain or batch
    name: str  # the split, the domain or the ingest run
    versus: str  # the reference that it is compared with
    samples: int  # the sample count of `name`
    auc: float  # of a classifier that separates the two by their embeddings; 0.5 if they are indistinguishable
    images_differ: bool  # whether `auc` is large and significant
    class_shift: float | None  # the total variation distance of the class distributions; None with too few labels
    classes_differ: bool  # whether `class_shift` is large and significant


class _Comparison(NamedTuple):
    kind: str
    name: str
    reference_name: str
    query_filter: pl.Expr
    reference_filter: pl.Expr


def measure_drift(snapshot: Snapshot, pool: EmbeddingPool, seed: int) -> tuple[list[Drift], list[str]]:
    """Return the results of the comparisons, and the names of those that had too few samples to run."""
    from siftlake.curation.drift import MIN_SAMPLES, measure_class_shift, measure_separability

    origins = snapshot.query_frame("SELECT id, domain, run, seq FROM _present")
    samples = pool.samples.join(origins, on="id", maintain_order="left")
    groups = encode_categories(samples["group_id"])
    labels = encode_categories(samples["label"].fill_null(""))
    is_labelled = samples["label"].is_not_null().to_numpy()
    results, skipped_names = [], []
    for kind, name, reference_name, *filters in _list_comparisons(samples):
        query_rows, reference_rows = (
            np.flatnonzero(samples.select(condition.fill_null(False)).to_series()) for condition in filters
        )
        if min(len(query_rows), len(reference_rows)) < MIN_SAMPLES:
            if len(query_rows) and len(reference_rows):
                skipped_names.append(f"{kind} {name}")
            continue
        auc, images_differ = measure_separability(pool.vectors, groups, query_rows, reference_rows, seed)
        class_shift, classes_differ = None, False
        labelled_rows = [rows[is_labelled[rows]] for rows in (query_rows, reference_rows)]
        if min(map(len, labelled_rows)) >= MIN_SAMPLES:
            group_count = len(np.unique(groups[np.concatenate(labelled_rows)]))
            query_labels, reference_labels = (labels[rows] for rows in labelled_rows)
            class_shift, classes_differ = measure_class_shift(query_labels, reference_labels, group_count)
        results.append(
            Drift(kind, name, reference_name, len(query_rows), auc, images_differ, class_shift, classes_differ)
        )
    return results, skipped_names


def _list_comparisons(samples: pl.DataFrame) -> Iterator[_Comparison]:
    split, domain, sequence_number = pl.col("split"), pl.col("domain"), pl.col("seq")
    for name in HOLDOUT_SPLITS:
        yield _Comparison("split", name, "train", split == name, split == "train")
    domains = samples["domain"].drop_nulls().value_counts().sort("count", "domain", descending=True)["domain"]
    for name in domains[1 : 1 + MAX_DOMAINS]:
        yield _Comparison("domain", name, domains[0], domain == name, domain == domains[0])
    for number, run_id in samples.select("seq", "run").unique().sort("seq").tail(MAX_BATCHES).iter_rows():
        yield _Comparison("batch", run_id, "all earlier", sequence_number == number, sequence_number < number)
