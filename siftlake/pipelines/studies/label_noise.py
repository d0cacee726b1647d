"""`study noise`: measure how much wrong training labels lower a classifier's score, and how much `clean` recovers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations, product

import numpy as np
import polars as pl
from numpy.typing import NDArray

from siftlake.arrays import Ints, Mask
from siftlake.curation import corruption
from siftlake.errors import NotEnoughLabelsError, SiftlakeError, format_names
from siftlake.lake.queries import require_active_encoder
from siftlake.pipelines.curation.label_quality import assess_votes, smooth_pool_vectors
from siftlake.pipelines.datasets.dataset_scope import build_selection_filter, encode_categories, load_samples
from siftlake.pipelines.datasets.duplicate_graph import DuplicateGraph, load_training_pool
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool
from siftlake.pipelines.models.fitted_images import load_encoder_images, merge_images
from siftlake.pipelines.score_formatting import MIN_SCORED_SAMPLES
from siftlake.pipelines.studies.noise_classifiers import NoiseClassifier
from siftlake.pipelines.studies.trial_store import Study, StudyFindings, TrialOutcome, score_probabilities
from siftlake.pipelines.training.training_data import build_training_data
from siftlake.progress import track_progress
from siftlake.tasks import CLASSIFY
from siftlake.training.metrics.significance import RankTestResult, apply_bonferroni, run_mann_whitney, run_wilcoxon

TESTED_METRICS = ("auroc", "aupr")
TRAIN_GROUP_FRACTION = 0.8  # the fraction of the training groups that each repetition samples
MODEL_COLUMNS = ["encoder", "init"]
ARM_COLUMNS = [*MODEL_COLUMNS, "cleaned", "rate"]


@dataclass(frozen=True)
class NoiseStudyData:
    """The real labelled samples that a noise study uses."""

    pool: EmbeddingPool
    duplicate_graph: DuplicateGraph
    samples: pl.DataFrame  # those of train, followed by those of val
    train_count: int
    classes: list[str]
    labels: Ints  # the uncorrupted class index of each sample
    is_signed: bool  # whether the classes are background and target, with signed noise rates

    @property
    def val_indices(self) -> Ints:
        return np.arange(self.train_count, len(self.samples))

    @cached_property
    def label_check_inputs(self) -> tuple[pl.DataFrame, NDArray[np.float16]]:
        """The training samples in the pool's order, and the smoothed embeddings that the label check uses."""
        is_train = self.pool.compute_mask(pl.col("id").is_in(self.samples["id"][: self.train_count].implode()))
        vectors = smooth_pool_vectors(self.pool, self.duplicate_graph, np.flatnonzero(is_train))
        return self.pool.samples.filter(is_train), vectors


class NoisyTrainingSet:
    """A random subset of the training samples with corrupted labels. Every classifier is trained on the same one."""

    def __init__(self, data: NoiseStudyData, rate: float, seed: int) -> None:
        self.data = data
        self.rate = rate
        self.seed = seed

        rng = np.random.default_rng([seed, round(1000 * (rate + 1))])
        groups = encode_categories(data.samples["group_id"][: data.train_count])
        group_count = groups.max() + 1
        self.indices = np.flatnonzero(rng.permutation(group_count)[groups] < TRAIN_GROUP_FRACTION * group_count)
        true_labels = data.labels[self.indices]
        if data.is_signed:
            self.labels = corruption.add_signed_noise(true_labels, rate, rng)
        else:
            self.labels = corruption.add_uniform_noise(true_labels, rate, len(data.classes), rng)

    @cached_property
    def is_suspect(self) -> Mask:
        """Which labels the check of `clean` flags, using the active encoder. It sees no true label, not even val's."""
        train_samples, vectors = self.data.label_check_inputs
        label_names = pl.Series(self.data.classes)[self.labels]
        noisy_labels = self.data.samples[self.indices].select("id", "group_id", label=label_names)
        votes = train_samples.select("id").with_row_index("row").join(noisy_labels, on="id").sort("row")
        votes = votes.with_columns(annotator=pl.lit(None, pl.String), fitted=True)
        noisy_samples = train_samples.update(noisy_labels, on="id").with_columns(reviewed=False)
        try:
            issues = assess_votes(votes, noisy_samples, vectors.__getitem__, self.seed).build_issues()
        except NotEnoughLabelsError:
            raise NotEnoughLabelsError(
                f"At a noise rate of {self.rate:g}, too few labels remain to clean. Label more, or lower --rates."
            ) from None
        return noisy_labels["id"].is_in(issues["sample_id"].implode()).to_numpy()

    def train_and_score(self, classifier: NoiseClassifier, cleaned: bool) -> TrialOutcome:
        """Train `classifier`, without the suspect labels if `cleaned`, and score it on val's true labels."""
        data = self.data
        is_used = ~self.is_suspect if cleaned else np.ones(len(self.indices), bool)
        is_wrong = self.labels != data.labels[self.indices]
        probabilities = classifier.train_and_predict(
            self.indices[is_used], self.labels[is_used], data.val_indices, len(data.classes), self.seed
        )
        val_groups = encode_categories(data.samples["group_id"][data.val_indices])
        score = score_probabilities(probabilities, data.labels[data.val_indices], val_groups, data.classes)
        ranking_metrics = score.classes[corruption.TARGET] if data.is_signed else vars(score)
        return score.samples, {name: ranking_metrics[name] for name in TESTED_METRICS} | {
            "macro_f1": score.macro_f1,
            "labels": int(is_used.sum()),
            "wrong": int((is_wrong & is_used).sum()),
            "withheld": int((~is_used).sum()),
        }


