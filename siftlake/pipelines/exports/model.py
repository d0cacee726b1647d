"""`export` of a model or an encoder, in a form that runs without Siftlake."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import siftlake
from siftlake.arrays import get_evenly_spaced_indices
from siftlake.commands.data import ExportOptions
from siftlake.errors import SiftlakeError
from siftlake.formats.annotations.documents import write_file
from siftlake.lake.queries import get_active_encoder_model, load_sample_hashes
from siftlake.lake.snapshot import Snapshot
from siftlake.media.image import decode_image
from siftlake.pipelines.datasets.image_loading import attach_uris, create_unreadable_error, decode_samples
from siftlake.pipelines.datasets.intensity_scales import load_scales
from siftlake.pipelines.datasets.output_directory import write_directory_atomically
from siftlake.pipelines.datasets.preprocessing import load_preprocessing
from siftlake.pipelines.datasets.weight_store import resolve_encoder_source
from siftlake.pipelines.models.architectures import get_architecture
from siftlake.pipelines.models.base import Model
from siftlake.pipelines.models.exposure import find_outdated_scores
from siftlake.pipelines.models.loading import find_model
from siftlake.training import runtime

MODEL_FORMATS = ("onnx", "timm")
VERIFICATION_IMAGE_COUNT = 4
# `predict.py` imports `decode_source` from this package, which holds copies of that function's modules.
DECODER_PACKAGE = "decoder"
DECODER_MODULES = (
    "arrays", "errors", "parallel", "media/bit_depth", "media/blocks", "media/complex_chips", "media/image",
    "media/jpeg_header", "media/limits", "media/raw_image", "media/source_image", "media/tiff",
)  # fmt: skip


@dataclass(frozen=True)
class ModelExportResult:
    """The result of exporting a model or an encoder."""

    dataset: str  # name of the data set
    format: str  # `onnx` or `timm`
    folder: str  # the output directory
    model: str  # id of the model, or name of the encoder
    task: str  # the model's task; `embed` for an encoder
    files: list[str]  # names of the files written
    difference: float | None  # maximum difference between ONNX and PyTorch outputs, on images of the data set


@dataclass(frozen=True)
class _OnnxSource:
    name: str
    network: Any
    config: runtime.ModelConfig
    metadata: dict[str, Any]  # stored in model.json beside `config`


def export_model(
    snapshot: Snapshot, output_directory: Path, encoder: str | None, options: ExportOptions
) -> ModelExportResult:
    """Write `encoder`, or else the model that `options` selects, to `output_directory`."""
    if options.model and (encoder or options.format == "timm"):
        raise SiftlakeError("--model goes with --format onnx, and without --encoder.")
    if options.format == "timm" and not encoder:
        encoder = get_active_encoder_model(snapshot)
        if not encoder:
            raise SiftlakeError("This data set has no encoder with weights. Pass --encoder.")
    options.progress("Exporting", 0, 0)
    with write_directory_atomically(output_directory) as staging_directory:
        if options.format == "timm":
            _write_timm_encoder(snapshot, str(encoder), staging_directory)
            name, task, difference = str(encoder), "embed", None
        else:
            source = _load_encoder(snapshot, encoder) if encoder else _load_model(snapshot, options)
            difference = _write_onnx_files(snapshot, source, staging_directory)
            if "decoding" in source.metadata:
                _write_decoder_package(staging_directory / DECODER_PACKAGE)
            if not encoder:
                shutil.copyfile(runtime.__file__, staging_directory / "predict.py")
            name, task = source.name, source.config.task
        file_names = sorted(path.name for path in staging_directory.iterdir())
    dataset = str(snapshot.dataset)
    return ModelExportResult(dataset, options.format, str(output_directory), name, task, file_names, difference)


def _write_timm_encoder(snapshot: Snapshot, encoder: str, output_directory: Path) -> None:
    from siftlake.ssl.backbone import Backbone

    backbone = Backbone(resolve_encoder_source(snapshot.lake, encoder))
    backbone.set_shape(*backbone.shape)
    backbone.save(output_directory)


def _load_encoder(snapshot: Snapshot, encoder: str) -> _OnnxSource:
    from siftlake.training.inference.onnx_export import ExportableEncoder

    network = ExportableEncoder(resolve_encoder_source(snapshot.lake, encoder))
    config = runtime.ModelConfig.create_square("embed", [], network.spec.size, network.spec.interpolation)
    return _OnnxSource(encoder, network, config, {"encoder": network.spec.key})


def _load_model(snapshot: Snapshot, options: ExportOptions) -> _OnnxSource:
    model = find_model(snapshot, options.model, options.task, options.label_set, "cpu")
    if not model.has_weights:
        raise model.create_no_weights_error()
    if not get_architecture(model.architecture).supports_onnx:
        raise SiftlakeError(
            f"A {model.architecture} model has steps that ONNX cannot represent. Run it with `siftlake predict`."
        )
    network = model.get_exportable_network()
    return _OnnxSource(model.id, network, model.input_config, _build_model_metadata(snapshot, model))


def _build_model_metadata(snapshot: Snapshot, model: Model) -> dict[str, Any]:
    lake = snapshot.lake
    metrics = Snapshot(lake, snapshot.runs).query_value("SELECT metrics FROM models WHERE id = ?", model.id)
    has_outdated_scores = model.id in find_outdated_scores(Snapshot(lake, snapshot.runs, model.dataset))
    metadata = {
        "model": model.id,
        "architecture": model.architecture,
        "metrics": {} if has_outdated_scores else json.loads(metrics),
    }
    preprocessing = load_preprocessing(lake, model.dataset)
    if preprocessing:
        metadata["preparation"] = str(preprocessing)
    if (scales := load_scales(lake, model.dataset, as_of=model.id)) or preprocessing.bands:
        scale_fields = {pixel_format: scale._asdict() for pixel_format, scale in (scales or {}).items()}
        metadata["decoding"] = {"bands": preprocessing.bands, "scales": scale_fields}
    return metadata


def _write_decoder_package(directory: Path) -> None:
    """Copy the image decoder, so that the exported model gets the same pixels as in training."""
    package_root = Path(siftlake.__file__).parent
    for module in DECODER_MODULES:
        source_code = (package_root / f"{module}.py").read_text("utf-8")
        write_file(
            directory / f"{module}.py", source_code.replace("from siftlake.", f"from {DECODER_PACKAGE}.").encode()
        )


def _write_onnx_files(snapshot: Snapshot, source: _OnnxSource, output_directory: Path) -> float:
    """Write model.onnx and model.json, and return the maximum difference between ONNX and PyTorch outputs."""
    from siftlake.training.inference.onnx_export import write_onnx

    tiles = _load_verification_tiles(snapshot, source.config)
    difference = write_onnx(source.network, source.config.task, tiles, output_directory / "model.onnx")
    description = {"card": asdict(source.config)} | source.metadata
    (output_directory / "model.json").write_text(json.dumps(description, indent=1))
    return difference


def _load_verification_tiles(snapshot: Snapshot, config: runtime.ModelConfig) -> NDArray[Any]:
    """Return a batch with the first input tile of a few images of the data set."""
    samples = load_sample_hashes(snapshot)
    samples = attach_uris(snapshot, samples[get_evenly_spaced_indices(len(samples), VERIFICATION_IMAGE_COUNT)])
    skipped = dict[str, str]()
    tiles = [
        config.cut_tiles(config.resize_image(image.rgb))[0]
        for _, image in decode_samples(samples, decode_image, skipped)
    ]
    if not tiles:
        raise create_unreadable_error("The export cannot be checked, as no image could be read", skipped)
    return np.stack(tiles)
