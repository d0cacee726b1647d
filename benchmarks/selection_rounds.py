"""Labels saved over rounds of `select` on the classification sets, with every label counted."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

import siftlake
from benchmarks import peers
from benchmarks.classification_sets import HELD_OUT_SETS, TUNING_SETS, get_classification_lake
from benchmarks.harness import Row, Workspace, load_samples_and_vectors
from benchmarks.pretraining import get_adapted_lake
from siftlake import defaults
from siftlake.active.context import SelectionContext, Strategy
from siftlake.active.holdout_schedule import count_holdout_picks
from siftlake.active.simulation import LearningCurves, compute_label_savings, sample_holdout_mask, simulate_rounds
from siftlake.active.strategies import STRATEGIES
from siftlake.arrays import Mask
from siftlake.index.neighbour_projection import fit_pool_structure
from siftlake.pipelines.active.simulation_models import create_probe_factory
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool
from siftlake.training.metrics.classification import compute_macro_f1

BUDGETS = [20, 40, 60, 80, 100, 150, 200]
RANDOM_BUDGETS = [10, 20, 40, 80, 160, 320, 640, 1280, 2560]
SEEDS = range(100, 105)  # the constants were chosen with other seeds
COMPARED_STRATEGIES = {name: STRATEGIES[name] for name in ("margin", "typiclust", "k-center")}
COMPARED_STRATEGIES["scikit-activeml's MaxHerding"] = peers.STRATEGIES["MaxHerding"]
# The description of each ratio, with the classifier of the picks and that of the random labels.
COMPARISONS = {
    "plain probe": ("plain", "plain"),
    "default probe": ("default", "default"),
    "whole loop": ("default", "plain"),
}


class Trial:
    """One seed's division of a set into a pool and held-out groups."""

    def __init__(self, pool: EmbeddingPool, seed: int, is_holdout: Mask | None = None) -> None:
        self.vectors, self.labels, self.seed = pool.vectors, encode_categories(pool.samples["label"]), seed
        if is_holdout is None:
            is_holdout = sample_holdout_mask(encode_categories(pool.samples["group_id"]), seed)
        self.is_holdout = is_holdout
        structure = fit_pool_structure(pool.vectors, np.flatnonzero(~self.is_holdout))
        self.fit_model = create_probe_factory(pool)(self.is_holdout, structure, seed)
        is_covered, rows = np.zeros(len(self.labels), bool), np.arange(len(self.labels))
        self.context = SelectionContext(pool.vectors, is_covered, ~self.is_holdout, rows, structure=structure)

    def score_plain_probe(self, is_labelled: Mask) -> float:
        labels = self.labels[is_labelled]
        predicted = np.full(self.is_holdout.sum(), labels[0])
        if len(set(labels)) > 1:
            predicted = (
                peers.create_probe().fit(self.vectors[is_labelled], labels).predict(self.vectors[self.is_holdout])
            )
        return compute_macro_f1(self.labels[self.is_holdout], predicted)


