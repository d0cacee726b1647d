"""`propose`: predict without a trained model. `--from classes` scores images against class names with a text model."""

import re
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from siftlake.commands.active import PROPOSAL_SOURCES, ProposeOptions
from siftlake.commands.definition import define_command
from siftlake.devices import check_device_name, resolve_device
from siftlake.errors import SiftlakeError, get_choice
from siftlake.lake.store import Lake, LakeLike
from siftlake.lake.writing import DatasetOutcome, Run
from siftlake.pipelines.datasets.annotation_loading import load_classes
from siftlake.pipelines.datasets.dataset_scope import (
    begin_selection_run,
    build_selection_filter,
    load_samples,
    open_dataset,
)
from siftlake.pipelines.datasets.embedding_store import embed_sample_subset
from siftlake.pipelines.embeddings.embed import resolve_encoder_name
from siftlake.pipelines.labels.class_names import resolve_class_names
from siftlake.pipelines.models.loading import get_current_model_ids
from siftlake.pipelines.models.prediction_store import predict_and_store
from siftlake.pipelines.models.probe_model import ProbeModel, create_probe_config, create_probe_model
from siftlake.pipelines.proposals.store import ProposalCounts, count_proposals
from siftlake.tasks import CLASSIFY

LABEL_PLACEHOLDER = "{label}"


@dataclass(frozen=True, kw_only=True)
class ProposeResult(DatasetOutcome):
    """The result of `propose`."""

    source: str = "classes"  # what was proposed from
    proposals: ProposalCounts | None = None  # for boxes and frames; the following fields are for classes
    model: str | None = None  # the id of the zero-shot model
    current: bool = False  # whether it is the current classifier, which it is unless there is a trained one
    classes: dict[str, int] = field(default_factory=dict)  # class -> the samples for which it is predicted
    compared: int = 0  # predicted training samples that have a label from a person
    agreed: int = 0  # those of them whose label is the predicted class
    unpredicted: int = 0  # selected samples whose image could not be read


def validate_propose_options(options: ProposeOptions) -> None:
    get_choice("--from", options.source, dict.fromkeys(PROPOSAL_SOURCES))
    if options.names is not None and options.source != "classes":
        raise SiftlakeError("Class names apply to --from classes. To select samples, pass --where.")
    check_device_name(options.device)
    if LABEL_PLACEHOLDER not in options.prompt:
        raise SiftlakeError(f'--prompt needs {LABEL_PLACEHOLDER}, as in "a photo of {LABEL_PLACEHOLDER}".')


@define_command(ProposeOptions, validate_propose_options)
def propose(lake: LakeLike, options: ProposeOptions) -> ProposeResult:
    """Store predictions for the selected samples, which are not labels until they are accepted.

    The `source` boxes gives every box an outline from the SAM 2 `checkpoint`. `frames` carries the objects and masks of
    labelled frames through their video or numbered sequence. Both write to the `proposals` view. `classes` scores each
    image against the class `names`, by default those of the label set, with `text_model`, and stores that as a model.
    """
    lake, dataset = open_dataset(lake, options.dataset, options.where)
    propose_from_source = _propose_classes if options.source == "classes" else _propose_annotations
    return propose_from_source(lake, dataset, options)


def _propose_annotations(lake: Lake, dataset: str, options: ProposeOptions) -> ProposeResult:
    # These defer SciPy.
    from siftlake.pipelines.proposals.box_outlines import propose_outlines
    from siftlake.pipelines.proposals.frame_propagation import propose_frames

    settings = {name: getattr(options, name) for name in ("source", "checkpoint", "where", "label_set")}
    with begin_selection_run(lake, "propose", dataset, settings, (), options.progress, resumable=True) as run:
        unreadable: dict[str, str] = {}
        {"boxes": propose_outlines, "frames": propose_frames}[options.source](run, options, unreadable)
        counts = count_proposals(run, options.label_set, options.source, unreadable)
        return run.finish(ProposeResult(dataset=dataset, source=options.source, proposals=counts))


