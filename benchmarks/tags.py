"""Multi-label tags on `msrc`, with the classes in each mask as its tags, beside scikit-learn and cleanlab."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score, log_loss
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier

import siftlake
from benchmarks.harness import Row, Workspace
from siftlake.arrays import Floats, Mask
from siftlake.pipelines.datasets.tag_loading import encode_tags, list_tag_names, parse_tags

LABEL_SET = "tags"
SEEDS = range(3)
ERROR_RATES = (0.1, 0.3)  # of the images
BASELINE_PENALTIES = (10, 100, 1000)  # scikit-learn's C, on unit vectors
SAMPLES_QUERY = """
    SELECT id, split, group_id, vector,
           list_filter(list_transform(legend, lambda entry: entry.label), lambda name: name <> 'void') AS tags
    FROM samples JOIN masks ON id = sample_id JOIN embeddings USING (sample_id) ORDER BY path"""


class TaggedLake:
    """A copy of the lake of `msrc` with new splits. `is_true` has the (samples, tags) ground truth."""

    def __init__(self, workspace: Workspace, seed: int) -> None:
        template = workspace.scratch_directory / "msrc-tags"
        if not template.exists():
            siftlake.ingest(template, workspace.data_directory / "msrc")
            siftlake.embed(template)
        self.path = Path(shutil.copytree(template, workspace.create_empty_directory() / "lake"))
        siftlake.split(self.path, redraw=True, seed=seed)
        self.samples = siftlake.sql(self.path, SAMPLES_QUERY)
        self.tags = list_tag_names(self.samples["tags"])
        self.is_true = encode_tags(self.samples["tags"], self.tags)
        self.vectors = np.stack(self.samples["vector"].to_numpy())
        self.is_train, self.is_test = ((self.samples["split"] == name).to_numpy() for name in ("train", "test"))

    def import_tags(self, is_given: Mask) -> None:
        tag_lists = [np.array(self.tags)[row].tolist() for row in is_given]
        rows = self.samples.select(sample_id="id", tags=pl.Series(tag_lists, dtype=pl.List(pl.String)))
        siftlake.label(self.path, rows, label_set=LABEL_SET)

    def train_and_score(self, **options: Any) -> float:
        """Return the macro F1 of a new model's predictions against the true tags of the test split."""
        result = siftlake.train(self.path, task="tag", label_set=LABEL_SET, force=True, **options)
        query = f"""
            SELECT sample_id AS id, list(label) AS predicted FROM all_predictions WHERE model = '{result.model}'
            GROUP BY 1"""
        rows = self.samples.join(siftlake.sql(self.path, query), on="id", how="left", maintain_order="left")
        self.result = result
        return _compute_macro_f1(self.is_true[self.is_test], encode_tags(rows["predicted"], self.tags)[self.is_test])


def _compute_macro_f1(is_true: Mask, is_predicted: Mask) -> float:
    labels = np.flatnonzero((is_true | is_predicted).any(axis=0))
    return float(f1_score(is_true, is_predicted, labels=labels, average="macro"))


def _fit_baseline(vectors: Floats, is_given: Mask, groups: pl.Series) -> tuple[Any, Floats]:
    """Return one-vs-rest logistic regression with the C of the lowest log loss, and its out-of-fold probabilities."""
    models = [OneVsRestClassifier(LogisticRegression(C=penalty, max_iter=500)) for penalty in BASELINE_PENALTIES]
    folds = GroupKFold(5, shuffle=True, random_state=0)
    candidates = [
        cross_val_predict(model, vectors, is_given, groups=groups.to_numpy(), cv=folds, method="predict_proba")
        for model in models
    ]
    index = int(np.argmin([log_loss(is_given.ravel(), candidate.ravel()) for candidate in candidates]))
    return models[index], candidates[index]


def _plant_errors(is_true: Mask, rate: float, seed: int) -> Mask:
    """Return `is_true` with one tag dropped, added or swapped in the fraction `rate` of the rows."""
    rng, is_given = np.random.default_rng(seed), is_true.copy()
    for row in rng.permutation(np.flatnonzero(is_true.any(axis=1)))[: round(rate * len(is_true))]:
        kind = rng.choice(["drop", "add", "swap"])
        if kind != "add":
            is_given[row, rng.choice(np.flatnonzero(is_true[row]))] = False
        if kind != "drop":  # frequent tags are added more often, so that rarity does not reveal the error
            weights = is_true.sum(axis=0) * ~is_true[row]
            is_given[row, rng.choice(len(weights), p=weights / weights.sum())] = True
    return is_given


