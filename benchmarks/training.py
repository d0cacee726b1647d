"""The scores and speed of `train` under default settings, beside the plain script in `plain_training`."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import siftlake
from benchmarks.harness import Row, Workspace, time_module, time_siftlake

PLAIN_MINUTES = 5
METRIC_NAMES = {"classify": "macro_f1", "segment": "miou", "detect": "map50"}


class TrainingSet(NamedTuple):
    task: str
    plain_size: int  # the baseline's longer side
    minutes: float  # for the absolute score
    holdout_fractions: tuple[float, float] | None = None  # val and test, if the set declares no splits


# Where no splits are declared, the default tenth would make a test split too small to score.
TRAINING_SETS = {
    "pcb": TrainingSet("detect", 320, 10),
    "bccd": TrainingSet("detect", 256, 10),
    "pennfudan": TrainingSet("detect", 256, 5, (0.1, 0.25)),
    "camvid": TrainingSet("segment", 384, 20),
    "magnetic_tile": TrainingSet("classify", 160, 5, (0.15, 0.25)),
}


def create_annotated_lake(workspace: Workspace, name: str, is_embedded: bool = True) -> Path:
    """Return a new copy of the lake of the data set `name`."""
    if not (lake := workspace.scratch_directory / f"{name}-annotated-{is_embedded}").exists():
        labels = "folders" if name in ("flowers", "magnetic_tile") else None
        siftlake.ingest(lake, workspace.data_directory / name, labels=labels)
        if is_embedded:
            siftlake.embed(lake)
    return shutil.copytree(lake, workspace.create_empty_directory(), dirs_exist_ok=True)


def measure_speed(workspace: Workspace) -> Iterator[Row]:
    """`train` gets half the time of the plain script, including start-up and scoring, to reach its test score."""
    for name, training_set in TRAINING_SETS.items():
        lake, task = create_split_lake(workspace, name), training_set.task
        plain = time_module("benchmarks.plain_training", lake, task, training_set.plain_size, PLAIN_MINUTES).output
        description, score = _train(lake, name, PLAIN_MINUTES / 2)
        plain_score = plain[METRIC_NAMES[task]]
        baseline = f"{plain_score:.1%} in {60 * PLAIN_MINUTES} s"
        yield Row(description, f"{score:.1%}", baseline, "reached" if score >= plain_score else "not reached")


def measure_scores(workspace: Workspace) -> Iterator[Row]:
    for name, training_set in TRAINING_SETS.items():
        lake, baseline = create_split_lake(workspace, name), ""
        if training_set.task == "classify":
            probe = time_siftlake(lake, "train", "--minutes", 0).output["scores"]["test"]
            baseline = f"probe: {probe['macro_f1']:.1%}"
        description, score = _train(lake, name, training_set.minutes)
        yield Row(description, f"{score:.1%}", baseline)


def create_split_lake(workspace: Workspace, name: str) -> Path:
    training_set = TRAINING_SETS[name]
    lake = create_annotated_lake(workspace, name, is_embedded=training_set.task == "classify")
    if training_set.holdout_fractions:
        siftlake.split(lake, val=training_set.holdout_fractions[0], test=training_set.holdout_fractions[1])
    return lake


def _train(lake: Path, name: str, minutes: float) -> tuple[str, float]:
    """Return a description of the run, and its test score."""
    timing = time_siftlake(lake, "train", "--minutes", minutes)
    result, metric_name = timing.output, METRIC_NAMES[TRAINING_SETS[name].task]
    training_fraction = sum(stage["seconds"] for stage in result["stages"]) / timing.seconds
    plan = result["plan"]
    model = f"{plan['encoder']}{', frozen,' * plan['frozen']} at {max(plan['canvas'])} px" if plan else "the probe"
    description = f"`{name}` {metric_name} in {timing.seconds:.0f} s, {training_fraction:.0%} of it training; {model}"
    return description, result["scores"]["test"][metric_name]
