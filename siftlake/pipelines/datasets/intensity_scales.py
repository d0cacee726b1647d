"""A data set's intensity scales, which convert all its images of more than 8 bits in the same way.

Such a sample's image is an 8-bit rendering stored in the lake, so every reader gets the same pixels.
"""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from siftlake.errors import InvalidImageError, SiftlakeError
from siftlake.lake.runs import get_table_versions, read_runs
from siftlake.lake.snapshot import Snapshot, list_datasets
from siftlake.lake.store import Lake, get_content_path
from siftlake.lake.writing import Run
from siftlake.media.bit_depth import IntensityScale, Scales, ValueRange, fit_scale
from siftlake.media.files import read_original
from siftlake.media.image import decode_image, is_tiff, read_format_and_orientation
from siftlake.media.measurements import encode_full_quality_jpeg, measure_image
from siftlake.media.portable import JPEG_FORMATS, encode_png, get_encoded_suffix
from siftlake.media.raw_image import BANDS_SEPARATOR, replace_scale_name
from siftlake.media.source_image import decode_source, requires_rendering
from siftlake.parallel import map_in_threads
from siftlake.pipelines.datasets.preprocessing import Preprocessor, load_preprocessing
from siftlake.pipelines.datasets.write_buffer import WriteBuffer
from siftlake.progress import Progress, track_progress

RANGE_COLUMNS = {"pixel_format": pl.String, "low": pl.Float64, "high": pl.Float64}


def load_scales(lake: Lake, dataset: str | None, as_of: str | None = None) -> Scales | None:
    """Return the scales of `dataset`: the current ones, or those in effect when the run `as_of` finished.

    A model passes its run as `as_of`, to keep the scales that it was trained with. The result is None if there are no
    scales and the data set has TIFF samples of more than 8 bits from lake formats 1 to 4, which were not rendered.
    """
    runs = read_runs(lake)
    end_index = next((index for index, run in enumerate(runs) if run.id == as_of), len(runs))
    snapshot = Snapshot(lake, runs[:end_index], dataset)
    if get_table_versions(snapshot.runs, dataset, ["scales"]):
        return _read_scales(snapshot, dataset)
    query = """
        SELECT count(*) FROM _samples JOIN _locations ON sample_id = id
        WHERE dataset = ? AND scaling IS NOT NULL AND path ILIKE '%.tif%'"""
    return None if snapshot.query_value(query, dataset) else {}


def choose_query_scales(snapshot: Snapshot, data: bytes, file_hash: str) -> Scales | None:
    """Return the scales with which to decode the query image `data`, whose hash is `file_hash`.

    If a data set contains the file, its scales are used, or None if its sample is not rendered. Otherwise, the
    narrowest scale in the snapshot that covers the image's value range is used.
    """
    datasets = [snapshot.dataset] if snapshot.dataset else list_datasets(snapshot.runs)
    bands = load_query_bands(snapshot) if is_tiff(data) else ()
    if not requires_rendering(data, bands):
        return {}
    source_dataset = snapshot.query_frame(
        "SELECT dataset, pixel_format FROM _still_images WHERE content_hash = ? ORDER BY dataset LIMIT 1", file_hash
    )
    for dataset, is_rendered in source_dataset.iter_rows():
        return _read_scales(snapshot, dataset) if is_rendered else None
    if not (raw := decode_source(data, bands=bands).raw):
        return {}
    pixel_format, low, high = raw.measure_range()
    scales = [scale for dataset in datasets if (scale := _read_scales(snapshot, dataset).get(pixel_format))]
    scales.sort(key=lambda scale: (max(0, scale.low - low) + max(0, high - scale.high), scale.high - scale.low))
    return {pixel_format: scales[0]} if scales else {}


def load_query_bands(snapshot: Snapshot) -> tuple[int, ...]:
    """Return the band choice for a TIFF query. Raise SiftlakeError if the searched data sets have different ones."""
    datasets = [snapshot.dataset] if snapshot.dataset else list_datasets(snapshot.runs)
    choices = {load_preprocessing(snapshot.lake, dataset).bands for dataset in datasets}
    if len(choices) > 1:
        raise SiftlakeError("The data sets were ingested with different --bands. Pass --dataset to search with a TIFF.")
    return choices.pop() if choices else ()


