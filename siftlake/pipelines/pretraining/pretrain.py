"""`pretrain`: train an encoder on the training images without their labels, and activate it if it scores better."""

import copy
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING

import polars as pl

from siftlake import defaults
from siftlake.budget import TimeBudget
from siftlake.commands.definition import define_command
from siftlake.commands.models import PretrainOptions
from siftlake.errors import SiftlakeError, format_names, get_choice
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot, list_datasets, resolve_dataset
from siftlake.lake.store import Lake, LakeLike
from siftlake.lake.writing import Run, RunOutcome
from siftlake.pipelines.datasets.checkpoint_directory import open_checkpoint_directory
from siftlake.pipelines.datasets.dataset_scope import (
    HOLDOUT_SPLITS,
    begin_selection_run,
    build_selection_filter,
    load_samples,
)
from siftlake.pipelines.datasets.image_loading import attach_uris
from siftlake.pipelines.datasets.weight_store import resolve_encoder_source, store_weight_directory
from siftlake.pipelines.embeddings.embed import embed, resolve_encoder_name
from siftlake.pipelines.models.base import SHORT_HASH
from siftlake.pipelines.models.exposure import exclude_exposed, is_exposed
from siftlake.pipelines.models.fitted_images import load_encoder_images, store_encoder_images
from siftlake.pipelines.pretraining.adaptation import AdapterSummary, write_adapted_encoder
from siftlake.pipelines.pretraining.encoder_comparison import EncoderTrial, run_encoder_trial, select_comparison_samples
from siftlake.pipelines.pretraining.trainer import (
    PretrainingConfig,
    PretrainingSummary,
    pretrain_backbone,
    set_up_pretraining,
)
from siftlake.pipelines.splits.automatic import assign_missing_splits
from siftlake.pipelines.training.config import check_shared_options, get_trainable_encoder, resolve_minutes
from siftlake.pipelines.training.curve_loggers import log_training_curves
from siftlake.pipelines.training.linear_probe import TRAINING_LABEL
from siftlake.ssl.encoders import load_encoder
from siftlake.ssl.feature_maps import has_feature_maps

if TYPE_CHECKING:
    from siftlake.pipelines.pretraining.anchors import Anchors
    from siftlake.ssl.backbone import Backbone

MIN_IMAGES = 16


@dataclass(frozen=True, kw_only=True)
class PretrainResult(RunOutcome):
    """The result of `pretrain`."""

    dataset: str | None  # None if there were several
    ok: bool = True  # False if training collapsed or diverged; then no encoder is stored
    name: str | None = None  # the value for `--encoder`: this run's id, or that of `judge`
    encoder: str | None = None  # the encoder's key
    folder: str | None = None  # the directory of the weights, relative to the lake
    learned: PretrainingSummary | None = None  # the training summary; None with `judge`
    adapter: AdapterSummary | None = None  # None with `backbone`, `scratch` or `judge`
    trials: dict[str, EncoderTrial] = field(default_factory=dict)  # the comparison with each data set's active encoder


def validate_options(options: PretrainOptions) -> None:
    """Raise SiftlakeError for an unknown method or preset, a value out of range, or conflicting options."""
    from siftlake.engine.augmentation_presets import PRESETS
    from siftlake.ssl.methods import METHODS

    check_shared_options(options)
    get_choice("method", options.method or defaults.METHOD, METHODS)
    get_choice("preset", options.preset, {"auto": None} | PRESETS)
    for flag, value in (("--minutes", options.minutes), ("--learning-rate", options.learning_rate)):
        if value is not None and not value > 0:
            raise SiftlakeError(f"{flag} must be above 0, not {value}.")
    if options.dataset and options.all_datasets:
        raise SiftlakeError("Pass --dataset or --all, not both.")


