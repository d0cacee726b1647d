"""`run`: the main workflow, from a directory of images to a report and the next batch to label."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from siftlake import defaults
from siftlake.commands.active import SelectOptions
from siftlake.commands.curation import AuditOptions, ReportOptions
from siftlake.commands.data import EmbedOptions, IngestOptions, RunOptions
from siftlake.commands.definition import define_command
from siftlake.errors import NotEnoughLabelsError
from siftlake.formats.embedding_file import read_vectors
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake, LakeLike
from siftlake.pipelines.active.select import SelectResult, select
from siftlake.pipelines.curation.audit import AuditResult, audit
from siftlake.pipelines.datasets.dataset_scope import is_tag_label_set
from siftlake.pipelines.datasets.vector_index import LakeIndex
from siftlake.pipelines.datasets.weight_store import resolve_encoder_source
from siftlake.pipelines.embeddings.embed import EmbedResult, embed, is_vector_file, resolve_encoder_name
from siftlake.pipelines.ingestion.ingest import IngestResult, ingest
from siftlake.pipelines.report import report
from siftlake.pipelines.training.train import TrainResult, train
from siftlake.ssl.callable_engine import CallableEngine
from siftlake.ssl.encoders import load_encoder
from siftlake.ssl.precision import select_precision
from siftlake.tasks import CLASSIFY, TAG


@dataclass(frozen=True)
class RunResult:
    """The result of `run` and `demo`."""

    dataset: str  # the data set that the images were added to
    ingest: IngestResult  # the result of the ingest step
    embed: EmbedResult  # the result of the embed step
    audit: AuditResult  # the result of the audit step
    select: SelectResult  # the result of the select step
    train: TrainResult[Any] | None  # None if there are too few class labels or tags for a linear probe
    report: str  # the path of the HTML report


def _validate_options(options: RunOptions) -> None:
    ingest.validate(**options.get_arguments(IngestOptions))
    embed.validate(**options.get_arguments(EmbedOptions))
    select.validate(**options.get_arguments(SelectOptions))


@define_command(RunOptions, _validate_options)
def run(lake: LakeLike, options: RunOptions) -> RunResult:
    """Ingest, embed and audit `source`, fill the queue up to `n` samples, train a linear probe, and write the report.

    Training is skipped while there are too few labels. Each step is a separate run that processes only what is new, so
    the command is safe to repeat.
    """
    lake = Lake.open(lake, allow_missing=True)
    _check_encoder(lake, options)
    ingest_result = ingest(lake, **options.get_arguments(IngestOptions))
    options = replace(options, dataset=ingest_result.dataset)
    embed_result = embed(lake, **options.get_arguments(EmbedOptions))
    if embed_result.run:
        options.progress("Indexing", 0, 0)
        LakeIndex(Snapshot(lake, read_runs(lake)), embed_result.encoder)  # building it fills the index cache
    return RunResult(
        dataset=ingest_result.dataset,
        ingest=ingest_result,
        embed=embed_result,
        audit=audit(lake, **options.get_arguments(AuditOptions)),
        select=select(lake, top_up=True, **options.get_arguments(SelectOptions)),
        train=_train_linear_probe(lake, options),
        report=report(lake, **options.get_arguments(ReportOptions)).path,
    )


def _check_encoder(lake: Lake, options: RunOptions) -> None:
    """Load the encoder that `embed` will need, so that an unavailable one fails before anything is written."""
    name = resolve_encoder_name(options.encoder)
    if callable(options.encoder):
        CallableEngine(options.encoder)
    elif name and is_vector_file(name):
        read_vectors(Path(name))
    elif name or not any("encoders" in record.outputs for record in read_runs(lake)):
        options.progress("Loading the encoder", 0, 0)
        engine = load_encoder(resolve_encoder_source(lake, name or defaults.ENCODER), options.device)
        select_precision(engine, [], options.precision)


def _train_linear_probe(lake: Lake, options: RunOptions) -> TrainResult[Any] | None:
    # Not `get_arguments`: `background` and `encoder` have other meanings for `train`.
    snapshot = Snapshot(lake, read_runs(lake), options.dataset)
    try:
        return train(
            lake,
            task=options.task or (TAG if is_tag_label_set(snapshot, options.label_set) else CLASSIFY),
            minutes=0,
            dataset=options.dataset,
            label_set=options.label_set,
            seed=options.seed,
            progress=options.progress,
        )
    except NotEnoughLabelsError:
        return None
