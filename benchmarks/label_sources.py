"""The gain in label-error F1 from a second encoder, and from a network's out-of-fold predictions."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.metrics import f1_score

import siftlake
from benchmarks.classification_sets import HELD_OUT_SETS
from benchmarks.harness import Row, Workspace, load_samples_and_vectors
from benchmarks.pretraining import get_adapted_lake
from siftlake import defaults
from siftlake.curation.corruption import add_uniform_noise
from siftlake.pipelines.datasets.dataset_scope import encode_categories

SETS = (*HELD_OUT_SETS, "pcb_crops", "solar_cells")
NETWORK_SETS = ("digits", "pcb_crops")
NOISE_RATE = 0.1
LABEL_SET = "noisy"
NETWORK_NAME = "folds"


def measure_sources(workspace: Workspace) -> Iterator[Row]:
    """The default encoder is the active one in every case."""
    for name in SETS:
        adapted_lake = get_adapted_lake(workspace, name)
        lake, samples = _copy_with_noisy_labels(workspace, adapted_lake, keeps_adapted_encoder=False)
        baseline = f"one encoder: {_score_audit(lake, samples):.3f}"
        if name in NETWORK_SETS:
            _import_fold_predictions(workspace, lake)
            yield Row(f"`{name}`, with a network", f"{_score_audit(lake, samples, NETWORK_NAME):.3f}", baseline)
        lake, samples = _copy_with_noisy_labels(workspace, adapted_lake, keeps_adapted_encoder=True)
        yield Row(f"`{name}`, with the adapted encoder", f"{_score_audit(lake, samples):.3f}", baseline)


def _copy_with_noisy_labels(
    workspace: Workspace, source_lake: Path, keeps_adapted_encoder: bool
) -> tuple[Path, pl.DataFrame]:
    """Return the copy, and each sample's `id`, noisy `label` and whether that `is_wrong`."""
    lake = shutil.copytree(source_lake, workspace.create_empty_directory() / "lake")
    if keeps_adapted_encoder:
        siftlake.embed(lake, encoder=defaults.ENCODER)
    else:
        siftlake.undo(lake, siftlake.history(lake).runs[-1].id)
    samples = load_samples_and_vectors(lake)[0].drop_nulls("label")
    classes, true_labels = samples["label"].unique().sort(), encode_categories(samples["label"])
    labels = add_uniform_noise(true_labels, NOISE_RATE, len(classes), np.random.default_rng(0))
    samples = samples.select("id", label=classes[labels], is_wrong=labels != true_labels)
    samples.select("label", sample_id="id").write_csv(table_path := lake.parent / "labels.csv")
    siftlake.label(lake, table_path, label_set=LABEL_SET)
    return lake, samples


def _import_fold_predictions(workspace: Workspace, lake: Path) -> None:
    """Fine-tune ResNet-18 on each half of the training groups, and import its predictions for the other half."""
    tables = []
    for fold in range(2):
        fold_lake = shutil.copytree(lake, workspace.create_empty_directory() / "lake")
        where = f"hash(group_id) % 2 = {fold}"
        siftlake.train(fold_lake, label_set=LABEL_SET, where=where, encoder=defaults.BACKBONE, size=64, epochs=10)
        siftlake.predict(fold_lake, label_set=LABEL_SET)
        query = f"SELECT sample_id, label, confidence FROM predictions JOIN samples ON id = sample_id WHERE NOT {where}"
        tables.append(siftlake.sql(fold_lake, query))
    pl.concat(tables).write_csv(table_path := lake.parent / "predictions.csv")
    siftlake.import_predictions(lake, table_path, model=NETWORK_NAME, label_set=LABEL_SET)


def _score_audit(lake: Path, samples: pl.DataFrame, model: str | None = None) -> float:
    siftlake.audit(lake, label_set=LABEL_SET, model=model)
    flagged_ids = siftlake.sql(lake, "SELECT sample_id FROM issues WHERE kind = 'label'").to_series()
    return f1_score(samples["is_wrong"], samples["id"].is_in(flagged_ids.implode()))
