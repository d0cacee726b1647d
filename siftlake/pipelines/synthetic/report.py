"""The report of a `fill` run: statistics for each class, and an HTML contact sheet."""

from dataclasses import dataclass, field, replace

import polars as pl

from siftlake.arrays import get_evenly_spaced_indices
from siftlake.lake.store import make_safe_file_name
from siftlake.lake.writing import DatasetOutcome, Run
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool
from siftlake.pipelines.datasets.html import load_thumbnail_uris, render_template
from siftlake.pipelines.synthetic.plan import GenerationPlan
from siftlake.pipelines.training.training_data import TrainingData
from siftlake.synthetic.filtering import compute_kid

MAX_EXAMPLES_PER_CLASS = 8
MAX_SHEET_CLASSES = 40


@dataclass(frozen=True)
class ClassFills:
    """The planned and the generated images of one class."""

    label: str  # the class
    real: int  # the number of real training images
    lacking: int  # the number of images that it needs to reach the target size
    unlabelled: int | None  # unlabelled training samples that are probably of this class; None if unknown
    passed: int = 0  # fills that passed the filter
    dropped: dict[str, int] = field(default_factory=dict)  # copy, drifted or outlier -> the number rejected
    used: int = 0  # fills that training now uses
    kid: float | None = None  # kernel inception distance from the fills that passed to the real images


def summarise_class(
    planned: ClassFills, data: TrainingData, records: pl.DataFrame, fill_pool: EmbeddingPool | None, used_ids: pl.Series
) -> ClassFills:
    """Return `planned` with its outcome. `records` has a row per generated image; `fill_pool` has those that passed."""
    class_records = records.filter(requested_label=planned.label)
    rejection_counts = dict(class_records["fault"].drop_nulls().value_counts().sort("fault").iter_rows())
    if not fill_pool:
        return replace(planned, dropped=rejection_counts)
    real_samples = data.train_samples.filter(pl.col("classes").list.contains(planned.label), synthetic=False)
    fill_embeddings = fill_pool.vectors[fill_pool.compute_mask(pl.col("requested_label") == planned.label)]
    return replace(
        planned,
        passed=len(fill_embeddings),
        dropped=rejection_counts,
        used=int(class_records["id"].is_in(used_ids.implode()).sum()),
        kid=compute_kid(data.pool.select_samples(real_samples).vectors, fill_embeddings),
    )


def compute_sharpness_auc(plan: GenerationPlan, fill_pool: EmbeddingPool) -> float:
    """Return the AUROC of sharpness as a score for separating sources (positive) from their fills."""
    from sklearn.metrics import roc_auc_score

    pairs = _join_sources(plan, fill_pool)
    is_source = [0] * len(pairs) + [1] * len(pairs)
    return float(roc_auc_score(is_source, pl.concat([pairs["sharpness"], pairs["source_sharpness"]])))


def write_contact_sheet(
    run: Run, plan: GenerationPlan, result: DatasetOutcome, fill_pool: EmbeddingPool, used_ids: pl.Series
) -> str:
    """Store an HTML page that shows fills beside their sources, and return its path."""
    pairs = _join_sources(plan, fill_pool).with_columns(used=pl.col("id").is_in(used_ids.implode()))
    pairs_by_class = pairs.partition_by("requested_label", as_dict=True)
    examples = {
        label: rows[get_evenly_spaced_indices(len(rows), MAX_EXAMPLES_PER_CLASS)].to_dicts()
        for (label,), rows in sorted(pairs_by_class.items())[:MAX_SHEET_CLASSES]
    }
    content_hashes = {
        row[column] for rows in examples.values() for row in rows for column in ("content_hash", "source_content_hash")
    }
    thumbnails = load_thumbnail_uris(run.get_snapshot(), content_hashes)
    html = render_template("fills.html", {"result": result, "examples": examples, "thumbnails": thumbnails})
    return str(run.lake.store_file(f"reports/{make_safe_file_name(run.record.id)}.html", html.encode()))


def _join_sources(plan: GenerationPlan, fill_pool: EmbeddingPool) -> pl.DataFrame:
    """Return the fills, each with the `source_*` columns of its first source."""
    sources = plan.sources.samples.select(pl.col("id", "sharpness", "content_hash", "path").name.prefix("source_"))
    fills = fill_pool.samples.with_columns(source_id=pl.col("sources").list.first())
    return fills.join(sources, on="source_id", maintain_order="left")
