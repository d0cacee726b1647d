"""The state that every study shares: its settings, and its trials, which are stored so that it can be resumed."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from siftlake.arrays import Floats, Ints
from siftlake.lake.writing import Run
from siftlake.pipelines.models.probe_model import create_probe_config
from siftlake.progress import Progress
from siftlake.synthetic.mixing_ratios import MixingRatioScore
from siftlake.training.metrics import classification
from siftlake.training.metrics.significance import RankTestResult
from siftlake.training.runtime import create_class_prediction

COMMIT_INTERVAL_SECONDS = 5
TRIAL_COLUMNS = ["arm", "seed", "samples", "metrics"]

Metrics = dict[str, Any]
TrialOutcome = tuple[int | None, Metrics]  # the number of samples scored, and the metrics


@dataclass(frozen=True)
class StudySettings:
    """A study's options with their defaults applied. The field names are stored as the settings of its run."""

    kind: str
    rates: list[float]
    target: list[str]
    encoder: list[str]
    init: list[str]
    seeds: int
    epochs: int | None
    size: int | None
    minutes: float
    datasets: list[str]
    by: str | None
    map: dict[str, str]
    device: str
    where: str | None
    label_set: str


@dataclass(frozen=True)
class StudyTrial:
    """One trained and scored model: a row of the `studies` view."""

    arm: dict[str, Any]  # the experimental condition
    seed: int | None
    samples: int | None  # the number of samples that it was scored on
    metrics: Metrics


@dataclass(frozen=True)
class StudyFindings:
    """What one kind of study concludes from its trials."""

    figure: str  # the name of the main metric
    summary: list[dict[str, Any]]  # one row per experimental condition
    tests: list[RankTestResult] = field(default_factory=list)  # noise: the significance tests
    shares: list[MixingRatioScore] = field(default_factory=list)  # synthetic: the score at each mixing ratio
    notes: list[str] = field(default_factory=list)  # conclusions and caveats


class Study:
    """A study in progress. It runs each trial at most once, also across interruptions."""

    def __init__(self, run: Run, settings: StudySettings, checkpoint_directory: Path, progress: Progress) -> None:
        self.run = run
        self.settings = settings
        self.checkpoint_directory = checkpoint_directory
        self.progress = progress
        self.seed = run.record.seed or 0
        self.trials: list[StudyTrial] = []

        stored_rows = run.get_snapshot().query_frame(
            "SELECT arm, seed, samples, metrics FROM _trials WHERE run = ?", run.record.id
        )
        self._rows = {row[:2]: row for row in stored_rows.iter_rows()}  # keyed by the arm's JSON and the seed
        self.resumed_count = len(self._rows)
        self._committed_count = len(self._rows)
        self._last_commit_time = time.monotonic()

    def run_trial(self, arm: dict[str, Any], seed: int | None, evaluate: Callable[[], TrialOutcome]) -> None:
        """Append the trial for `arm` and `seed` to `trials`. `evaluate` is called only if it is not stored yet."""
        key = json.dumps(arm), seed
        if key not in self._rows:
            sample_count, metrics = evaluate()
            self._rows[key] = *key, sample_count, json.dumps(metrics)
            if time.monotonic() - self._last_commit_time > COMMIT_INTERVAL_SECONDS:
                self.commit()
        _, _, sample_count, metrics_json = self._rows[key]
        self.trials.append(StudyTrial(arm, seed, sample_count, json.loads(metrics_json)))

    def commit(self) -> None:
        """Write the trials that are not stored yet."""
        new_rows = list(self._rows.values())[self._committed_count :]
        self.run.write("trials", pl.DataFrame(new_rows, TRIAL_COLUMNS, orient="row"), in_order=True)
        self._committed_count = len(self._rows)
        self._last_commit_time = time.monotonic()


def score_probabilities(
    probabilities: Floats, targets: Ints, groups: Ints, classes: list[str]
) -> classification.ClassificationScore:
    """Score `probabilities` of shape (samples, classes) against the class indices `targets`."""
    config = create_probe_config(classes)
    records = [
        classification.compute_sample_metrics(target, create_class_prediction(sample_probabilities), config)
        for target, sample_probabilities in zip(targets, probabilities, strict=True)
    ]
    return classification.compute_score(records, groups, config, -1)  # -1: the majority class is unknown