def update_scales(run: Run, new_ranges: Iterable[ValueRange] = ()) -> Scales:
    """Record and return scales that cover the value ranges of the data set's samples and `new_ranges`."""
    snapshot = run.get_snapshot()
    stored_ranges = snapshot.query_frame("""
        SELECT pixel_format, low, high FROM _current_contents SEMI JOIN _present ON id = sample_id
        WHERE pixel_format IS NOT NULL""")
    ranges = pl.concat([stored_ranges, pl.DataFrame(list(new_ranges), RANGE_COLUMNS, orient="row")])
    scales = _read_scales(snapshot, run.record.dataset)
    for (pixel_format,), rows in ranges.group_by("pixel_format"):
        scale = fit_scale(pixel_format, rows["low"].to_numpy(), rows["high"].to_numpy(), scales.get(pixel_format))
        if scale != scales.get(pixel_format):
            scales[pixel_format] = scale
            row = {"dataset": run.record.dataset, "pixel_format": pixel_format} | scale._asdict()
            run.write("scales", pl.DataFrame([row]))
    return scales


def rescale_samples(run: Run, preprocessor: Preprocessor, buffer: WriteBuffer, progress: Progress) -> int:
    """Re-render the samples whose scale has been superseded. Return how many of them earlier runs added."""
    if not (
        run.written_row_counts
        and (run.written_row_counts["scales"] or get_table_versions(run.history, run.record.dataset, ["scales"]))
    ):
        return 0
    scales = update_scales(run)
    snapshot = run.get_snapshot()
    # `copy` names another hash if the run was interrupted between a revision and its location.
    outdated = snapshot.query_frame(
        f"""
        SELECT s.*, file_hash, pixel_format FROM _present s JOIN _current_contents ON sample_id = id
        JOIN scale_names n USING (pixel_format)
        WHERE split_part(s.scaling, '{BANDS_SEPARATOR}', 1) <> n.name OR NOT contains(copy, content_hash)
        ORDER BY path""",
        scale_names=pl.DataFrame({"pixel_format": list(scales), "name": [str(scale) for scale in scales.values()]}),
    )
    stored_scales = snapshot.query_frame("SELECT low, high, exponent FROM _stored_scales").iter_rows()
    scales_by_name = {str(scale): scale for scale in map(IntensityScale._make, stored_scales)}
    rescale = partial(_rescale_sample, preprocessor, scales, scales_by_name)
    revised_rows = map_in_threads(rescale, outdated.iter_rows(named=True))
    for row in track_progress(revised_rows, "Rescaling", len(outdated), progress):
        buffer.add_revision(row)
        buffer.add("locations", row)
        buffer.commit_if_due()
    buffer.commit()
    return int((outdated["run"] != run.record.id).sum())


def _read_scales(snapshot: Snapshot, dataset: str | None) -> dict[str, IntensityScale]:
    query = "SELECT pixel_format, low, high, exponent FROM _scales WHERE dataset = ? ORDER BY seq, written_at"
    rows = snapshot.query_frame(query, dataset).iter_rows()
    return {pixel_format: IntensityScale(*fields) for pixel_format, *fields in rows}


def _rescale_sample(
    preprocessor: Preprocessor, scales: Scales, scales_by_name: dict[str, IntensityScale], sample: dict[str, Any]
) -> dict[str, Any]:
    """Store a new rendering of `sample`, and return its revised row.

    The source is the original file. For a video frame, or if the original is missing, it is the stored rendering.
    """
    lake = preprocessor.lake
    scale = scales[sample["pixel_format"]]
    data = None
    directory = "frames" if sample["video"] else "originals"
    if not sample["video"]:
        with suppress(InvalidImageError):
            files, file_hash = preprocessor.read_files(sample["origin"])
            data = preprocessor.render_image(files, scales) if file_hash == sample["file_hash"] else None
    if data is None:
        try:
            name = get_content_path(directory, sample["content_hash"], Path(sample["copy"]).suffix)
            stored_data = read_original(lake.get_uri(name), sample["content_hash"])
        except InvalidImageError as error:
            raise SiftlakeError(f"The stored image of {sample['path']} is {error}. Run `siftlake check`.") from error
        previous_scale = scales_by_name[sample["scaling"].partition(BANDS_SEPARATOR)[0]]
        rgb = scale.quantize_values(previous_scale.restore_values(decode_image(stored_data).rgb))
        image_format, orientation = read_format_and_orientation(stored_data)
        data = encode_full_quality_jpeg(rgb) if image_format in JPEG_FORMATS else encode_png(rgb, orientation)
    content_hash = hashlib.sha256(data).hexdigest()
    copy = lake.store_content(get_content_path(directory, content_hash, get_encoded_suffix(data)), data)
    scaling = replace_scale_name(sample["scaling"], str(scale))
    revised = {"sample_id": sample["id"], "content_hash": content_hash, "copy": copy, "scaling": scaling}
    return sample | measure_image(data)._asdict() | revised