def _propose_classes(lake: Lake, dataset: str, options: ProposeOptions) -> ProposeResult:
    text_model_name = str(resolve_encoder_name(options.text_model))
    settings = {name: getattr(options, name) for name in ("source", "names", "prompt", "where", "label_set")}
    settings["text_model"] = text_model_name
    with begin_selection_run(lake, "propose", dataset, settings, (), options.progress, resumable=True) as run:
        snapshot = run.get_snapshot()
        classes = _resolve_classes(run, options)
        samples = load_samples(snapshot, options.label_set).filter(build_selection_filter(snapshot, options.where))
        model = _create_zero_shot_model(run, samples, classes, text_model_name, options)
        assert model.pool
        incumbent_id = get_current_model_ids(snapshot, options.label_set).get(CLASSIFY)
        is_current = incumbent_id is None or incumbent_id.startswith("propose-")
        if not run.written_row_counts["model_cards"]:  # a resumed run may have stored it
            class_rows = pl.DataFrame({"label": classes}).with_columns(
                dataset=pl.lit(dataset), label_set=pl.lit(options.label_set), task=pl.lit(CLASSIFY)
            )
            run.write("class_lists", class_rows)
            model.store(run, {}, is_current)
        predict_and_store(run, model, model.pool.samples, {}, options.progress)
        predicted = pl.Series(classes)[(model.pool.vectors @ model.weights[:, :-1].T).argmax(axis=1)]
        rows = model.pool.samples.with_columns(predicted=predicted)
        compared = rows.filter(pl.col("label").is_not_null(), pl.col("split").fill_null("train") == "train")
        result = ProposeResult(
            dataset=dataset,
            model=model.id,
            current=is_current,
            classes=dict.fromkeys(classes, 0) | dict(predicted.value_counts().iter_rows()),
            compared=len(compared),
            agreed=len(compared.filter(pl.col("label") == pl.col("predicted"))),
            unpredicted=len(samples) - len(rows),
        )
        return run.finish(result)


def _resolve_classes(run: Run, options: ProposeOptions) -> list[str]:
    """Return the distinct classes, in the spelling that the label set already has for them."""
    snapshot, names = run.get_snapshot(), options.names
    if names is None:
        names = [entry.label for entry in load_classes(snapshot, options.label_set) if entry.task == CLASSIFY]
    labels = [name.strip() for name in (names.split(",") if isinstance(names, str) else names) if name.strip()]
    rows = pl.DataFrame({"label": labels}, {"label": pl.String})
    rows = rows.with_columns(label_set=pl.lit(options.label_set), scope=pl.lit(None, pl.String))
    classes: list[str] = resolve_class_names(snapshot, rows, "scope")[0]["label"].unique(maintain_order=True).to_list()
    if len(classes) < 2:
        raise SiftlakeError("Name at least two classes, as in `siftlake propose --from classes cat,dog`.")
    return classes


def _create_zero_shot_model(
    run: Run, samples: pl.DataFrame, classes: list[str], text_model_name: str, options: ProposeOptions
) -> ProbeModel:
    """Embed `samples` with the text model, and return a probe whose weights are the embeddings of the prompts."""
    from siftlake.ssl.text_image import load_text_model  # defers PyTorch

    options.progress("Loading the text model", 0, 0)
    text_model = load_text_model(text_model_name, resolve_device(options.device))
    pool = embed_sample_subset(run, run.record.dataset, samples, text_model.engine, 1, options.progress)
    prompts = (options.prompt.replace(LABEL_PLACEHOLDER, re.sub(r"[_\s-]+", " ", name)) for name in classes)
    text_vectors = text_model.logit_scale * np.stack([text_model.embed_text(prompt) for prompt in prompts])
    weights = np.pad(text_vectors, ((0, 0), (0, 1))).astype(np.float32)
    return create_probe_model(
        run,
        pool,
        create_probe_config(classes),
        weights,
        label_set=options.label_set,
        encoder_name=text_model_name,
        training_hashes=pl.Series([], dtype=pl.Int64),
        device=options.device,
    )
