"""YOLO's single polygon per object."""

import numpy as np

from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.schema import ClassInfo, ExportSelection, ImageAnnotation, Shape
from siftlake.formats.codecs.yolo.writer import write_annotations


def test_polygon_keeps_the_holes_and_parts_of_a_mask(tmp_path):
    y, x = np.indices((50, 50))
    pixels = (np.abs(np.hypot(x - 20, y - 22) - 12) < 4) | ((x > 42) & (y > 30))
    item = ImageAnnotation("a.png", width=50, height=50, shapes=[Shape("ring", outline=geometry.encode_rle(pixels))])
    write_annotations(ExportSelection([item], [ClassInfo("detect", "ring")], ["detect"]), tmp_path, task="segment")
    polygon = 50 * np.loadtxt(tmp_path / "labels/a.txt")[1:]
    assert np.array_equal(geometry.rasterise_outline([polygon.tolist()], 50, 50), pixels)