def _format_means(description: str, pairs: list[tuple[float, float]], baseline: str) -> Row:
    score, baseline_score = np.mean(pairs, axis=0)
    return Row(
        f"`msrc`, {description}", f"{score:.3f}", f"{baseline}: {baseline_score:.3f}", f"{score - baseline_score:+.3f}"
    )


def measure_training(workspace: Workspace) -> Iterator[Row]:
    """The probe's test scores, beside one-vs-rest logistic regression on the same embeddings."""
    fixed_f1, tuned_f1, precisions = [], [], []
    for seed in SEEDS:
        lake = TaggedLake(workspace, seed)
        lake.import_tags(lake.is_true)
        macro_f1 = lake.train_and_score(minutes=0)
        is_given, is_true = lake.is_true[lake.is_train], lake.is_true[lake.is_test]
        vectors = lake.vectors[lake.is_train]
        model, out_of_fold = _fit_baseline(vectors, is_given, lake.samples["group_id"].filter(lake.is_train))
        probabilities = model.fit(vectors, is_given).predict_proba(lake.vectors[lake.is_test])
        candidates = np.linspace(0.05, 0.95, 19)
        f1_scores = [f1_score(is_given, out_of_fold >= value, average=None, zero_division=0) for value in candidates]
        tuned_f1.append(
            (macro_f1, _compute_macro_f1(is_true, probabilities >= candidates[np.argmax(f1_scores, axis=0)]))
        )
        fixed_f1.append((macro_f1, _compute_macro_f1(is_true, probabilities >= 0.5)))
        occurs = is_true.any(axis=0)
        precisions.append(
            (lake.result.scores["test"].map, average_precision_score(is_true[:, occurs], probabilities[:, occurs]))
        )
    yield _format_means("probe, macro F1", fixed_f1, "scikit-learn at 0.5")
    yield _format_means("probe, macro F1", tuned_f1, "scikit-learn with cross-validated thresholds")
    yield _format_means("probe, mAP", precisions, "scikit-learn")


def measure_errors(workspace: Workspace) -> Iterator[Row]:
    """The detection of planted errors beside cleanlab's multi-label check, and the effect of `clean`."""
    from cleanlab.multilabel_classification.filter import find_label_issues

    for rate in (0, *ERROR_RATES):
        detections, corrections, effects = [], [], []
        for seed in SEEDS if rate else SEEDS[:1]:
            lake = TaggedLake(workspace, seed)
            is_given = _plant_errors(lake.is_true, rate, seed)
            is_wrong = (is_given != lake.is_true).any(axis=1)
            lake.import_tags(is_given)
            siftlake.audit(lake.path, label_set=LABEL_SET)
            issues = siftlake.sql(lake.path, "SELECT sample_id AS id, suggestion FROM issues WHERE kind = 'wrong_tags'")
            suggestions = lake.samples.join(issues, on="id", how="left", maintain_order="left")["suggestion"]
            # Ungrouped folds, as cleanlab's documentation uses. With the split's groups it flags far more.
            probabilities = _fit_baseline(lake.vectors, is_given, lake.samples["id"])[1]
            tag_lists = [np.flatnonzero(row).tolist() for row in is_given]
            flags = suggestions.is_not_null().to_numpy(), find_label_issues(tag_lists, probabilities, n_jobs=1)
            if not rate:
                detections.append((flags[0].mean(), flags[1].mean()))
                continue
            detections.append((f1_score(is_wrong, flags[0]), f1_score(is_wrong, flags[1])))
            is_exact = (encode_tags(parse_tags(suggestions), lake.tags) == lake.is_true).all(axis=1)
            corrections.append(is_exact[is_wrong & flags[0]].mean())
            uncleaned_f1 = lake.train_and_score(minutes=0)
            siftlake.clean(lake.path, label_set=LABEL_SET)
            effects.append((lake.train_and_score(minutes=0), uncleaned_f1))
        if not rate:
            yield _format_means("untouched, fraction of images flagged", detections, "cleanlab")
            continue
        yield _format_means(f"errors in {rate:.0%} of the images, F1 of the flags", detections, "cleanlab")
        yield Row("the same, found errors whose suggestion is exactly right", f"{np.mean(corrections):.0%}")
        yield _format_means("the same, test macro F1 after `clean`", effects, "without")


def measure_selection(workspace: Workspace) -> Iterator[Row]:
    """The labels that random picks need to match `select`, by mAP."""
    lake = TaggedLake(workspace, 0)
    lake.import_tags(lake.is_true)
    savings = siftlake.simulate(lake.path, n=120, label_set=LABEL_SET).strategies["herding"]
    yield Row(
        f"`msrc`, labels that random picks need to match up to {savings.labels[-1]} of `select`",
        f"{savings.ratio:.1f}x",
        f"95% interval {savings.low:.1f} to {savings.high:.1f}",
    )
