"""`study`: run repeated experiments on a lake's labels, and store each trial as a row of the `studies` view."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from siftlake import defaults
from siftlake.commands.definition import define_command
from siftlake.commands.models import StudyOptions
from siftlake.errors import SiftlakeError, check_minimum, get_choice
from siftlake.formats.tables.class_map import read_class_map, validate_renames
from siftlake.lake.queries import get_active_encoder
from siftlake.lake.runs import get_table_versions, read_runs
from siftlake.lake.snapshot import Snapshot, list_datasets, resolve_dataset
from siftlake.lake.store import Lake, LakeLike, make_safe_file_name
from siftlake.lake.writing import RunOutcome
from siftlake.pipelines.datasets.checkpoint_directory import check_training_options, open_checkpoint_directory
from siftlake.pipelines.datasets.dataset_scope import POOL_TABLES, begin_selection_run, open_dataset
from siftlake.pipelines.datasets.html import render_template
from siftlake.pipelines.embeddings.embed import embed, resolve_encoder_name
from siftlake.pipelines.score_formatting import MIN_SCORED_SAMPLES
from siftlake.pipelines.splits.automatic import assign_missing_splits
from siftlake.pipelines.studies.label_noise import run_noise_study
from siftlake.pipelines.studies.noise_classifiers import INITIALISATIONS, PRETRAINED, SELF_SUPERVISED
from siftlake.pipelines.studies.synthetic_ratio import run_synthetic_study
from siftlake.pipelines.studies.transfer import run_transfer_study
from siftlake.pipelines.studies.trial_store import Study, StudyFindings, StudySettings


class StudyKind(NamedTuple):
    run: Callable[[Study], StudyFindings]
    option_names: tuple[str, ...]  # the kind-specific options that it accepts


STUDY_KINDS = {
    "noise": StudyKind(run_noise_study, ("rates", "target", "encoder", "init", "seeds", "epochs", "size", "minutes")),
    "transfer": StudyKind(run_transfer_study, ("encoder", "against", "by", "map")),
    "synthetic": StudyKind(run_synthetic_study, ()),
}
KIND_SPECIFIC_OPTIONS = tuple(dict.fromkeys(name for kind in STUDY_KINDS.values() for name in kind.option_names))
DEFAULT_RATES = (0.1, 0.2, 0.4)
DEFAULT_SIGNED_RATES = (-0.5, -0.25, 0.25, 0.5)  # with --target
DEFAULT_SEED_COUNT = 10


@dataclass(frozen=True, kw_only=True)
class StudyResult(StudyFindings, RunOutcome):
    """The result of `study`."""

    kind: str  # noise, transfer or synthetic
    dataset: str | None  # None if the study covered several data sets
    trials: int  # the number of models trained and scored
    resumed: int  # how many of `trials` an interrupted run had already finished
    report: str  # the path of the HTML report


def _validate_options(options: StudyOptions) -> None:
    kind = get_choice("study", options.kind, STUDY_KINDS)
    for name in KIND_SPECIFIC_OPTIONS:
        if name not in kind.option_names and getattr(options, name) not in (None, (), []):
            raise SiftlakeError(f"--{name} is not an option of `study {options.kind}`. Omit it.")
    if options.kind == "transfer" and ((options.by and options.against) or len(_list_unique(options.encoder)) > 1):
        raise SiftlakeError("`study transfer` accepts at most one --encoder, and either --by or --against.")
    check_training_options(options.minutes, options.epochs, options.size, None, options.device, 1)
    if options.seeds is not None:
        check_minimum("--seeds", options.seeds, 2)
    if SELF_SUPERVISED in _parse_initialisations(options) and options.minutes == 0:
        raise SiftlakeError(f"--minutes must be above 0 for --init {SELF_SUPERVISED}, which pretrains for that long.")
    _parse_rates(options)


@define_command(StudyOptions, _validate_options)
def study(lake: LakeLike, options: StudyOptions) -> StudyResult:
    """Run an experiment, and write an HTML report. No label, model or active encoder changes.

    `kind` is "noise" (the cost of wrong labels, and how much `clean` recovers), "transfer" (how a probe trained on one
    data set or site scores on the others) or "synthetic" (the effect of each fraction of the synthetic samples). An
    interrupted study is resumed by the same call, provided that the data has not changed.
    """
    lake, datasets = _open_datasets(lake, options)
    settings = _build_settings(options, datasets)
    split_notes = _embed_and_split(lake, datasets, options)
    dataset = datasets[0] if len(datasets) == 1 else None
    # A run resumes only with equal settings, so they include the seed and the versions of the data.
    data_versions = get_table_versions(read_runs(lake), dataset, set(POOL_TABLES) - {"vectors"})
    run_settings = asdict(settings) | {"seed": options.seed, "data": data_versions}
    progress = options.progress
    with (
        begin_selection_run(
            lake, "study", dataset, run_settings, (), progress, seed=options.seed, resumable=True
        ) as run,
        open_checkpoint_directory(run) as checkpoint_directory,
    ):
        state = Study(run, settings, checkpoint_directory, progress)
        findings = STUDY_KINDS[options.kind].run(state)
        state.commit()
        result = StudyResult(
            **vars(findings),
            kind=options.kind,
            dataset=dataset,
            trials=len(state.trials),
            resumed=state.resumed_count,
            report=str(lake.root / "reports" / f"{make_safe_file_name(run.record.id)}.html"),
        )
        _write_report(state, result)
        return replace(run.finish(result), split_notes=split_notes)


def _build_settings(options: StudyOptions, datasets: list[str]) -> StudySettings:
    return StudySettings(
        kind=options.kind,
        rates=_parse_rates(options),
        target=_list_unique(options.target),
        encoder=[str(resolve_encoder_name(name)) for name in _list_unique(options.encoder)],
        init=_parse_initialisations(options),
        seeds=DEFAULT_SEED_COUNT if options.seeds is None else options.seeds,
        epochs=options.epochs,
        size=options.size,
        minutes=defaults.MINUTES if options.minutes is None else options.minutes,
        datasets=datasets,
        by=options.by,
        map=validate_renames(read_class_map(Path(options.map).expanduser())) if options.map else {},
        device=options.device,
        where=options.where,
        label_set=options.label_set,
    )


def _parse_initialisations(options: StudyOptions) -> list[str]:
    names = [name.strip() for text in _list_unique(options.init) or [PRETRAINED] for name in text.split(",")]
    for name in names:
        get_choice("initialisation", name, dict.fromkeys(INITIALISATIONS))
    return _list_unique(names)


def _parse_rates(options: StudyOptions) -> list[float]:
    """Return the noise rates in ascending order, including the baseline 0."""
    is_signed = bool(options.target)
    default_rates = DEFAULT_SIGNED_RATES if is_signed else DEFAULT_RATES
    values = options.rates.split(",") if isinstance(options.rates, str) else options.rates or default_rates
    try:
        rates = sorted({0.0, *map(float, values)})
    except ValueError:
        rates = []
    if len(rates) < 2 or not all(-1 < rate < 1 and (is_signed or rate >= 0) for rate in rates):
        raise SiftlakeError(
            "--rates takes fractions below 1, such as 0.1,0.2. With --target they can be negative: --rates=-0.5,0.5."
        )
    return rates


def _list_unique(value: object) -> list[str]:
    """Return the distinct strings in an option that may be None, one value, or a list of values."""
    if value is None:
        return []
    return list(dict.fromkeys(map(str, value if isinstance(value, list | tuple) else [value])))


def _open_datasets(lake: LakeLike, options: StudyOptions) -> tuple[Lake, list[str]]:
    """Open the lake, and return the data sets that the study covers. Only a transfer without `by` has several."""
    if options.kind != "transfer" or options.by:
        lake, dataset = open_dataset(lake, options.dataset, options.where)
        return lake, [dataset]
    lake = Lake.open(lake)
    runs = read_runs(lake)
    labelled_datasets = [name for name in list_datasets(runs) if get_table_versions(runs, name, ["labels"])]
    names = [options.dataset] if options.dataset else []
    names += _list_unique(options.against) or labelled_datasets
    return lake, _list_unique([resolve_dataset(runs, name) for name in names] or [resolve_dataset(runs, None)])


def _embed_and_split(lake: Lake, datasets: list[str], options: StudyOptions) -> list[str]:
    """Embed each data set that has no encoder yet, and assign its missing splits. Return the notes on the splits."""
    split_notes: list[str] = []
    for dataset in datasets:
        if get_active_encoder(Snapshot(lake, read_runs(lake), dataset)) is None:
            embed(lake, dataset=dataset, objects=False, device=options.device, progress=options.progress)
        split_notes += assign_missing_splits(lake, dataset, options.label_set, options.seed, options.progress)
    return split_notes


def _write_report(state: Study, result: StudyResult) -> None:
    values = {
        "result": result,
        "trials": state.trials,
        "settings": state.settings,
        "quantile": np.quantile,
        "min_scored_samples": MIN_SCORED_SAMPLES,
    }
    state.run.lake.store_file(result.report, render_template(f"study_{result.kind}.html", values).encode())
