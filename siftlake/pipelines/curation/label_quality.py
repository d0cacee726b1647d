"""The class label check that `audit` and `clean` share. It converts between tables and `curation.label_scores`."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from numpy.typing import NDArray

from siftlake.arrays import Ints
from siftlake.cache_files import load_arrays, save_arrays
from siftlake.errors import NotEnoughLabelsError, format_names
from siftlake.lake.runs import get_table_versions
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import Run
from siftlake.pipelines.curation.label_folds import compute_fold_groups
from siftlake.pipelines.curation.label_sources import LabelSources
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.pipelines.datasets.duplicate_graph import DuplicateGraph
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool
from siftlake.version import VERSION

if TYPE_CHECKING:
    from siftlake.curation.label_scores import LabelledSamples, LabelScores

# A class is checked if it has this many groups outside test, or at least two groups and this many images.
MIN_GROUP_COUNT = 5
MIN_IMAGE_COUNT = 25
SUSPECT_PROBABILITY = 0.5  # of an error
MIN_UNDISPUTED_CONFIDENCE = 0.75  # of the consensus, where annotators disagree

type VectorLoader = Callable[[Ints], NDArray[np.float16]]


@dataclass(frozen=True)
class LabelAssessment:
    """The result of the label check.

    `samples` has sample_id, split, reviewed, label, its error_probability, the two most probable classes top_class and
    second_class, and is_checked, which is False if the model cannot recognise the class. It also has the consensus with
    its confidence and agreement, the number of annotators, and has_named_vote: whether a named annotator voted for it.
    """

    samples: pl.DataFrame
    annotators: pl.DataFrame  # annotator, labels, quality, agreement
    notes: list[str]  # on the classes that could not be checked well, and on further evidence

    def build_issues(self) -> pl.DataFrame:
        """Return the `label` and `disputed` issues of the unreviewed samples."""
        unreviewed = self.samples.filter(~pl.col("reviewed"))
        alternative = pl.when(pl.col("top_class") == pl.col("label")).then("second_class").otherwise("top_class")
        uncertainty = 1 - pl.col("confidence")
        suspects = unreviewed.filter(pl.col("error_probability") > SUSPECT_PROBABILITY)
        disputed = unreviewed.filter(pl.col("agreement") < 1, uncertainty > 1 - MIN_UNDISPUTED_CONFIDENCE)
        return pl.concat(
            [
                suspects.select("sample_id", kind=pl.lit("label"), score="error_probability", suggestion=alternative),
                disputed.select("sample_id", kind=pl.lit("disputed"), score=uncertainty, suggestion="consensus"),
            ]
        )

    def apply_consensus(self, selected: pl.DataFrame) -> tuple[pl.DataFrame, "LabelAssessment"]:
        """Return a verdict for each label in `selected` that the consensus replaces, and the updated assessment.

        A consensus needs a named annotator's vote, so that an unnamed import never overrides a correction of it.
        """
        differs = (pl.col("consensus") != pl.col("label")) & pl.col("split").ne_missing("test") & ~pl.col("reviewed")
        replaced = self.samples.filter(differs, "has_named_vote").join(selected, on="sample_id", how="semi")
        updates = replaced.select("sample_id", label="consensus", error_probability=1 - pl.col("confidence"))
        verdicts = replaced.select(
            "sample_id",
            kind=pl.lit("consensus"),
            action=pl.lit("consensus"),
            suggestion="consensus",
            score="confidence",
        )
        return verdicts, replace(self, samples=self.samples.update(updates, on="sample_id"))

    def estimate_noise_rate(self) -> float | None:
        """Return the expected fraction of the checked labels that is wrong, or None if none was checked."""
        checked = self.samples.filter("is_checked")
        if checked.is_empty():
            return None
        return float(checked.select((pl.col("error_probability") * ~pl.col("reviewed")).mean()).item())

    def write_statistics(self, run: Run, label_set: str) -> None:
        """Write the `consensus` and `annotators` tables."""
        multiply_labelled = self.samples.filter(pl.col("annotators") > 1)
        run.write("consensus", multiply_labelled.with_columns(label="consensus", label_set=pl.lit(label_set)))
        run.write(
            "annotators", self.annotators.with_columns(dataset=pl.lit(run.record.dataset), label_set=pl.lit(label_set))
        )


@dataclass(frozen=True)
class LabelScoreCache:
    """A file with the last scores of one label set, so that `clean` and `audit` compute them only once."""

    path: Path
    vector_version: str  # identifies the pool's vectors
    is_writable: bool

    @classmethod
    def create(cls, snapshot: Snapshot, label_set: str, encoder: str, keys: pl.Series, table: str) -> "LabelScoreCache":
        """Return the cache for the vectors of `encoder` that have the `keys` in the stored `table`."""
        name = hashlib.sha256(repr((snapshot.dataset, label_set, table)).encode()).hexdigest()[:16]
        image_digest = hashlib.sha256(keys.str.join().item().encode()).hexdigest()
        table_versions = get_table_versions(snapshot.runs, snapshot.dataset, [table])
        return cls(
            snapshot.lake.root / "cache" / f"label-scores-{name}.npz",
            f"{encoder} {table_versions} {image_digest}",
            is_writable=not snapshot.lake.overlay,
        )

    def load_or_compute(
        self, rows: Ints, samples: "LabelledSamples", seed: int, compute: "Callable[[], LabelScores]"
    ) -> "LabelScores":
        """Return the stored scores if they came from the same inputs; otherwise call `compute` and store its result."""
        from siftlake.curation.label_scores import LabelScores

        digest = hashlib.sha256(f"{VERSION} {LabelScores._fields} {self.vector_version} {seed}".encode())
        for array in (rows, *samples.list_arrays()):
            digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        stored = load_arrays(self.path)
        if str(stored.pop("digest", None)) == digest.hexdigest():
            return LabelScores(**stored)
        del stored
        scores = compute()
        if self.is_writable:
            save_arrays(self.path, {"digest": digest.hexdigest(), **scores._asdict()})
        return scores


def assess_labels(
    snapshot: Snapshot, pool: EmbeddingPool, duplicates: DuplicateGraph, label_set: str, model_id: str | None, seed: int
) -> LabelAssessment:
    """Check the annotators' labels of `pool`. Test labels are scored but never fitted.

    The predictions of `model_id`, by default the current network, are further evidence.
    Raises NotEnoughLabelsError unless two classes can be checked.
    """
    samples = pool.samples.with_columns(compute_fold_groups(snapshot, pool.samples, duplicates))
    pool_rows = samples.select("id", "group_id", fitted=pl.col("split").ne_missing("test")).with_row_index("row")
    vote_table = snapshot.query_frame(
        """
        SELECT row, annotator, o.label, fitted, group_id FROM _votes o JOIN pool_rows ON id = sample_id
        WHERE label_set = ? AND source <> 'model'
        QUALIFY standing = min(standing) OVER (PARTITION BY row)
            AND (standing = 1 OR written_at = max(written_at) OVER (PARTITION BY row, standing))
        ORDER BY row, annotator""",
        label_set,
        pool_rows=pool_rows,
    )
    sources = LabelSources.find(snapshot, pool, label_set, model_id)
    encoders = " ".join([pool.encoder, *sources.other_encoders])
    cache = LabelScoreCache.create(snapshot, label_set, encoders, pool.samples["content_hash"], "vectors")
    return assess_votes(vote_table, samples, partial(smooth_pool_vectors, pool, duplicates), seed, cache, sources)


def smooth_pool_vectors(pool: EmbeddingPool, duplicates: DuplicateGraph, rows: Ints) -> NDArray[np.float16]:
    """Return the vectors that the label check uses for `rows` of `pool`. They do not depend on any label."""
    from siftlake.curation.out_of_fold import smooth_vectors

    return smooth_vectors(
        pool.vectors, duplicates.first_sample_indices, duplicates.neighbours.rows, duplicates.image_indices[rows]
    )


def assess_votes(
    vote_table: pl.DataFrame,
    samples: pl.DataFrame,
    load_vectors: VectorLoader,
    seed: int,
    cache: LabelScoreCache | None = None,
    sources: LabelSources | None = None,
) -> LabelAssessment:
    """Check the labels of `samples`, whose vectors `load_vectors` returns by row.

    `vote_table` has a `row` of `samples`, its `group_id`, whether it is `fitted`, and an `annotator` and their `label`.
    """
    all_classes = set(vote_table["label"])
    group_count, image_count = (
        pl.col(name).filter(pl.col("fitted")).n_unique().over("label") for name in ("group_id", "row")
    )
    vote_table = vote_table.filter(
        (group_count >= MIN_GROUP_COUNT) | ((group_count >= 2) & (image_count >= MIN_IMAGE_COUNT))
    )
    classes = vote_table["label"].unique().sort()
    if len(classes) < 2:
        raise NotEnoughLabelsError(
            f"it needs two classes with {MIN_GROUP_COUNT} distinct labelled images each, outside test"
        )
    from siftlake.curation.label_scores import LabelledSamples, score_labels
    from siftlake.curation.noise_model import Votes

    rows = vote_table["row"].unique().sort().to_numpy()
    samples = samples[rows]
    annotator_names = vote_table["annotator"].fill_null("")
    inputs = LabelledSamples(
        votes=Votes(
            encode_categories(vote_table["row"]),
            encode_categories(annotator_names),
            encode_categories(vote_table["label"]),
            (len(rows), len(classes)),
        ),
        is_named_vote=(annotator_names != "").to_numpy(),
        # A label outside `classes` gets an arbitrary index here, and its sample is dropped below.
        labels=classes.search_sorted(samples["label"]).to_numpy().clip(max=len(classes) - 1),
        groups=encode_categories(samples["group_id"]),
        is_trainable=samples["split"].ne_missing("test").to_numpy(),
        predictions=sources.load_predictions(rows, classes.to_list()) if sources else None,
    )

    def compute_scores() -> "LabelScores":
        return score_labels(load_vectors(rows), inputs, seed, sources.load_other_vectors(rows) if sources else ())

    scores = cache.load_or_compute(rows, inputs, seed, compute_scores) if cache else compute_scores()
    sample_table = samples.select("split", "reviewed", "label", sample_id="id").with_columns(
        error_probability=scores.error_probability,
        is_checked=~scores.is_unrecognised[inputs.labels],
        top_class=classes[scores.top_class],
        second_class=classes[scores.second_class],
        consensus=classes[scores.consensus],
        has_named_vote=scores.has_named_vote,
        confidence=scores.consensus_confidence,
        agreement=scores.consensus_agreement,
        annotators=scores.annotator_count,
    )
    annotator_table = pl.DataFrame(
        {
            "annotator": annotator_names.unique().sort().replace("", None),
            "labels": scores.annotator_label_count,
            "quality": scores.annotator_quality,
            "agreement": scores.annotator_agreement,
        }
    )
    notes = _build_class_notes(
        small_classes=sorted(all_classes - set(classes)),
        unrecognised_classes=classes.filter(scores.is_unrecognised).to_list(),
        weak_classes=classes.filter(scores.is_weak & ~scores.is_unrecognised).to_list(),
    )
    return LabelAssessment(
        sample_table.filter(pl.col("label").is_in(classes.implode())),
        annotator_table.fill_nan(None),
        notes + (sources.build_notes(bool(scores.uses_predictions)) if sources else []),
    )


def _build_class_notes(small_classes: list[str], unrecognised_classes: list[str], weak_classes: list[str]) -> list[str]:
    classes_by_template = {
        "The labels of {} were not checked: too few distinct images.": small_classes,
        "The labels of {} were not checked: the model cannot recognise them.": unrecognised_classes,
        "The model often confuses {} with other classes, so it finds fewer errors there.": weak_classes,
    }
    return [template.format(format_names(names)) for template, names in classes_by_template.items() if names]