@define_command(PretrainOptions, validate_options)
def pretrain(lake: LakeLike, options: PretrainOptions) -> PretrainResult:
    """Fit an encoder by self-supervision, and activate it for each data set on whose val labels it scores better.

    By default the active encoder is adapted, and a small network is trained for that if time and labels allow. With
    `backbone` or `scratch`, the trained network alone is the encoder. Training stops after `minutes` or `epochs`,
    whichever comes first; with neither, after ten minutes. No image that shares a group with a val or test sample is
    used. With `judge`, the name of an encoder or of an earlier run, nothing is trained, and that encoder is compared.
    """
    budget = TimeBudget(resolve_minutes(options))
    progress = options.progress
    lake = Lake.open(lake)
    datasets = _select_datasets(lake, options)
    config = _create_config(options)
    progress("Loading the backbone", 0, 0)
    backbone = config.create_backbone(resolve_encoder_source(lake, config.backbone), options.seed)
    split_notes: list[str] = []
    for dataset in datasets:
        # The splits group duplicates by the embeddings.
        embed(lake, dataset=dataset, objects=False, device=options.device, progress=progress)
        split_notes += assign_missing_splits(lake, dataset, options.label_set, options.seed, progress)

    result = PretrainResult(dataset=datasets[0] if len(datasets) == 1 else None, split_notes=split_notes)
    if not (options.backbone or options.scratch or options.judge):
        always_trains = bool(options.method or options.epochs or options.learning_rate)
        base_encoder = _select_base_encoder(lake, datasets[0], options.device)
        config = replace(config, base_encoder=base_encoder, always_trains=always_trains)
    settings = {"judge": config.backbone} if options.judge else asdict(config)
    settings |= {"datasets": datasets, "domain": options.domain, "where": options.where, "label_set": options.label_set}
    with begin_selection_run(lake, "pretrain", result.dataset, settings, (), progress, seed=options.seed) as run:
        samples_by_dataset = {name: _load_samples(run.get_snapshot(name), options.label_set) for name in datasets}
        if options.judge:
            result = _run_trials(run, result, samples_by_dataset, config.backbone, options)
            return run.finish(result, even_if_empty=True)
        with log_training_curves(run, options, settings):
            return _train_and_finish(run, result, samples_by_dataset, config, backbone, budget, options)


def _create_config(options: PretrainOptions) -> PretrainingConfig:
    return PretrainingConfig(
        method=options.method or defaults.METHOD,
        backbone=resolve_encoder_name(options.judge or options.backbone or defaults.BACKBONE) or "",
        scratch=options.scratch,
        preset=options.preset,
        size=options.size,
        batch=options.batch,
        learning_rate=options.learning_rate,
        minutes=resolve_minutes(options),
        epochs=options.epochs,
        device=options.device,
        devices=options.devices,
    )


def _select_base_encoder(lake: Lake, dataset: str, device: str) -> str:
    """Return the encoder to adapt. One from an earlier run is replaced, since it may have seen held-out images."""
    snapshot = Snapshot(lake, read_runs(lake), dataset)
    name = get_trainable_encoder(snapshot)
    is_adaptable = load_encoder_images(snapshot, name).is_empty() and has_feature_maps(load_encoder(name, device))
    return name if is_adaptable else defaults.ENCODER


def _select_datasets(lake: Lake, options: PretrainOptions) -> list[str]:
    """Return the sorted names of the data sets that have a sample matching `dataset`, `domain` and `where`."""
    snapshot = Snapshot(lake, read_runs(lake))
    spans_datasets = options.all_datasets or (options.domain and not options.dataset)
    datasets = list_datasets(snapshot.runs) if spans_datasets else []
    datasets = datasets or [resolve_dataset(snapshot.runs, options.dataset)]
    samples = snapshot.query_frame("SELECT id, dataset, domain FROM _present WHERE dataset IN ?", datasets)
    if options.domain and options.domain not in samples["domain"]:
        domains = format_names(samples["domain"].drop_nulls().unique().sort()) or "none; `ingest --domain` sets one"
        raise SiftlakeError(f"No sample has the domain {options.domain!r}. The domains are {domains}.")
    selected_datasets = samples.filter(_build_sample_filter(snapshot, options))["dataset"].unique().sort().to_list()
    if not selected_datasets:
        raise SiftlakeError("No sample matches all of --dataset, --domain and --where. Relax one of them.")
    return selected_datasets


def _build_sample_filter(snapshot: Snapshot, options: PretrainOptions) -> pl.Expr:
    """Return a predicate on `id` for the samples that match `domain` and `where`."""
    is_selected = build_selection_filter(snapshot, options.where)
    if options.domain is None:
        return is_selected
    domain_ids = snapshot.query_frame("SELECT id FROM _present WHERE domain = ?", options.domain)["id"]
    return is_selected & pl.col("id").is_in(domain_ids.implode())


def _load_samples(snapshot: Snapshot, label_set: str) -> pl.DataFrame:
    """Return the data set's samples with the columns `trainable` and `uris`."""
    from siftlake.pipelines.datasets.duplicate_graph import flag_trainable_samples

    return attach_uris(snapshot, flag_trainable_samples(snapshot, load_samples(snapshot, label_set))[0])


