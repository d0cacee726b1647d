"""Writes masks as PNG files, with a table of their classes."""

from pathlib import Path

import polars as pl

from siftlake.formats.annotations.documents import write_file
from siftlake.formats.annotations.mask_conversion import assign_pixel_values
from siftlake.formats.annotations.schema import ExportSelection, ImageAnnotation
from siftlake.formats.tables.csv_escaping import format_safe_csv
from siftlake.media.mask import encode_mask, remap_values
from siftlake.parallel import map_in_threads
from siftlake.tasks import SEGMENT


def get_image_path(item: ImageAnnotation) -> str:
    return "/".join(filter(None, ["images", item.split, item.name]))


def write_masks(selection: ExportSelection, output_directory: Path) -> None:
    """Write a PNG under `masks/` for each item, and `classes.csv`."""
    classes = selection.get_classes(SEGMENT)
    pixel_values = assign_pixel_values(classes)
    colours = {pixel_values[info.label]: info.colour for info in classes if info.colour is not None}

    def write_mask(item: ImageAnnotation) -> None:
        assert item.mask is not None
        value_mapping = {value: pixel_values[label] for value, label in item.mask.legend.items()}
        path = (output_directory / "masks" / item.name.removeprefix("images/")).with_suffix(".png")
        write_file(path, encode_mask(remap_values(item.mask.load(), value_mapping), colours))

    list(map_in_threads(write_mask, selection.items, chunk_size=4))
    table = pl.DataFrame({"value": pixel_values.values(), "name": pixel_values.keys()})
    if colours:
        packed_rgb = pl.Series([colours.get(value) for value in pixel_values.values()], dtype=pl.Int64)
        table = table.with_columns(r=packed_rgb // 2**16, g=packed_rgb // 2**8 % 256, b=packed_rgb % 256)
    write_file(output_directory / "classes.csv", format_safe_csv(table))
    reassigned_count = sum(info.value not in (None, pixel_values[info.label]) for info in classes)
    selection.lost["mask classes got another pixel value, which classes.csv gives"] += reassigned_count