@dataclass(frozen=True)
class SetSimulation:
    trials: list[Trial]

    def simulate(self, strategy: Strategy, budgets: list[int], train_budgets: list[int]) -> dict[str, LearningCurves]:
        """Return the curves of the plain and the default probe, when `train_budgets` of the `budgets` go to train."""
        curves = {name: LearningCurves(budgets, budgets[-1]) for name in ("plain", "default")}
        for trial in self.trials:
            rounds = list(simulate_rounds(strategy, trial.context, trial.fit_model, train_budgets, trial.seed))
            curves["default"].add_seed(rounds)
            curves["plain"].add_seed((trial.score_plain_probe(mask), mask) for _, mask in rounds)
        return curves

    @cached_property
    def random_curves(self) -> dict[str, LearningCurves]:
        """Random selection spends every label on train, and continues to the size of the pool."""
        pool_size = min(int(trial.context.candidates.sum()) for trial in self.trials)
        budgets = sorted({min(budget, pool_size) for budget in RANDOM_BUDGETS})
        return self.simulate(STRATEGIES["random"], budgets, budgets)

    def compare_with_random(
        self, strategy: Strategy, random_curves: dict[str, LearningCurves]
    ) -> Iterator[tuple[str, Row, float]]:
        """Yield the name, the row and the ratio of each of COMPARISONS."""
        curves = self.simulate(strategy, BUDGETS, [budget - count_holdout_picks(budget, True) for budget in BUDGETS])
        for name, (classifier, random_classifier) in COMPARISONS.items():
            baseline = random_curves[random_classifier]
            savings = compute_label_savings(curves[classifier], baseline, np.zeros(1, bool))
            scores = " / ".join(f"{score:.1%}" for score in savings.scores)
            random_labels = "random needs " + " / ".join(f"{count:.0f}" for count in savings.to_match)
            ratio = f"{savings.ratio:.1f}x ({savings.low:.1f} to {savings.high:.1f})"
            yield name, Row(name, scores, random_labels, ratio), savings.ratio


def _copy_split_lake(workspace: Workspace, name: str) -> Path:
    lake = shutil.copytree(get_classification_lake(workspace, name), workspace.create_empty_directory() / "lake")
    siftlake.split(lake)
    return lake


def _load_labelled_pool(lake: Path) -> EmbeddingPool:
    pool = EmbeddingPool(*load_samples_and_vectors(lake), "")
    return pool.filter(pool.compute_mask(pl.col("label").is_not_null()))


def load_simulation(workspace: Workspace, name: str) -> SetSimulation:
    pool = _load_labelled_pool(_copy_split_lake(workspace, name))
    return SetSimulation([Trial(pool, seed) for seed in SEEDS])


def measure_savings(workspace: Workspace, strategies: dict[str, Strategy] | None = None) -> Iterator[Row]:
    """Compare each of `strategies`, by default `herding`, with random selection on every set."""
    ratios: dict[str, dict[str, float]] = {}
    for set_name in (*TUNING_SETS, *HELD_OUT_SETS):
        simulation = load_simulation(workspace, set_name)
        for strategy_name, strategy in (strategies or {"herding": STRATEGIES["herding"]}).items():
            for comparison, row, ratio in simulation.compare_with_random(strategy, simulation.random_curves):
                ratios.setdefault(f"{strategy_name}, {comparison}", {})[set_name] = ratio
                yield row._replace(description=f"`{set_name}`, {strategy_name}, {comparison}")
    for description, ratio_by_set in ratios.items():
        for scope, set_names in (("all sets", ratio_by_set), ("held-out sets", HELD_OUT_SETS)):
            values = [ratio_by_set[name] for name in set_names]
            yield Row(f"{description}, {scope}", "", "", f"median {np.median(values):.1f}x, worst {min(values):.1f}x")


def measure_adapted_loop(workspace: Workspace) -> Iterator[Row]:
    """Compare the loop on the encoder from `pretrain` with random labels on the default one, both scored on test."""

    def create_simulation(lake: Path) -> SetSimulation:
        pool = _load_labelled_pool(lake)
        return SetSimulation([Trial(pool, seed, pool.compute_mask(pl.col("split") != "train")) for seed in SEEDS])

    for name in (*TUNING_SETS, *HELD_OUT_SETS):
        lake = shutil.copytree(get_adapted_lake(workspace, name), workspace.create_empty_directory() / "lake")
        adapted_simulation = create_simulation(lake)
        siftlake.embed(lake, encoder=defaults.ENCODER)
        random_curves = create_simulation(lake).random_curves
        *_, (_, row, _) = adapted_simulation.compare_with_random(STRATEGIES["herding"], random_curves)
        yield row._replace(description=f"`{name}`, {row.description}")


def measure_other_strategies(workspace: Workspace) -> Iterator[Row]:
    return measure_savings(workspace, COMPARED_STRATEGIES)
