"""What `propose --from classes` saves: its accuracy in labels, and its effect on the first rounds of `select`."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

import siftlake
from benchmarks.harness import Row, Workspace, load_samples_and_vectors
from siftlake.arrays import get_evenly_spaced_indices
from siftlake.training.trainers.linear_probe import ProbeHyperparameters, fit_with_hyperparameters

# Set -> its class directories, the number of images to use, and the labels per round.
SETS = {"flowers": ("flowers", 300, 10), "plantdoc": ("plantdoc/train", 560, 50), "sonar": ("sonar", 200, 20)}
ROUND_COUNT, SEED_COUNT, RANDOM_DRAW_COUNT = 3, 3, 10


def create_unlabelled_lake(workspace: Workspace, name: str) -> tuple[Path, list[str]]:
    """Return an embedded lake of a sample of the set, whose paths start with the class, and the class names."""
    source, image_count, _ = SETS[name]
    lake, directory = workspace.scratch_directory / f"zero-shot-{name}", workspace.scratch_directory / name
    if not lake.exists():
        paths = sorted(path for path in (workspace.data_directory / source).glob("*/*") if path.is_file())
        for path in (paths[index] for index in get_evenly_spaced_indices(len(paths), image_count)):
            (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, directory / path.parent.name)
        siftlake.ingest(lake, directory)
        siftlake.embed(lake)
        siftlake.split(lake, val=0, test=0)
    return lake, sorted(path.name for path in directory.iterdir())


def score_probe(vectors, labels, rows) -> float:
    """Return the accuracy on the other samples of a probe that is fitted on `rows`."""
    probe = fit_with_hyperparameters(ProbeHyperparameters(10.0), vectors[rows], labels[rows], labels.max() + 1)
    return np.delete(probe.predict_probabilities(vectors).argmax(axis=1) == labels, rows).mean()


def count_random_labels_to_match(vectors, labels, accuracy: float) -> str:
    rng, count = np.random.default_rng(0), 2
    while count < len(labels) * 0.8:
        draws = (rng.choice(len(labels), count, replace=False) for _ in range(RANDOM_DRAW_COUNT))
        if np.mean([score_probe(vectors, labels, rows) for rows in draws]) >= accuracy:
            return str(count)
        count = int(count * 1.3) + 1
    return f"over {int(len(labels) * 0.8)}"


def run_rounds(workspace, template, truth, vectors, labels, count) -> np.ndarray:
    """Return the mean (rounds, 2) fraction of right suggestions, and accuracy of a probe on the labels so far."""
    results = np.zeros((SEED_COUNT, ROUND_COUNT, 2))
    for seed in range(SEED_COUNT):
        lake, labelled_ids = shutil.copytree(template, workspace.create_empty_directory(), dirs_exist_ok=True), []
        for round_index in range(ROUND_COUNT):
            siftlake.select(lake, count, seed=seed)
            queue = siftlake.sql(lake, "SELECT sample_id AS id, suggestion FROM queue").join(truth, on="id")
            siftlake.annotate(lake, annotator="simulated", labels=dict(queue.select("id", "truth").iter_rows()))
            labelled_ids += queue["id"].to_list()
            accuracy = score_probe(vectors, labels, np.flatnonzero(truth["id"].is_in(labelled_ids)))
            results[seed, round_index] = queue["suggestion"].eq_missing(queue["truth"]).mean(), accuracy
    return results.mean(axis=0)


def measure_saved_labels(workspace: Workspace, names=tuple(SETS)) -> Iterator[Row]:
    for name in names:
        plain_lake, classes = create_unlabelled_lake(workspace, name)
        samples, vectors = load_samples_and_vectors(plain_lake)
        truth = samples.select("id", truth=pl.col("path").str.split("/").list.first())
        labels = np.searchsorted(classes, truth["truth"].to_numpy())
        if not (lake := plain_lake.with_name(f"{plain_lake.name}-proposed")).exists():
            siftlake.propose(shutil.copytree(plain_lake, lake), classes)
        predictions = siftlake.sql(lake, "SELECT sample_id AS id, label FROM predictions").join(truth, on="id")
        accuracy = (predictions["label"] == predictions["truth"]).mean()
        label_count = count_random_labels_to_match(vectors, labels, accuracy)
        yield Row(f"`{name}`, zero-shot accuracy", f"{accuracy:.1%}", f"a probe needs {label_count} random labels")
        results = [run_rounds(workspace, path, truth, vectors, labels, SETS[name][2]) for path in (lake, plain_lake)]
        for column, description in enumerate(("right suggestions", "accuracy of a probe on the picks")):
            cells = (", ".join(f"{value:.0%}" for value in result[:, column]) for result in results)
            yield Row(f"`{name}`, {description}, rounds of {SETS[name][2]}", *cells)
