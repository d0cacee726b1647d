"""The encoder and the vector of a search query that is a text, an image or an array."""

import hashlib
from os import PathLike, fspath
from pathlib import Path

from siftlake import defaults
from siftlake.arrays import Floats
from siftlake.commands.data import SearchOptions
from siftlake.devices import resolve_device
from siftlake.errors import InvalidImageError, SiftlakeError, format_names
from siftlake.lake.snapshot import Snapshot, list_datasets
from siftlake.lake.writing import RunOutcome, begin_run
from siftlake.media.files import read_and_hash_file
from siftlake.media.image import decode_image, is_tiff
from siftlake.media.preprocessing import PreprocessingConfig
from siftlake.pipelines.datasets.embedding_store import compute_embeddings, find_unembedded_images
from siftlake.pipelines.datasets.encoder_inference import load_verified_engine
from siftlake.pipelines.datasets.feature_maps import FeatureMapSource
from siftlake.pipelines.datasets.intensity_scales import choose_query_scales, load_query_bands
from siftlake.pipelines.datasets.object_embedding import embed_objects
from siftlake.pipelines.datasets.preprocessing import Preprocessor, load_preprocessing
from siftlake.pipelines.embeddings.search_query import convert_query
from siftlake.ssl.object_pooling import embed_query_crop

type Query = tuple[str, Floats] | str  # an encoder's key and a vector, or an id

# The typical width and height, as fractions of the image's, of the objects whose area in pixels is nearest to `?`.
RELATIVE_SIZE_QUERY = """
    SELECT coalesce(median((x2 - x1) / width), 1), coalesce(median((y2 - y1) / height), 1) FROM (
        FROM _hashed_objects ORDER BY abs((x2 - x1) * (y2 - y1) - ?), x2 - x1, width, height LIMIT 9
    )"""


def embed_query(snapshot: Snapshot, options: SearchOptions) -> Query:
    """Return the encoder's key and the query's vector, or the query itself if it can only be an id."""
    if options.image is None:
        return _embed_text_query(snapshot, options)
    if not isinstance(options.image, str | PathLike):
        return _embed_python_query(snapshot, options.image, options.objects)
    path = Path(options.image).expanduser()
    return _embed_image_query(snapshot, path, options.objects) if path.is_file() else fspath(options.image)


def _embed_text_query(snapshot: Snapshot, options: SearchOptions) -> tuple[str, Floats]:
    """Embed the selected images or objects with the text model, and return its key and the text's embedding.

    The data sets' active encoders do not change.
    """
    from siftlake.ssl.text_image import load_text_model  # defers PyTorch

    progress = options.progress
    progress("Loading the text model", 0, 0)
    model = load_text_model(options.text_model, resolve_device(defaults.DEVICE))
    encoder_key = model.engine.spec.key
    settings = {"text_model": options.text_model, "where": options.where}
    with begin_run(snapshot.lake, "search", snapshot.dataset, settings, ("samples",), progress, resumable=True) as run:
        if options.objects:
            source = FeatureMapSource(run.lake, encoder_key, lambda: model.engine)
            embed_objects(run, options.where, source, progress=progress)
        elif not (images := find_unembedded_images(run.get_snapshot(), encoder_key, options.where)).is_empty():
            compute_embeddings(run, model.engine, images, defaults.PRECISION, progress)
        run.finish(RunOutcome())
    return encoder_key, model.embed_text(str(options.text))


