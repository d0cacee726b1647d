"""`study transfer`: train a linear probe on each data set or site, and score it on every one."""

from dataclasses import dataclass
from functools import cached_property, partial

import polars as pl

from siftlake.errors import NotEnoughLabelsError, SiftlakeError, format_names
from siftlake.lake.queries import Encoder, require_active_encoder
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.curation.split import load_column_values
from siftlake.pipelines.datasets.dataset_scope import (
    HOLDOUT_SPLITS,
    build_selection_filter,
    encode_categories,
    load_samples,
)
from siftlake.pipelines.datasets.duplicate_graph import flag_trainable_samples
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool, load_pool
from siftlake.pipelines.datasets.embedding_store import embed_sample_subset
from siftlake.pipelines.datasets.weight_store import resolve_encoder_source
from siftlake.pipelines.models.exposure import is_exposed
from siftlake.pipelines.models.fitted_images import list_images, load_encoder_images, merge_images
from siftlake.pipelines.studies.trial_store import Study, StudyFindings, TrialOutcome, score_probabilities
from siftlake.pipelines.training.linear_probe import TRAINING_LABEL
from siftlake.progress import track_progress
from siftlake.ssl.encoders import load_encoder
from siftlake.training.trainers.linear_probe import LinearProbe, fit_probe

MAX_DOMAINS = 30
SCORE_FIELDS = ("accuracy", "low", "high", "macro_f1", "macro_f1_low", "macro_f1_high")


@dataclass(frozen=True)
class Domain:
    """One data set, or the samples of one data set that share a value of the `by` column."""

    pool: EmbeddingPool  # its real, human-labelled samples, with the class map applied
    seed: int
    snapshot: Snapshot  # of the samples' data set

    @cached_property
    def train_pool(self) -> EmbeddingPool:
        return self.pool.filter(self.pool.compute_mask(TRAINING_LABEL))

    @cached_property
    def classes(self) -> list[str]:
        return self.train_pool.samples["label"].unique().sort().to_list()

    @cached_property
    def probe(self) -> LinearProbe:
        labels = encode_categories(self.train_pool.samples["label"])
        groups = encode_categories(self.train_pool.samples["group_id"])
        return fit_probe(self.train_pool.vectors, labels, groups, self.seed)

    def score_probe(self, target: "Domain") -> TrialOutcome:
        """Score this domain's probe on all of `target`, or on its val and test samples if it is this domain.

        Images and groups that the probe or its encoder was trained on are never scored.
        """
        probe_images = list_images(self.snapshot.dataset, self.train_pool.samples)
        trained_images = merge_images([probe_images, load_encoder_images(self.snapshot, self.pool.encoder)])
        is_candidate = pl.col("split").is_in(HOLDOUT_SPLITS) | (target is not self)
        is_unseen = target.pool.compute_mask(is_candidate & ~is_exposed(target.snapshot, trained_images))
        test_pool = target.pool.filter(is_unseen & target.pool.compute_mask(pl.col("label").is_in(self.classes)))
        test_samples = test_pool.samples
        counts = {"labels": len(self.train_pool.samples), "other_classes": int(is_unseen.sum()) - len(test_samples)}
        if test_samples.is_empty():
            return 0, dict.fromkeys(SCORE_FIELDS) | counts
        targets = pl.Series(self.classes).search_sorted(test_samples["label"]).cast(pl.Int64).to_numpy()
        probabilities = self.probe.predict_probabilities(test_pool.vectors)
        score = score_probabilities(probabilities, targets, encode_categories(test_samples["group_id"]), self.classes)
        return score.samples, {name: getattr(score, name) for name in SCORE_FIELDS} | counts


def run_transfer_study(study: Study) -> StudyFindings:
    """Score the probe of each domain that has two training classes on every domain."""
    domains = _load_domains(study)
    source_names = [name for name, domain in domains.items() if len(domain.classes) > 1]
    if len(domains) < 2 or not source_names:
        raise NotEnoughLabelsError(
            "A transfer study needs class labels in two data sets or sites, and two classes in the train split of one; "
            f"these have labels: {format_names(domains) or 'none'}. "
            "Pass --by with a column such as a site, or label more."
        )
    for source_name in track_progress(source_names, "Training a probe on each", len(source_names), study.progress):
        for target_name, target in domains.items():
            arm = {"trained_on": source_name, "tested_on": target_name}
            study.run_trial(arm, study.seed, partial(domains[source_name].score_probe, target))

    notes = []
    if test_only_names := [name for name in domains if name not in source_names]:
        notes.append(f"Used only for testing, for lack of two classes in train: {format_names(test_only_names)}.")
    if any(trial.metrics["other_classes"] for trial in study.trials):
        notes.append(
            "`other_classes` counts the samples that were not scored because the model lacks their class. "
            "--map can match class names."
        )
    summary = [trial.arm | {"samples": trial.samples} | trial.metrics for trial in study.trials]
    return StudyFindings("macro F1", summary, notes=notes)


def _load_domains(study: Study) -> dict[str, Domain]:
    settings = study.settings
    encoder = require_active_encoder(study.run.get_snapshot(settings.datasets[0]))
    pools = {
        dataset: pool
        for dataset in settings.datasets
        if (pool := _load_labelled_pool(study, dataset, encoder)) is not None
    }
    if settings.by and pools:
        [(dataset, dataset_pool)] = pools.items()
        pools = _partition_by_column(study.run.get_snapshot(dataset), dataset_pool, settings.by)
    if len(pools) > MAX_DOMAINS:
        raise SiftlakeError(
            f"A transfer study accepts up to {MAX_DOMAINS} data sets or sites. Narrow it with --where or --against."
        )
    return {
        name: Domain(pool, study.seed, study.run.get_snapshot(settings.datasets[0] if settings.by else name))
        for name, pool in pools.items()
    }


def _load_labelled_pool(study: Study, dataset: str, default_encoder: Encoder) -> EmbeddingPool | None:
    """Return the real labelled samples of `dataset` with the study's embeddings, or None if it has no such sample."""
    settings = study.settings
    snapshot = study.run.get_snapshot(dataset)
    samples = flag_trainable_samples(snapshot, load_samples(snapshot, settings.label_set))[0]
    is_usable = pl.col("label").is_not_null() & ~pl.col("synthetic") & (pl.col("split") != "excluded")
    samples = samples.filter(is_usable, build_selection_filter(snapshot, settings.where))
    if samples.is_empty():
        return None
    samples = samples.with_columns(pl.col("label").replace(settings.map))

    stored_pool = None if settings.encoder else load_pool(snapshot, samples, default_encoder.key)
    if stored_pool and len(stored_pool.samples) == len(samples):
        return stored_pool
    model_name = settings.encoder[0] if settings.encoder else default_encoder.model
    if not model_name:
        raise SiftlakeError(
            f"{dataset!r} has no embeddings from {default_encoder.key}, which came from a file. Pass --encoder."
        )
    engine = load_encoder(resolve_encoder_source(study.run.lake, model_name), settings.device)
    return embed_sample_subset(study.run, dataset, samples, engine, len(samples), study.progress)


def _partition_by_column(snapshot: Snapshot, pool: EmbeddingPool, column: str) -> dict[str, EmbeddingPool]:
    """Return one pool per value of `column`. It stops one past MAX_DOMAINS, which is enough to detect an excess."""
    values = pool.samples.join(load_column_values(snapshot, column), on="id", maintain_order="left")["value"]
    distinct_values = values.drop_nulls().unique().sort()[: MAX_DOMAINS + 1]
    return {value: pool.filter(values.eq_missing(value).to_numpy()) for value in distinct_values}