def run_noise_study(study: Study) -> StudyFindings:
    """Train every classifier at each noise rate and seed, with and without cleaning, and compare their scores."""
    settings = study.settings
    data = _load_study_data(study)
    active_encoder = require_active_encoder(study.run.get_snapshot())
    classifiers = [
        NoiseClassifier(study, data.pool, data.samples, encoder, initialisation)
        for encoder, initialisation in product(settings.encoder or [""], settings.init)
    ]
    repetitions = list(product(settings.rates, range(study.seed, study.seed + settings.seeds)))
    for rate, seed in track_progress(repetitions, "Training at each rate and seed", len(repetitions), study.progress):
        training_set = NoisyTrainingSet(data, rate, seed)
        for classifier, cleaned in product(classifiers, (False, True)):
            encoder_name = classifier.encoder or active_encoder.model or active_encoder.key
            arm = {"encoder": encoder_name, "init": classifier.initialisation, "cleaned": cleaned, "rate": rate}
            study.run_trial(arm, seed, partial(training_set.train_and_score, classifier, cleaned))

    trials = pl.DataFrame([trial.arm | trial.metrics for trial in study.trials], infer_schema_length=None)
    medians = trials.group_by(ARM_COLUMNS).agg(pl.col(*TESTED_METRICS, "macro_f1", "wrong", "withheld").median())
    tests = apply_bonferroni([test for metric in TESTED_METRICS for test in _run_rank_tests(trials, metric)])
    notes = []
    if len(data.val_indices) < MIN_SCORED_SAMPLES:
        notes.append(f"Val has only {len(data.val_indices)} labelled samples, so these scores are unreliable.")
    return StudyFindings("AUROC", medians.sort(ARM_COLUMNS).to_dicts(), tests, notes=notes)


def _load_study_data(study: Study) -> NoiseStudyData:
    snapshot = study.run.get_snapshot()
    settings = study.settings
    pool, duplicate_graph = load_training_pool(snapshot, load_samples(snapshot, settings.label_set))
    is_selected = pool.compute_mask(pl.col("label").is_not_null() & build_selection_filter(snapshot, settings.where))
    encoder_images = merge_images(load_encoder_images(snapshot, name) for name in settings.encoder or [pool.encoder])
    labelled_pool = pool.filter(is_selected)
    training_data = build_training_data(
        snapshot, labelled_pool.samples, labelled_pool, CLASSIFY, settings.label_set, False, encoder_images
    )
    classes = training_data.classes
    if unknown_targets := sorted(set(settings.target) - set(classes)):
        raise SiftlakeError(
            f"No training label is {format_names(unknown_targets)}. The classes are {format_names(classes)}."
        )

    train_samples = training_data.train_samples.filter(~pl.col("synthetic"))
    samples = pl.concat([train_samples, training_data.val_samples.filter(pl.col("label").is_in(classes))])
    if settings.target:
        classes = ["background", "target"]
        label_column = samples["label"].is_in(settings.target)
    else:
        label_column = samples["label"].replace_strict(classes, range(len(classes)))
    labels = label_column.cast(pl.Int64).to_numpy()
    data = NoiseStudyData(pool, duplicate_graph, samples, len(train_samples), classes, labels, bool(settings.target))
    _check_label_counts(data, max(settings.rates))
    return data


def _check_label_counts(data: NoiseStudyData, max_rate: float) -> None:
    if any(len(np.unique(split_labels)) < 2 for split_labels in np.split(data.labels, [data.train_count])):
        requirement = "targets and background" if data.is_signed else "two classes"
        raise NotEnoughLabelsError(
            f"Train and val must each have real labels of {requirement}. Label more, or see `split --val`."
        )
    target_count = (data.labels == corruption.TARGET).sum()
    if data.is_signed and max_rate * target_count >= (data.labels == corruption.BACKGROUND).sum():
        raise SiftlakeError(f"A rate of {max_rate:g} would leave no background. Pass lower --rates.")


def _run_rank_tests(trials: pl.DataFrame, metric: str) -> Iterator[RankTestResult]:
    """Test each noise rate against rate 0, cleaning against none, and each pair of models against each other.

    Each rate samples its own training sets, so those tests are unpaired (Mann-Whitney). Models and cleaning share
    their training sets, so the others are paired (Wilcoxon).
    """

    def list_scores(rows: pl.DataFrame, **conditions: bool | int) -> list[float]:
        return rows.filter(**conditions)[metric].to_list()

    trials_by_model = {
        f"{encoder} ({initialisation})": rows
        for (encoder, initialisation), rows in trials.group_by(MODEL_COLUMNS, maintain_order=True)
    }
    for model_name, model_trials in trials_by_model.items():
        noisy_trials = model_trials.filter(pl.col("rate") != 0)
        for (cleaned, rate), rate_trials in noisy_trials.group_by("cleaned", "rate", maintain_order=True):
            names = f"{model_name}{', cleaned' if cleaned else ''} at 0", f"at {rate:+g}"
            baseline_scores = list_scores(model_trials, cleaned=cleaned, rate=0)
            yield run_mann_whitney(metric, names, baseline_scores, rate_trials[metric].to_list())
        names = f"{model_name} under noise", "cleaned"
        yield run_wilcoxon(
            metric, names, list_scores(noisy_trials, cleaned=False), list_scores(noisy_trials, cleaned=True)
        )
    for names in combinations(trials_by_model, 2):
        yield run_wilcoxon(metric, names, *(list_scores(trials_by_model[name], cleaned=False) for name in names))