def _embed_python_query(snapshot: Snapshot, query: object, is_object: bool) -> tuple[str, Floats]:
    """Return the key of the encoder that the searched data sets share, and the vector of an image or array."""
    has_scaled_images = snapshot.query_cached("SELECT count(pixel_format) FROM _still_images").item() > 0
    image_or_vector = convert_query(query, keeps_range=has_scaled_images)
    if isinstance(image_or_vector, bytes):
        return _embed_image_query(snapshot, image_or_vector, is_object)
    encoder_key, _ = _find_shared_encoder(snapshot, needs_model=False)
    table = "_object_vectors" if is_object else "_vectors"
    dimension_counts = snapshot.query_cached(f"SELECT len(vector) FROM {table} WHERE encoder = ? LIMIT 1", encoder_key)
    if len(dimension_counts) and len(image_or_vector) != dimension_counts.item():
        raise SiftlakeError(
            f"The query vector has {len(image_or_vector):,} dimensions, and those of {encoder_key!r} have "
            f"{dimension_counts.item():,}. Pass an embedding from that encoder."
        )
    return encoder_key, image_or_vector


def _embed_image_query(snapshot: Snapshot, image: Path | bytes, is_object: bool) -> tuple[str, Floats]:
    """Return the key of the encoder that the searched data sets share, and its embedding of an image file."""
    encoder_key, model_name = _find_shared_encoder(snapshot, needs_model=True)
    # Initialising a GPU takes longer than embedding one image.
    engine = load_verified_engine(snapshot.lake, encoder_key, model_name, "cpu")
    try:
        file_bytes = image if isinstance(image, bytes) else read_and_hash_file(str(image))[0]
        scales = choose_query_scales(snapshot, file_bytes, hashlib.sha256(file_bytes).hexdigest())
        preprocessor = Preprocessor(snapshot.lake, _get_query_preprocessing(snapshot, file_bytes, is_object))
        rendered = preprocessor.render_image([file_bytes], scales)
        pixels = decode_image(rendered).rgb if is_object else engine.spec.prepare(rendered)
    except InvalidImageError as error:
        name = image if isinstance(image, Path) else "The image"
        raise SiftlakeError(f"{name} cannot be used as a query: {error}. Pass an image file.") from error
    if not is_object:
        return encoder_key, next(engine.embed([pixels], "fp32"))
    relative_size = snapshot.query_frame(RELATIVE_SIZE_QUERY, pixels.shape[0] * pixels.shape[1]).row(0)
    return encoder_key, embed_query_crop(engine, pixels, relative_size)


def _find_shared_encoder(snapshot: Snapshot, *, needs_model: bool) -> tuple[str, str]:
    """Return the key and model name of the most recently used encoder that covers every embedded data set in scope."""
    encoders = snapshot.query_cached("""
        SELECT encoder, arg_max(model, seq) AS model, count(DISTINCT dataset) AS dataset_count FROM _encoders
        WHERE _in_scope(dataset) GROUP BY encoder ORDER BY max(seq) DESC""")
    if encoders.is_empty():
        raise SiftlakeError("There are no vectors to search yet. Run `siftlake embed` first.")
    shared_encoders = encoders.filter(dataset_count=snapshot.query_cached("SELECT count(*) FROM encoders").item())
    if shared_encoders.is_empty():
        raise SiftlakeError(
            f"The data sets {format_names(list_datasets(snapshot.runs))} share no encoder, so their embeddings cannot "
            "be compared. Pass --dataset, or embed them all with one encoder."
        )
    usable_encoders = shared_encoders.drop_nulls("model") if needs_model else shared_encoders
    if usable_encoders.is_empty():
        raise SiftlakeError(
            "These embeddings came from a file, so a new image cannot be embedded. Search by a sample's id or a vector."
        )
    encoder_key, model_name, _ = usable_encoders.row(0)
    return encoder_key, model_name


def _get_query_preprocessing(snapshot: Snapshot, file_bytes: bytes, is_object: bool) -> PreprocessingConfig:
    """Return the one searched data set's preprocessing if it only crops and the query is no object; else its bands."""
    datasets = [snapshot.dataset] if snapshot.dataset else list_datasets(snapshot.runs)
    config = load_preprocessing(snapshot.lake, datasets[0])
    if len(datasets) == 1 and not (config.views or config.depth or is_object):
        return config
    return PreprocessingConfig(bands=load_query_bands(snapshot) if is_tiff(file_bytes) else ())
