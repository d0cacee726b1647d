"""`fill`: generate images for rare classes, and train on them only if they improve a held-out score."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from siftlake import defaults
from siftlake.arrays import get_evenly_spaced_indices
from siftlake.budget import TimeBudget, load_or_compute_json
from siftlake.commands.definition import define_command
from siftlake.commands.models import FillOptions
from siftlake.devices import resolve_device
from siftlake.errors import SiftlakeError
from siftlake.lake.queries import require_active_encoder
from siftlake.lake.snapshot import Snapshot, resolve_dataset
from siftlake.lake.store import LakeLike
from siftlake.lake.writing import DatasetOutcome, Run
from siftlake.pipelines.datasets.checkpoint_directory import open_checkpoint_directory
from siftlake.pipelines.datasets.dataset_scope import (
    begin_selection_run,
    encode_categories,
    infer_synthetic_task,
    load_samples,
    open_dataset,
)
from siftlake.pipelines.datasets.embedding_pool import load_pool
from siftlake.pipelines.datasets.weight_store import resolve_encoder_source
from siftlake.pipelines.embeddings.embed import resolve_encoder_name
from siftlake.pipelines.models.targets import attach_target_classes
from siftlake.pipelines.splits.automatic import assign_missing_splits
from siftlake.pipelines.synthetic.method_trial import MethodTrial
from siftlake.pipelines.synthetic.plan import GenerationPlan, count_training_images, plan_fills, plan_restyling
from siftlake.pipelines.synthetic.ratio_evaluation import SyntheticCandidates, evaluate_mixing_ratios
from siftlake.pipelines.synthetic.report import (
    ClassFills,
    compute_sharpness_auc,
    summarise_class,
    write_contact_sheet,
)
from siftlake.pipelines.synthetic.settings import build_run_settings, list_candidate_methods, validate_fill_options
from siftlake.pipelines.synthetic.writer import write_verdicts
from siftlake.pipelines.training.linear_probe import fit_final_probe
from siftlake.pipelines.training.training_data import TrainingData, load_training_data
from siftlake.ssl.encoders import load_encoder
from siftlake.ssl.precision import Engine
from siftlake.synthetic.filtering import SyntheticImageFilter
from siftlake.synthetic.mixing_ratios import MixingRatioScore, compute_inclusion_thresholds, select_best_ratio
from siftlake.synthetic.requests import GenerationMethod
from siftlake.synthetic.trial import TrialScore, select_method
from siftlake.tasks import TASK_SPECS

if TYPE_CHECKING:
    from siftlake.pipelines.synthetic.generation import ImageGenerator

# Fractions of the time budget that are reserved for evaluating the mixing ratios.
PROBE_EVALUATION_FRACTION = 0.15
NETWORK_EVALUATION_FRACTION = 0.5
REPORT_SECONDS = 5
MIN_RARE_VAL_IMAGES = 20
MAX_UNLABELLED_SAMPLES = 20_000  # for the neighbour projection, and for fine-tuning the diffusion model
MIN_CLASS_PROBABILITY = 0.8  # at which an unlabelled sample counts as a probable member of a class


@dataclass(frozen=True, kw_only=True)
class FillResult(DatasetOutcome):
    """The result of `fill`. A fill is a generated image."""

    task: str  # classify, detect or segment
    model: str  # the diffusion model
    encoder: str  # whose embeddings the filter, KID and a classifier's evaluation use
    classes: list[ClassFills]  # the classes below the target size
    figure: str  # the name of the metric in `shares`
    trial: list[TrialScore] = field(default_factory=list)  # each method's effect on common classes; may be empty
    method: str | None = None  # the generation method; None for a dry run, or if the trial rejected every method
    shares: list[MixingRatioScore] = field(default_factory=list)  # empty if no mixing ratio was evaluated
    share: float = 0  # the fraction of the fills that passed the filter, which training now uses
    used: int = 0  # the number of fills that training now uses
    sharpness_auc: float | None = None  # 0.5 if sharpness does not distinguish fills from their sources
    report: str | None = None  # the path of the contact sheet
    skipped: dict[str, str] = field(default_factory=dict)  # unreadable source image -> error message


@define_command(FillOptions, validate_fill_options)
def fill(lake: LakeLike, options: FillOptions) -> FillResult:
    """Generate images for the classes below a target size, and add them to the training split if they help.

    For class labels, a trial on the common classes first selects the method, and ends the run if none helps. For boxes
    and masks, rare objects are pasted into other training images. Several fractions of the fills are then compared with
    none, on held-out real samples; `share` sets the fraction instead. If any fill is used, the label set's earlier
    fills are replaced.

    With `restyle`, the sources are the labelled renders of that data set. With `dry_run`, only the plan is returned.
    """
    budget = TimeBudget(options.minutes)
    lake, dataset = open_dataset(lake, options.dataset, options.where)
    if options.dry_run:
        lake = lake.for_dry_run()
    split_notes = assign_missing_splits(lake, dataset, options.label_set, options.seed, options.progress)
    options = replace(options, device=resolve_device(options.device))
    model_name = resolve_encoder_name(options.model) or defaults.DIFFUSION_MODELS[options.device]
    settings = build_run_settings(options, model_name)
    with begin_selection_run(
        lake, "fill", dataset, settings, (), options.progress, seed=options.seed, resumable=True
    ) as run:
        snapshot = run.get_snapshot()
        task = infer_synthetic_task(snapshot, options.label_set)
        data = load_training_data(snapshot, task, options.label_set, options.where, background=False, fills=False)
        methods = list_candidate_methods(options, data.task)
        image_filter, unlabelled_counts = _create_filter(data, options.seed)
        data = _subsample_unlabelled(data)
        plan = _plan_generation(run, data, methods[0], options)
        real_counts = count_training_images(data)
        result = FillResult(
            dataset=dataset,
            split_notes=[] if options.dry_run else split_notes,
            task=data.task,
            model=model_name,
            encoder=data.pool.encoder,
            classes=[
                ClassFills(label, real_counts[label], deficit, unlabelled_counts.get(label))
                for label, deficit in plan.deficits.items()
            ],
            figure=TASK_SPECS[data.task].selection_metric_name,
        )
        if options.dry_run or not plan.deficits:
            return result

        from siftlake.engine.devices import translate_memory_errors
        from siftlake.pipelines.synthetic.diffusion import Diffuser
        from siftlake.pipelines.synthetic.generation import ImageGenerator

        encoder = _load_active_encoder(snapshot, options.device)
        source_ids = plan.sources.samples["id"].str.join().item()
        with (
            open_checkpoint_directory(run, source_ids) as checkpoint_directory,
            translate_memory_errors("Pass a smaller --size or --model."),
        ):
            diffuser = Diffuser(options, model_name, result.skipped)
            generator = ImageGenerator(run, diffuser, encoder, image_filter)
            trial_scores = _run_trial(plan, methods, generator, budget, checkpoint_directory)
            method_name = select_method(trial_scores) if trial_scores else plan.method.name
            result = replace(result, trial=trial_scores, method=method_name)
            if method_name:
                plan = replace(plan, method=next(method for method in methods if method.name == method_name))
                reserved_seconds = _compute_reserved_seconds(budget, data, plan, options)
                generator.generate_fills(plan, checkpoint_directory, budget, reserved_seconds)
                del generator, diffuser  # frees the diffusion model before the evaluation
                result = _select_fills(run, data, plan, result, options, checkpoint_directory)
            return run.finish(result, even_if_empty=True)


def _plan_generation(run: Run, data: TrainingData, method: GenerationMethod, options: FillOptions) -> GenerationPlan:
    snapshot = run.get_snapshot()
    if not options.restyle:
        return plan_fills(snapshot, data, method, options.per_class)
    renders = Snapshot(run.lake, run.history, resolve_dataset(run.history, options.restyle))
    return plan_restyling(snapshot, renders, data, method)


def _run_trial(
    plan: GenerationPlan,
    methods: list[GenerationMethod],
    generator: "ImageGenerator",
    budget: TimeBudget,
    checkpoint_directory: Path,
) -> list[TrialScore]:
    """Return a score for each of `methods`, or none if no trial applies. A resumed run reuses the scores."""
    options = generator.diffuser.options
    if options.share or not (TASK_SPECS[plan.task].has_class_label and plan.method.supports_trial):
        return []

    def score_methods() -> list[dict[str, Any]]:
        return list(map(asdict, MethodTrial(plan, options).score_methods(methods, generator, budget)))

    return [TrialScore(**row) for row in load_or_compute_json(checkpoint_directory / "trial.json", score_methods)]


def _can_evaluate_ratios(data: TrainingData, plan: GenerationPlan, options: FillOptions) -> bool:
    """Pasted objects are not evaluated unless val has enough images of their classes to reveal a loss."""
    if options.share or not plan.pastes_objects:
        return not options.share
    has_rare_class = pl.col("classes").list.set_intersection(list(plan.deficits)).list.len() > 0
    return len(data.val_samples.filter(has_rare_class)) >= MIN_RARE_VAL_IMAGES


def _compute_reserved_seconds(
    budget: TimeBudget, data: TrainingData, plan: GenerationPlan, options: FillOptions
) -> float:
    """Return the part of `budget` that generation must leave for the steps after it."""
    if not _can_evaluate_ratios(data, plan, options):
        return REPORT_SECONDS
    fraction = NETWORK_EVALUATION_FRACTION if TASK_SPECS[data.task].is_spatial else PROBE_EVALUATION_FRACTION
    return REPORT_SECONDS + fraction * budget.seconds


def _load_active_encoder(snapshot: Snapshot, device: str) -> Engine:
    encoder_key, model_name, _ = require_active_encoder(snapshot)
    if model_name:
        encoder = load_encoder(resolve_encoder_source(snapshot.lake, model_name), device)
        if encoder.spec.key == encoder_key:
            return encoder
    raise SiftlakeError(f"New images cannot be embedded with {encoder_key}. Run `siftlake embed --encoder NAME` first.")


def _create_filter(data: TrainingData, seed: int) -> tuple[SyntheticImageFilter, dict[str, int]]:
    """Return the filter, and how many unlabelled training samples its classifier assigns to each class."""
    real_pool = data.pool.select_samples(data.train_samples.filter(~pl.col("synthetic")))
    groups = encode_categories(real_pool.samples["group_id"])
    probe = fit_final_probe(data.pool, seed)[0] if TASK_SPECS[data.task].has_class_label else None
    if not probe:
        return SyntheticImageFilter(real_pool.vectors, groups, None), {}
    unlabelled_counts: dict[str, int] = {}
    is_unlabelled = data.pool.compute_mask(pl.col("trainable") & pl.col("label").is_null())
    if is_unlabelled.any():
        is_probable = probe.predict_probabilities(data.pool.vectors)[is_unlabelled] >= MIN_CLASS_PROBABILITY
        unlabelled_counts = dict(zip(data.classes, is_probable.sum(axis=0).tolist(), strict=True))
    return SyntheticImageFilter(real_pool.vectors, groups, probe.predict_probabilities), unlabelled_counts


def _subsample_unlabelled(data: TrainingData) -> TrainingData:
    """Return `data` with at most MAX_UNLABELLED_SAMPLES unlabelled samples, to free memory for the diffusion model."""
    labelled_ids = pl.concat([data.train_samples["id"], data.val_samples["id"]])
    is_retained = data.pool.compute_mask(pl.col("id").is_in(labelled_ids.implode())).copy()
    is_retained[get_evenly_spaced_indices(len(is_retained), MAX_UNLABELLED_SAMPLES)] = True
    return replace(data, embedded_pool=data.pool.filter(is_retained))


def _select_fills(
    run: Run,
    data: TrainingData,
    plan: GenerationPlan,
    result: FillResult,
    options: FillOptions,
    checkpoint_directory: Path,
) -> FillResult:
    """Choose the mixing ratio, store each fill's verdict, and return the completed `result`."""
    snapshot = run.get_snapshot()
    records = snapshot.query_frame(
        "SELECT sample_id AS id, label AS requested_label, sources, fault FROM _fills WHERE run = ? ORDER BY number",
        run.record.id,
    )
    samples = load_samples(snapshot, data.label_set, fills=True)
    samples = attach_target_classes(snapshot, samples, data.task, data.label_set)
    samples = records.join(samples.filter(~pl.col("withheld"), split="train"), on="id", maintain_order="left")
    fill_pool = load_pool(snapshot, samples)
    ratio = options.share or 0.0
    ratio_scores: list[MixingRatioScore] = []
    used_ids = pl.Series("id", [], pl.String)
    if fill_pool:
        thresholds = compute_inclusion_thresholds(encode_categories(fill_pool.samples["requested_label"]))
        if _can_evaluate_ratios(data, plan, options):
            source_ids = fill_pool.samples["sources"].to_list()
            candidates = SyntheticCandidates(fill_pool, thresholds, source_ids, plan.list_lora_training_ids())
            ratio_scores = evaluate_mixing_ratios(
                run, data, candidates, options.device, checkpoint_directory, options.progress
            )
        ratio = options.share or select_best_ratio(ratio_scores, expects_gain=bool(result.trial) or plan.pastes_objects)
        used_ids = fill_pool.samples["id"].filter(thresholds <= ratio)
    classes = [summarise_class(planned, data, records, fill_pool, used_ids) for planned in result.classes]
    result = replace(result, shares=ratio_scores, share=ratio, used=len(used_ids), classes=classes)
    if fill_pool:
        result = replace(result, sharpness_auc=compute_sharpness_auc(plan, fill_pool))
        result = replace(result, report=write_contact_sheet(run, plan, result, fill_pool, used_ids))
    write_verdicts(run, snapshot, data.label_set, records["id"].drop_nulls(), used_ids)
    return result
