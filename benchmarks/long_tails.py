"""Long-tailed subsets of the classification sets, and the score of probes that use no generated image."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score

import siftlake
from benchmarks.classification_sets import HELD_OUT_SETS, TUNING_SETS, get_classification_lake
from benchmarks.harness import Row, Workspace, load_samples_and_vectors
from siftlake.arrays import Floats, Ints, predict_linear_probabilities
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.training.trainers.linear_probe import INVERSE_PENALTIES, ProbeHyperparameters, fit_with_hyperparameters
from siftlake.training.trainers.long_tail import fit_long_tail_probe

SEED_COUNT = 5
MAX_CLASS_SIZE, MIN_CLASS_SIZE, IMBALANCE_RATIO = 400, 3, 100
SAMPLED_CLASS_SIZE = 100  # to which sampling in embedding space fills each class


class LongTailSet:
    """A classification set with a fixed, grouped test split, from whose training split long tails are drawn."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.lake: Path = workspace.scratch_directory / "long_tails" / name
        if not self.lake.exists():
            shutil.copytree(get_classification_lake(workspace, name), self.lake)
            siftlake.split(self.lake, val=0, test=0.35, redraw=True)
        samples, vectors = load_samples_and_vectors(self.lake)
        is_used = samples["split"].is_in(["train", "test"]) & samples["label"].is_not_null()
        self.samples, self.vectors = samples.filter(is_used), vectors[is_used.to_numpy()]
        self.labels = encode_categories(self.samples["label"])
        self.is_test = (self.samples["split"] == "test").to_numpy()

    def draw_train_rows(self, seed: int) -> Ints:
        """Class sizes fall geometrically, in a random order that starts with one of the largest classes."""
        rng = np.random.default_rng(seed)
        counts = np.bincount(self.labels[~self.is_test]).clip(max=MAX_CLASS_SIZE)
        order = rng.permutation(len(counts))
        order = np.roll(order, -np.argmax(counts[order] >= 0.85 * counts.max()))
        sizes = np.geomspace(counts.max(), counts.max() / IMBALANCE_RATIO, len(order)).round().clip(min=MIN_CLASS_SIZE)
        rows_by_class = (rng.permutation(np.flatnonzero(~self.is_test & (self.labels == label))) for label in order)
        return np.concatenate([rows[: int(size)] for rows, size in zip(rows_by_class, sizes, strict=True)])

    def score_predictions(self, predictions: Ints, train_rows: Ints) -> Floats:
        """Return the test macro F1, in points, with the classes weighted equally and then as in `train_rows`."""
        labels = self.labels[self.is_test]
        weights = 1 / np.bincount(labels)[labels]
        weightings = weights, weights * np.bincount(self.labels[train_rows])[labels]
        return 100 * np.array(
            [f1_score(labels, predictions, average="macro", sample_weight=weighting) for weighting in weightings]
        )

    def score_probe(self, fit_weights: Callable[[Floats, Ints], Floats], train_rows: Ints) -> Floats:
        weights = fit_weights(self.vectors[train_rows], self.labels[train_rows])
        predictions = predict_linear_probabilities(weights, self.vectors[self.is_test]).argmax(axis=1)
        return self.score_predictions(predictions, train_rows)


def fit_scikit_learn(vectors: Floats, labels: Ints) -> Floats:
    model = LogisticRegression(alpha=0.1, class_weight="balanced", max_iter=1000).fit(vectors, labels)
    weights = np.column_stack([model.coef_, model.intercept_])
    return np.vstack([np.zeros_like(weights), weights]) if len(weights) == 1 else weights


def fit_class_weighted(vectors: Floats, labels: Ints) -> Floats:
    hyperparameters = ProbeHyperparameters(INVERSE_PENALTIES[0])
    return fit_with_hyperparameters(hyperparameters, vectors, labels, labels.max() + 1).weights


def fit_logit_adjusted(vectors: Floats, labels: Ints) -> Floats:
    weights = fit_class_weighted(vectors, labels)
    weights[:, -1] -= 0.3 * np.log(np.bincount(labels))
    return weights


def fit_with_sampled_embeddings(vectors: Floats, labels: Ints) -> Floats:
    """Add to each rare class its own samples plus the residuals of random samples from their class means."""
    rng, counts = np.random.default_rng(0), np.bincount(labels)
    residuals = vectors - np.stack([vectors[labels == label].mean(axis=0) for label in range(len(counts))])[labels]
    deficits = (SAMPLED_CLASS_SIZE - counts).clip(min=0)
    rows = np.concatenate([rng.choice(np.flatnonzero(labels == label), size) for label, size in enumerate(deficits)])
    sampled_vectors = vectors[rows] + rng.choice(residuals, len(rows))
    return fit_class_weighted(np.vstack([vectors, sampled_vectors]), np.append(labels, labels[rows]))


def fit_default(vectors: Floats, labels: Ints) -> Floats:
    return fit_long_tail_probe(vectors, labels, np.zeros(len(labels), bool), labels.max() + 1).weights


def format_gains(gains: Sequence[float] | Floats) -> str:
    """Return the mean of `gains` over seeds, with its 95% interval and the worst seed."""
    margin = stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains)
    return f"{np.mean(gains):+z.1f} ± {margin:.1f}, worst {min(gains):+z.1f}"


def measure_probes(workspace: Workspace) -> Iterator[Row]:
    """Each gain is over the better of the two class-weighted probes on that set, under that weighting."""
    for name in (*TUNING_SETS, *HELD_OUT_SETS):
        data = LongTailSet(workspace, name)
        draws = list(map(data.draw_train_rows, range(SEED_COUNT)))
        fitters = fit_scikit_learn, fit_class_weighted, fit_logit_adjusted, fit_with_sampled_embeddings, fit_default
        scores = np.array([[data.score_probe(fitter, rows) for rows in draws] for fitter in fitters])
        for weighting, weighted_scores in zip(("balanced", "long-tailed"), np.moveaxis(scores, 2, 0), strict=True):
            baseline = max(weighted_scores[:2], key=np.mean)
            adjusted_gains, sampled_gains, default_gains = weighted_scores[2:] - baseline
            yield Row(
                f"`{name}`, {weighting} test",
                format_gains(default_gains),
                f"class weights: {baseline.mean():.1f}",
                f"logit adjustment: {adjusted_gains.mean():+z.1f}; embedding sampling: {sampled_gains.mean():+z.1f}",
            )
