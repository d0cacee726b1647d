"""Label-error detection compared with cleanlab on the same embeddings, and the gain from consensus."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

import siftlake
from benchmarks import peers
from benchmarks.classification_sets import HELD_OUT_SETS, TUNING_SETS, get_classification_lake
from benchmarks.harness import Row, Workspace, load_samples_and_vectors
from siftlake import defaults
from siftlake.arrays import Floats, Ints, Mask
from siftlake.curation.corruption import add_uniform_noise
from siftlake.curation.out_of_fold import smooth_vectors
from siftlake.index.graph import build_neighbour_graph
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.curation.label_folds import compute_fold_groups
from siftlake.pipelines.curation.label_quality import MIN_GROUP_COUNT, SUSPECT_PROBABILITY, assess_votes
from siftlake.pipelines.datasets.dataset_scope import encode_categories, load_samples, open_dataset
from siftlake.pipelines.datasets.duplicate_graph import NEIGHBOUR_COUNT, load_training_pool
from siftlake.pipelines.splits.automatic import assign_missing_splits

# Each rate is one trial, with its own seed.
UNIFORM_RATES = 0.05, 0.1, 0.2, 0.3
CONFUSABLE_RATES = 0.05, 0.1, 0.2
SMALL_SET_RATES = 0.1, 0.1, 0.1, 0.2, 0.2
# A small set has at least this many samples and groups.
SMALL_SET_SIZE = 200
SMALL_SET_GROUP_COUNT = 100
CROWD_COLUMNS = "aggre", "random1", "worse"
BOOTSTRAP_COUNT = 500


def _copy_lake(workspace: Workspace, name: str) -> Path:
    lake = get_classification_lake(workspace, name)
    return shutil.copytree(lake, workspace.create_empty_directory(), dirs_exist_ok=True)


@dataclass(frozen=True)
class LabelledSet:
    samples: pl.DataFrame  # id, split, group_id, meta and the true label
    vectors: Floats

    @classmethod
    def load(cls, workspace: Workspace, name: str) -> "LabelledSet":
        """Return the set `name` with the splits and groups that `audit` gives it."""
        lake, dataset = open_dataset(_copy_lake(workspace, name), None, None)
        assign_missing_splits(lake, dataset, defaults.LABEL_SET, defaults.SEED, lambda *_: None)
        snapshot = Snapshot(lake, read_runs(lake), dataset)
        pool, graph = load_training_pool(snapshot, load_samples(snapshot, defaults.LABEL_SET))
        samples = pool.samples.select("id", "split", "label", compute_fold_groups(snapshot, pool.samples, graph))
        metadata = snapshot.query_frame("SELECT id, meta FROM samples")
        return cls(samples.join(metadata, on="id", maintain_order="left"), pool.vectors)

    @property
    def labels(self) -> Ints:
        return encode_categories(self.samples["label"])

    def sample_small_set(self, rng: np.random.Generator) -> "LabelledSet":
        """Return a small random subset of the groups, less the classes that are then too small to check."""
        groups = encode_categories(self.samples["group_id"])
        group_ranks = rng.permutation(groups.max() + 1)[groups]
        size = max(SMALL_SET_SIZE, int((group_ranks < SMALL_SET_GROUP_COUNT).sum()))
        rows = np.argsort(group_ranks, kind="stable")[:size]
        group_count = pl.col("group_id").filter(pl.col("split") != "test").n_unique().over("label")
        rows = rows[self.samples[rows].select(group_count >= MIN_GROUP_COUNT).to_series().to_numpy()]
        return LabelledSet(self.samples[rows], self.vectors[rows])

    def add_uniform_noise(self, rate: float, rng: np.random.Generator) -> Ints:
        return add_uniform_noise(self.labels, rate, self.labels.max() + 1, rng)

    def add_confusable_noise(self, rate: float, rng: np.random.Generator) -> Ints:
        """Return the labels with the fraction `rate` changed to the class whose mean embedding is nearest."""
        labels = self.labels
        means = np.stack([self.vectors[labels == label].mean(axis=0) for label in range(labels.max() + 1)])
        nearest_classes = np.linalg.norm(means[:, None] - means, axis=2).argsort(axis=1)[:, 1]
        return np.where(rng.random(len(labels)) < rate, nearest_classes[labels], labels)


class Detections(NamedTuple):
    """Each array has one entry per label."""

    is_wrong: Mask
    scores: Floats  # Siftlake's; 0 for a label that it does not check
    is_flagged: Mask
    is_baseline_flagged: Mask


def _find_cleanlab_issues(vectors: Floats, labels: Ints) -> Mask:
    from cleanlab.filter import find_label_issues

    return find_label_issues(labels, peers.predict_out_of_fold(vectors, labels), n_jobs=1)


def detect_errors(data: LabelledSet, labels: Ints) -> Detections:
    """Run the label check of `audit`, and cleanlab, on `data` with the observed `labels`."""
    rows = np.arange(len(labels))
    vectors = smooth_vectors(data.vectors, rows, build_neighbour_graph(data.vectors, NEIGHBOUR_COUNT).rows, rows)
    samples = data.samples.with_columns(label=pl.Series(labels).cast(pl.String), reviewed=False)
    votes = samples.with_row_index("row").with_columns(annotator=pl.lit(""), fitted=pl.col("split") != "test")
    checked = assess_votes(votes, samples, vectors.__getitem__, defaults.SEED).samples
    scores = samples["id"].replace_strict(checked["sample_id"], checked["error_probability"], default=0).to_numpy()
    baseline_flags = _find_cleanlab_issues(data.vectors, labels)
    return Detections(labels != data.labels, scores, scores > SUSPECT_PROBABILITY, baseline_flags)


def _run_trials(data: LabelledSet, name: str) -> dict[str, list[Detections]]:
    """Return the trials of each kind of noise."""
    trials = defaultdict(list)
    for kind, rates, add_noise in (
        ("uniform", UNIFORM_RATES, data.add_uniform_noise),
        ("confusable", CONFUSABLE_RATES, data.add_confusable_noise),
    ):
        for seed, rate in enumerate(rates):
            trials[kind].append(detect_errors(data, add_noise(rate, np.random.default_rng(seed))))
    trials["clean"].append(detect_errors(data, data.labels))
    for seed, rate in enumerate(SMALL_SET_RATES):
        small_set = data.sample_small_set(rng := np.random.default_rng(seed))
        trials["small uniform"].append(detect_errors(small_set, small_set.add_uniform_noise(rate, rng)))
        trials["small clean"].append(detect_errors(small_set, small_set.labels))
    for column in CROWD_COLUMNS if name == "cifar10n" else ():
        crowd_labels = encode_categories(_get_crowd_labels(data.samples, column))
        trials[f"crowd `{column}`"].append(detect_errors(data, crowd_labels))
    return trials


def _resample_f1(trials: list[Detections]) -> np.ndarray:
    """Return both methods' mean F1 over `trials`, (2, 1 + BOOTSTRAP_COUNT): as measured, then for resampled labels."""
    rng, f1_scores = np.random.default_rng(0), []
    for trial in trials:
        weights = rng.poisson(size=(len(trial.is_wrong), 1 + BOOTSTRAP_COUNT)).astype(np.float32)
        weights[:, 0] = 1
        flags = np.stack([trial.is_flagged, trial.is_baseline_flagged])
        f1_scores.append(
            2 * ((flags & trial.is_wrong) @ weights) / (flags @ weights + trial.is_wrong @ weights).clip(1)
        )
    return np.mean(f1_scores, axis=0)


