"""`embed`: compute each sample's embedding with an encoder, and make that the data set's active encoder."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from os import fspath
from pathlib import Path

import polars as pl

from siftlake import defaults
from siftlake.commands.base import PathArgument
from siftlake.commands.data import EmbedOptions
from siftlake.commands.definition import define_command
from siftlake.commands.shared import EncoderFunction
from siftlake.devices import check_device_name
from siftlake.errors import SiftlakeError, get_choice
from siftlake.formats.embedding_file import EMBEDDING_FILE_SUFFIXES, read_vectors
from siftlake.formats.tables.sample_column import select_name_list
from siftlake.lake.queries import Encoder, get_active_encoder
from siftlake.lake.store import Lake, LakeLike
from siftlake.lake.writing import DatasetOutcome, Run, begin_run
from siftlake.pipelines.datasets.dataset_scope import create_cluster, open_dataset
from siftlake.pipelines.datasets.embedding_store import (
    COMMIT_VECTORS,
    EmbeddingSummary,
    activate_encoder,
    compute_embeddings,
    find_unembedded_images,
    store_embeddings,
)
from siftlake.pipelines.datasets.feature_maps import FeatureMapSource
from siftlake.pipelines.datasets.object_embedding import embed_objects, find_annotated_images
from siftlake.pipelines.datasets.weight_store import resolve_encoder_source
from siftlake.pipelines.labels.sample_lookup import create_sample_matcher
from siftlake.ssl.callable_engine import CallableEngine
from siftlake.ssl.encoders import load_encoder
from siftlake.ssl.precision import PRECISIONS, Engine


@dataclass(frozen=True, kw_only=True)
class EmbedResult(EmbeddingSummary, DatasetOutcome):
    """The result of `embed`."""

    encoder: str  # the key of the encoder, which is now the data set's active one
    embedded: int = 0  # the number of distinct images embedded; exact duplicates share an embedding
    without_vector: int = 0  # the number of the data set's samples that still have no embedding
    resumed: int = 0  # how many of `embedded` an interrupted run had already computed
    objects_embedded: int = 0  # the number of distinct boxes, outlines and mask regions embedded
    objects_cropped: int = 0  # how many of those needed a forward pass of their own
    objects_without_vector: int = 0  # the number of the data set's objects that still have no embedding


def _validate_options(options: EmbedOptions) -> None:
    """Check only that the names exist. What this machine and encoder support is known once the encoder is loaded."""
    get_choice("precision", options.precision, dict.fromkeys(PRECISIONS))
    check_device_name(options.device)


@define_command(EmbedOptions, _validate_options)
def embed(lake: LakeLike, options: EmbedOptions) -> EmbedResult:
    """Compute an embedding for each sample that has none, and make the encoder the data set's active one.

    `encoder` is a timm or transformers model's name or directory, an ONNX file, a `pretrain` run, a file of precomputed
    embeddings, or a function from a list of PIL images to one vector for each. It defaults to
    the active encoder, which is initially DINOv2-small. An interrupted call is resumed by the next identical one.

    Every box, outline and mask region gets an embedding too, pooled from its image's forward pass.
    """
    lake, dataset = open_dataset(lake, options.dataset, options.where)
    function_engine = CallableEngine(options.encoder) if callable(options.encoder) else None
    encoder_name = function_engine.spec.key if function_engine else resolve_encoder_name(options.encoder)
    settings = {"encoder": encoder_name, "where": options.where}
    with begin_run(lake, "embed", dataset, settings, ("samples", "vectors"), options.progress, resumable=True) as run:
        resumed_count = run.written_row_counts["vectors"]
        active_encoder = get_active_encoder(run.get_snapshot())
        if function_engine:
            result = _encode_images(run, dataset, None, lambda: function_engine, options)
        elif encoder_name and is_vector_file(encoder_name):
            result = _import_embeddings(run, dataset, Path(encoder_name), options.where)
        elif encoder_name is None and active_encoder and not _needs_encoding(run, active_encoder, options.where):
            result = EmbedResult(dataset=dataset, encoder=active_encoder.key)
        else:
            model_name = encoder_name or (active_encoder.model if active_encoder else None) or defaults.ENCODER
            load_engine = partial(_load_engine, lake, model_name, options.device)
            result = _encode_images(run, dataset, model_name, load_engine, options)
        if options.objects:
            result = _embed_objects(run, result, function_engine, options)
        unembedded_images = find_unembedded_images(run.get_snapshot(), result.encoder)
        result = replace(
            result,
            embedded=run.written_row_counts["vectors"],
            resumed=resumed_count,
            without_vector=int(unembedded_images["uris"].list.len().sum()),
        )
        return run.finish(result)


def resolve_encoder_name(encoder: PathArgument | EncoderFunction | None) -> str | None:
    """Return `encoder` as a string, or None for a function. An existing path is made absolute."""
    if encoder is None or callable(encoder):
        return None
    path = Path(encoder).expanduser()
    return str(path.resolve()) if path.exists() else fspath(encoder)


def is_vector_file(encoder_name: str) -> bool:
    """Return whether `encoder_name` names a file of precomputed embeddings."""
    return encoder_name.lower().endswith(EMBEDDING_FILE_SUFFIXES)


def _needs_encoding(run: Run, encoder: Encoder, where: str | None) -> bool:
    """Return whether `encoder` has a model to run, and a selected image lacks its embedding."""
    return bool(encoder.model) and not find_unembedded_images(run.get_snapshot(), encoder.key, where).is_empty()


def _encode_images(
    run: Run, dataset: str, model_name: str | None, load_engine: Callable[[], Engine], options: EmbedOptions
) -> EmbedResult:
    """`model_name` is None for an encoder that a later command cannot load."""
    options.progress("Loading the encoder", 0, 0)
    engine = load_engine()
    images = find_unembedded_images(run.get_snapshot(), engine.spec.key, options.where)
    first_uris = images["uris"].head(1).list.first()
    cluster = create_cluster(options.ray, run.lake, model_name or "", *first_uris, device=options.device)
    remote_execution = (cluster, load_engine) if options.ray else None
    annotated_hashes = find_annotated_images(run.get_snapshot()) if options.objects else None
    summary = compute_embeddings(
        run, engine, images, options.precision, options.progress, remote_execution, annotated_hashes
    )
    activate_encoder(run, dataset, engine.spec.key, model_name, summary.skipped)
    return EmbedResult(dataset=dataset, encoder=engine.spec.key, **vars(summary))


def _embed_objects(run: Run, result: EmbedResult, function_engine: Engine | None, options: EmbedOptions) -> EmbedResult:
    """Embed the objects with the active encoder, and return `result`, that of the images, with their counts."""
    precision = result.precision if result.precision and result.worst_cosine else options.precision
    if function_engine:
        source = FeatureMapSource(run.lake, result.encoder, lambda: function_engine, precision)
    else:
        source = FeatureMapSource.for_active_encoder(run.get_snapshot(), options.device, precision)
    summary = embed_objects(run, options.where, source, progress=options.progress)
    return replace(result, **vars(replace(summary, skipped=result.skipped | summary.skipped)))


def _load_engine(lake: Lake, model_name: str, device: str) -> Engine:
    return load_encoder(resolve_encoder_source(lake, model_name), device)


def _import_embeddings(run: Run, dataset: str, path: Path, where: str | None) -> EmbedResult:
    """Store the embeddings in the file `path`.

    Each file becomes a separate encoder, because nothing shows that two files came from the same model.
    """
    text_columns, vectors = read_vectors(path)
    snapshot = run.get_snapshot()
    matcher = create_sample_matcher(snapshot)
    names = select_name_list(text_columns, matcher, path.name)
    digest = hashlib.sha256("\0".join(names).encode() + vectors.tobytes()).hexdigest()[:8]
    encoder_key = f"{path.stem}-{digest}"

    matched_ids = matcher.match(names)
    skipped = {
        name: f"matches {len(ids)} samples" for name, ids in zip(names, matched_ids, strict=True) if len(ids) != 1
    }
    sample_ids = [ids[0] if len(ids) == 1 else None for ids in matched_ids]
    rows = pl.DataFrame({"id": sample_ids}, {"id": pl.String}).with_row_index()
    rows = rows.join(snapshot.query_frame("SELECT id, content_hash FROM _present"), on="id", maintain_order="left")
    if rows["id"].is_duplicated().any():
        repeated_name = names[rows.filter(pl.col("id").is_duplicated())["index"][0]]
        raise SiftlakeError(f"{path.name} has several vectors for {repeated_name!r}. Keep one for each sample.")

    unembedded_images = find_unembedded_images(snapshot, encoder_key, where)
    rows = rows.unique("content_hash", keep="first").join(unembedded_images, on="content_hash")
    for batch in rows.iter_slices(COMMIT_VECTORS):
        store_embeddings(run, encoder_key, batch["content_hash"].to_list(), vectors[batch["index"].to_numpy()])
    activate_encoder(run, dataset, encoder_key, None, skipped)
    return EmbedResult(dataset=dataset, encoder=encoder_key, skipped=skipped)