def _select_images(run: Run, samples_by_dataset: dict[str, pl.DataFrame], options: PretrainOptions) -> pl.DataFrame:
    """Return the distinct real training images that share no group with a held-out sample of any data set."""
    lake_snapshot = Snapshot(run.lake, run.get_snapshot().runs, None, run.record.id)
    query = "SELECT dataset, content_hash FROM samples WHERE split IN ?"
    holdout_samples = lake_snapshot.query_frame(query, list(HOLDOUT_SPLITS))
    holdout_images = holdout_samples.select("dataset", short_hash=SHORT_HASH)
    images = (
        pl.concat(
            samples.filter(~is_exposed(run.get_snapshot(dataset), holdout_images))
            for dataset, samples in samples_by_dataset.items()
        )
        .filter("trainable", ~pl.col("synthetic"), _build_sample_filter(lake_snapshot, options))
        .join(holdout_samples, on="content_hash", how="anti")
        .unique("content_hash")
        .sort("content_hash")
    )
    if len(images) < MIN_IMAGES:
        raise SiftlakeError(
            f"Pretraining needs at least {MIN_IMAGES} distinct training images outside the groups of val and test, "
            f"and there are {len(images)}. Ingest more; it seldom helps with fewer than a thousand."
        )
    return images


def _train_and_finish(
    run: Run,
    result: PretrainResult,
    samples_by_dataset: dict[str, pl.DataFrame],
    config: PretrainingConfig,
    backbone: "Backbone",
    budget: TimeBudget,
    options: PretrainOptions,
) -> PretrainResult:
    """Fit the encoder, store and compare it unless training failed, and finish `run` before its checkpoints go."""
    from siftlake.pipelines.pretraining.anchors import encode_anchors
    from siftlake.pipelines.training.flip_policy import load_labelled_patches

    images = _select_images(run, samples_by_dataset, options)
    with open_checkpoint_directory(run, images["content_hash"].str.join().item()) as directory:
        patch_sets = (
            load_labelled_patches(run.get_snapshot(dataset), samples, options.label_set, budget)
            for dataset, samples in samples_by_dataset.items()
        )
        anchors, embedding_seconds = None, 0.0
        if config.base_encoder:
            anchors = encode_anchors(images, config.base_encoder, config.device, budget, options.progress)
            embedding_seconds = anchors.seconds_per_image * _count_images_to_embed(samples_by_dataset, anchors)
        setup = set_up_pretraining(config, backbone, images, directory, budget, patch_sets, embedding_seconds)
        backbones, summary = [backbone], setup.summary
        if setup.plan.trains_network:
            backbones += [copy.deepcopy(backbone)] if anchors else []
            monitor_samples = _select_monitor_samples(run, samples_by_dataset, config)
            summary = pretrain_backbone(
                config, backbone, setup, images, monitor_samples, directory, budget, options.seed, options.progress
            )
        result = replace(result, learned=summary, ok=summary.failure is None)
        if not result.ok:
            return run.finish(result, even_if_empty=True)
        if anchors:
            adapter = write_adapted_encoder(
                run, config, setup, backbones, anchors, directory / "encoder", budget, options
            )
            result = replace(result, adapter=adapter)
        else:
            backbone.save(directory / "encoder")
        store_encoder_images(run, images)
        result = replace(result, folder=store_weight_directory(run.lake, directory / "encoder"))
        return run.finish(_run_trials(run, result, samples_by_dataset, run.record.id, options), even_if_empty=True)


def _count_images_to_embed(samples_by_dataset: dict[str, pl.DataFrame], anchors: "Anchors") -> int:
    """Return how many images an adapted encoder must still embed if it wins every comparison that the labels allow."""
    return sum(
        len(samples.join(anchors.samples, on="content_hash", how="anti"))
        for samples in samples_by_dataset.values()
        if select_comparison_samples(samples, defaults.SEED).any()
    )


def _select_monitor_samples(
    run: Run, samples_by_dataset: dict[str, pl.DataFrame], config: PretrainingConfig
) -> pl.DataFrame:
    """Return the samples of the data set with the most labels, without the val ones that the backbone has seen."""
    dataset = max(samples_by_dataset, key=lambda name: samples_by_dataset[name]["label"].count())
    initial_encoders = [] if config.scratch else [config.backbone]
    return exclude_exposed(run.get_snapshot(dataset), samples_by_dataset[dataset], TRAINING_LABEL, *initial_encoders)


def _run_trials(
    run: Run, result: PretrainResult, samples_by_dataset: dict[str, pl.DataFrame], name: str, options: PretrainOptions
) -> PretrainResult:
    """Return `result` with the comparison of the encoder `name` against each data set's active encoder."""
    source = str(run.lake.fetch_file(result.folder)) if result.folder else resolve_encoder_source(run.lake, name)
    engine = load_encoder(source, options.device)
    trials = {
        dataset: run_encoder_trial(run, dataset, samples, engine, name, options.seed, options.progress)
        for dataset, samples in samples_by_dataset.items()
    }
    return replace(result, name=name, encoder=engine.spec.key, trials=trials)
