"""`simulate`: run the labelling loop on existing labels, and measure how many labels each strategy saves."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from siftlake import defaults
from siftlake.active.context import SelectionContext
from siftlake.active.holdout_schedule import count_holdout_picks
from siftlake.active.simulation import (
    LabelSavings,
    LearningCurves,
    compute_budgets,
    compute_label_savings,
    sample_holdout_mask,
    simulate_rounds,
)
from siftlake.active.strategies import STRATEGIES
from siftlake.commands.active import SimulateOptions
from siftlake.commands.definition import define_command
from siftlake.devices import check_device_name
from siftlake.errors import NotEnoughLabelsError, SiftlakeError, check_minimum, get_choice
from siftlake.index.neighbour_projection import fit_pool_structure
from siftlake.lake.store import LakeLike, make_safe_file_name
from siftlake.lake.writing import DatasetOutcome
from siftlake.pipelines.active.selection_context import find_pool_scenes
from siftlake.pipelines.active.simulation_models import (
    FitFunctionFactory,
    create_head_factory,
    create_probe_factory,
    create_tag_probe_factory,
)
from siftlake.pipelines.datasets.checkpoint_directory import open_checkpoint_directory
from siftlake.pipelines.datasets.dataset_scope import begin_selection_run, encode_categories, infer_task, open_dataset
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool
from siftlake.pipelines.datasets.html import render_template
from siftlake.pipelines.datasets.tag_loading import attach_tags
from siftlake.pipelines.splits.automatic import assign_missing_splits
from siftlake.pipelines.training.training_data import TrainingData, load_training_data
from siftlake.progress import track_progress
from siftlake.tasks import TASK_SPECS

BASELINE_STRATEGY = "random"
MIN_SAMPLE_COUNT = 40
MIN_FINAL_BUDGET = 8
RARE_CLASS_RATIO = 0.5  # of the mean class size
DEFAULT_LABELS_PER_CLASS = 20
DEFAULT_ANNOTATED_IMAGES = 32  # for boxes and masks


@dataclass(frozen=True)
class BudgetSchedule:
    """The label budgets of a simulation, which are evenly spaced on a log scale."""

    final_budget: int
    round_count: int
    span: int  # the ratio of the final budget to the first
    baseline_factor: int  # the baseline continues to this multiple of the final budget
    seed_count: int


@dataclass(frozen=True, kw_only=True)
class SimulateResult(DatasetOutcome):
    task: str  # the task that the labels imply
    figure: str  # the name of the metric
    samples: int  # labelled samples that took part
    seeds: int  # the number of repetitions
    strategies: dict[str, LabelSavings]  # by strategy name; random is last
    rare: list[str]  # the classes with under half the mean class size
    report: str  # the path of the HTML report


def validate_simulate_options(options: SimulateOptions) -> None:
    if options.n is not None:
        check_minimum("-n", options.n, MIN_FINAL_BUDGET)
    if options.seeds is not None:
        check_minimum("--seeds", options.seeds, 1)
    check_device_name(options.device)
    _parse_strategy_names(options)


@define_command(SimulateOptions, validate_simulate_options)
def simulate(lake: LakeLike, options: SimulateOptions) -> SimulateResult:
    """Simulate labelling from 0 to `n` labels with each `strategy` (or `all`) and with random selection.

    Every strategy trains the same model. Each seed holds out different groups of train and val for scoring, and the
    test split is not used. The learning curves are written to an HTML report.
    """
    where, label_set, progress = options.where, options.label_set, options.progress
    strategy_names = _parse_strategy_names(options)
    lake, dataset = open_dataset(lake, options.dataset, where)
    split_notes = assign_missing_splits(lake, dataset, label_set, options.seed, progress)
    settings = {
        "n": options.n,
        "strategy": strategy_names,
        "seeds": options.seeds,
        "where": where,
        "label_set": label_set,
    }
    with (
        begin_selection_run(lake, "simulate", dataset, settings, (), progress, seed=options.seed) as run,
        open_checkpoint_directory(run, run.record.inputs) as checkpoint_directory,
    ):
        task = infer_task(run.get_snapshot(), label_set)
        data = load_training_data(run.get_snapshot(), task, label_set, where, background=False, fills=False)
        pool = _select_labelled_pool(data)
        if TASK_SPECS[task].has_probe:
            if TASK_SPECS[task].has_tags:
                pool = replace(pool, samples=attach_tags(run.get_snapshot(), pool.samples, label_set))
            factory = create_tag_probe_factory(pool) if TASK_SPECS[task].has_tags else create_probe_factory(pool)
            final_budget = options.n or DEFAULT_LABELS_PER_CLASS * len(data.classes)
            schedule = BudgetSchedule(final_budget, 8, span=10, baseline_factor=12, seed_count=options.seeds or 5)
        else:
            pool, factory = create_head_factory(run, data, pool, options.device, checkpoint_directory, progress)
            final_budget = options.n or DEFAULT_ANNOTATED_IMAGES
            schedule = BudgetSchedule(final_budget, 3, span=4, baseline_factor=2, seed_count=options.seeds or 3)
        context = SelectionContext(
            pool.vectors,
            covered=np.zeros(len(pool.vectors), bool),
            candidates=np.ones(len(pool.vectors), bool),
            duplicate_groups=encode_categories(pool.samples["content_hash"]),
            scenes=find_pool_scenes(run.get_snapshot(), pool),
        )
        curves = _simulate_strategies(context, pool, factory, schedule, options, TASK_SPECS[task].has_class_label)
        rare_classes = _find_rare_classes(pool.samples["label"])
        is_rare = pool.compute_mask(pl.col("label").is_in(rare_classes))
        baseline = curves[BASELINE_STRATEGY]
        result = SimulateResult(
            dataset=dataset,
            task=task,
            figure=TASK_SPECS[task].selection_metric_name,
            samples=len(pool.samples),
            seeds=schedule.seed_count,
            strategies={name: compute_label_savings(curves[name], baseline, is_rare) for name in strategy_names},
            rare=rare_classes,
            report=str(lake.root / "reports" / f"{make_safe_file_name(run.record.id)}.html"),
        )
        lake.store_file(result.report, render_template("simulation.html", {"result": result, "log": np.log}).encode())
        return replace(run.finish(result, even_if_empty=True), split_notes=split_notes)


def _parse_strategy_names(options: SimulateOptions) -> list[str]:
    """Return the distinct strategy names in `options`, followed by the baseline."""
    values = [options.strategy] if isinstance(options.strategy, str) else options.strategy or [defaults.STRATEGY]
    names = [name.strip() for value in values for name in value.split(",")]
    for name in names:
        get_choice("strategy", name, STRATEGIES | {"all": None})
    names = [name for name in dict.fromkeys(STRATEGIES if "all" in names else names) if name != BASELINE_STRATEGY]
    if not names:
        raise SiftlakeError("Random selection is the baseline. Pass another --strategy to compare with it.")
    return [*names, BASELINE_STRATEGY]


def _select_labelled_pool(data: TrainingData) -> EmbeddingPool:
    samples = pl.concat([data.train_samples, data.val_samples]).filter(~pl.col("synthetic")).sort("path", "id")
    group_count = samples["group_id"].n_unique()
    if len(samples) < MIN_SAMPLE_COUNT or group_count < 2:
        raise NotEnoughLabelsError(
            f"A simulation needs {MIN_SAMPLE_COUNT} labelled samples outside test, in two videos or groups; "
            f"there are {len(samples)} in {group_count}. `siftlake outlook` needs fewer."
        )
    return data.pool.select_samples(samples)


def _find_rare_classes(labels: pl.Series) -> list[str]:
    frequencies = labels.drop_nulls().value_counts(normalize=True).sort("label")
    return frequencies.filter(pl.col("proportion") < RARE_CLASS_RATIO / pl.len())["label"].to_list()


def _simulate_strategies(
    context: SelectionContext,
    pool: EmbeddingPool,
    factory: FitFunctionFactory,
    schedule: BudgetSchedule,
    options: SimulateOptions,
    has_class_labels: bool,
) -> dict[str, LearningCurves]:
    seeds = [options.seed + 1000 * index for index in range(schedule.seed_count)]
    groups = encode_categories(pool.samples["group_id"])
    holdout_masks = [sample_holdout_mask(groups, seed) for seed in seeds]
    candidate_count = min(len(np.unique(context.duplicate_groups[~is_holdout])) for is_holdout in holdout_masks)
    final_budget = max(2, min(schedule.final_budget, candidate_count // 2))
    budgets = compute_budgets(final_budget / schedule.span, final_budget, schedule.round_count)
    extra_budgets = compute_budgets(
        final_budget,
        min(candidate_count, schedule.baseline_factor * final_budget),
        1 + round(np.log2(schedule.baseline_factor)),
    )
    baseline_budgets = sorted({*budgets, *extra_budgets})
    curves_by_name = {
        name: LearningCurves(baseline_budgets if name == BASELINE_STRATEGY else budgets, final_budget)
        for name in _parse_strategy_names(options)
    }
    total_count = len(seeds) * sum(len(curves.budgets) for curves in curves_by_name.values())
    done_count = 0
    for seed, is_holdout in zip(seeds, holdout_masks, strict=True):
        structure = fit_pool_structure(pool.vectors, np.flatnonzero(~is_holdout))
        seed_context = replace(context, candidates=~is_holdout, structure=structure)
        for name, curves in curves_by_name.items():
            fit_model = factory(is_holdout, structure, seed)
            train_budgets = curves.budgets  # only the baseline spends no labels on val and test
            if name != BASELINE_STRATEGY:
                train_budgets = [budget - count_holdout_picks(budget, has_class_labels) for budget in curves.budgets]
            rounds = simulate_rounds(STRATEGIES[name], seed_context, fit_model, train_budgets, seed)
            curves.add_seed(track_progress(rounds, "Simulating rounds", total_count, options.progress, done_count))
            done_count += len(curves.budgets)
    return curves_by_name
