"""`predict`: run a model on the lake's samples, or on images and videos outside the lake."""

import math
from dataclasses import dataclass, field, replace

from siftlake import defaults
from siftlake.commands.base import PathArgument
from siftlake.commands.definition import define_command
from siftlake.commands.models import PredictOptions
from siftlake.errors import SiftlakeError
from siftlake.lake.queries import load_sample_hashes
from siftlake.lake.store import LakeLike
from siftlake.lake.writing import DatasetOutcome, begin_run
from siftlake.pipelines.datasets.dataset_scope import build_selection_filter, create_cluster
from siftlake.pipelines.datasets.image_loading import create_unreadable_error
from siftlake.pipelines.datasets.output_directory import require_empty_directory
from siftlake.pipelines.datasets.source_listing import list_source_temporarily
from siftlake.pipelines.ingestion.ingest import check_fps, check_source
from siftlake.pipelines.models.base import Model
from siftlake.pipelines.models.file_inference import FilePrediction, FilePredictor, VideoSegment
from siftlake.pipelines.models.loading import find_model, open_model_dataset
from siftlake.pipelines.models.prediction_store import find_unpredicted_samples, predict_and_store
from siftlake.tasks import get_task_spec


@dataclass(frozen=True, kw_only=True)
class PredictResult(DatasetOutcome):
    """The result of `predict`."""

    model: str  # the model's id
    task: str  # the model's task
    classes: list[str]  # the model's classes
    images: int  # images and video frames that were predicted
    already: int = 0  # samples that had a stored prediction from this model
    predictions: list[FilePrediction] | None = None  # for a source; the lake's are in its `predictions` view
    segments: list[VideoSegment] = field(default_factory=list)  # of a source's videos, from a classifier
    seconds: dict[str, dict[str, float]] = field(default_factory=dict)  # total segment length by video and class
    folder: str | None = None  # the output directory
    skipped: dict[str, str] = field(default_factory=dict)  # the reason for each file that could not be predicted


def validate_options(options: PredictOptions) -> None:
    """Raise SiftlakeError for an invalid value, or for an option that does not apply with or without `source`."""
    check_fps(options.fps)
    if not 0 <= options.smooth < math.inf:
        raise SiftlakeError(f"--smooth is a number of seconds from 0 up, not {options.smooth}.")
    inapplicable_values = (options.out, options.fps) if options.source is None else (options.where, options.ray)
    if any(inapplicable_values):
        raise SiftlakeError("--out and --fps go with a SOURCE, and --where and --ray go without one.")
    if options.task is not None:
        get_task_spec(options.task)


@define_command(PredictOptions, validate_options)
def predict(lake: LakeLike, options: PredictOptions) -> PredictResult:
    """Run `model`, by default the data set's current one, on the lake's samples or on the files at `source`.

    Without `source`, the predictions go to the `predictions` view, and are computed on the cluster `ray` if one is
    passed. With `source`, the lake is not changed: the predictions are returned, and written to the directory `out`.
    A classifier also divides each video into segments that are longer than `smooth` seconds.
    """
    snapshot = open_model_dataset(lake, options.dataset, options.model, options.where)
    model = find_model(snapshot, options.model, options.task, options.label_set, options.device)
    if not model.has_weights:
        raise model.create_no_weights_error()
    result = PredictResult(
        dataset=str(snapshot.dataset), model=model.id, task=model.config.task, classes=model.config.classes, images=0
    )
    if options.source is None:
        return _predict_lake_samples(model, options, result)
    return _predict_files(model, options.source, options, result)


def _predict_files(model: Model, source: PathArgument, options: PredictOptions, result: PredictResult) -> PredictResult:
    model_fps = model.config.fps
    if options.fps and model_fps and options.fps != model_fps:
        raise SiftlakeError(f"{model.id} takes {model_fps:g} frames a second. Leave out --fps.")
    output_directory = require_empty_directory(options.out) if options.out else None
    location = check_source(source)
    with list_source_temporarily(location, options.progress) as listing:
        predictor = FilePredictor(model, location, listing, options.fps or model_fps or defaults.FPS, options.smooth)
        predictor.predict(output_directory, options.progress)
    return replace(
        result,
        images=predictor.image_count,
        predictions=predictor.predictions,
        segments=predictor.segments,
        seconds=predictor.compute_class_durations(),
        folder=str(output_directory) if output_directory else None,
        skipped=predictor.skipped,
    )


def _predict_lake_samples(model: Model, options: PredictOptions, result: PredictResult) -> PredictResult:
    settings = {"model": model.id, "where": options.where}
    with begin_run(
        model.lake, "predict", result.dataset, settings, ("samples",), options.progress, resumable=True
    ) as run:
        snapshot = run.get_snapshot()
        samples = load_sample_hashes(snapshot).filter(build_selection_filter(snapshot, options.where))
        unpredicted = find_unpredicted_samples(snapshot, model.id, samples)
        resumed_count = run.written_row_counts["outputs"]
        # Every node of the cluster must be able to read the original files, so one of them is checked.
        origin_query = "SELECT origin FROM _present WHERE copy IS NULL LIMIT 1"
        required_files = snapshot.query_frame(origin_query)["origin"] if options.ray else ()
        cluster = create_cluster(options.ray, model.lake, *required_files, device=options.device)
        predict_and_store(run, model, unpredicted, result.skipped, options.progress, cluster)
        if len(unpredicted) == len(samples) and not run.written_row_counts:
            raise create_unreadable_error("No sample could be predicted", result.skipped)
        previous_count = len(samples) - len(unpredicted) - resumed_count
        return run.finish(replace(result, images=run.written_row_counts["outputs"], already=previous_count))