def measure_label_errors(workspace: Workspace) -> Iterator[Row]:
    """The ratio is Siftlake's shortfall from an F1 of 1 over cleanlab's, with its 95% interval."""
    ratios_by_kind = defaultdict(list)
    for name in (*TUNING_SETS, *HELD_OUT_SETS):
        for kind, trials in _run_trials(LabelledSet.load(workspace, name), name).items():
            pooled = Detections(*map(np.concatenate, zip(*trials, strict=True)))
            if not pooled.is_wrong.any():
                fractions = pooled.is_flagged.mean(), pooled.is_baseline_flagged.mean()
                yield Row(f"`{name}`, {kind}: flagged", *(f"{fraction:.1%}" for fraction in fractions))
                continue
            f1, baseline_f1 = _resample_f1(trials)
            ratios = (1 - f1) / (1 - baseline_f1).clip(1e-6)
            ratios_by_kind[kind].append(ratios[0])
            low, high = np.quantile(ratios[1:], [0.025, 0.975])
            excess = (pooled.scores - pooled.is_wrong)[pooled.is_flagged].mean()
            yield Row(
                f"`{name}`, {kind}: F1",
                f"{f1[0]:.3f}, scores {100 * excess:+.0f} points",
                f"{baseline_f1[0]:.3f}",
                f"{ratios[0]:.2f} ({low:.2f} to {high:.2f})",
            )
    for kind, ratios in ratios_by_kind.items():
        if len(ratios) > 1:
            yield Row(f"all sets, {kind}", "", "", f"median {np.median(ratios):.2f}, worst {max(ratios):.2f}")


def _import_labels(workspace: Workspace, lake: Path, samples: pl.DataFrame, labels: pl.Series, **options: str) -> None:
    samples.select(sample_id="id", label=labels).write_csv(table := workspace.scratch_directory / "given.csv")
    siftlake.label(lake, table, **options)


def _get_crowd_labels(samples: pl.DataFrame, column: str) -> pl.Series:
    return samples["meta"].str.json_path_match(f"$.{column}")


def measure_consensus(workspace: Workspace) -> Iterator[Row]:
    """The data set's own `aggre` is the majority vote of the three."""
    lake = _copy_lake(workspace, "cifar10n")
    samples, _ = load_samples_and_vectors(lake)
    for column in ("random1", "random2", "random3"):
        _import_labels(
            workspace, lake, samples, _get_crowd_labels(samples, column), label_set="crowd", annotator=column
        )
    siftlake.clean(lake, label_set="crowd")
    majority = (_get_crowd_labels(samples, "aggre") != samples["label"]).mean()
    for view in ("consensus", "labels"):
        query = f"""
            SELECT avg((c.label <> t.label)::INT) FROM {view} c JOIN labels t USING (sample_id)
            WHERE c.label_set = 'crowd' AND t.label_set = 'default'"""
        errors = siftlake.sql(lake, query).item()
        yield Row(
            f"`cifar10n`, three annotators, errors in `{view}` after `clean`",
            f"{errors:.1%}",
            f"majority vote: {majority:.1%}",
        )
