"""The ids of boxes and mask regions."""

import hashlib

import numpy as np
import pytest
from scipy import ndimage

import siftlake
from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.mask_conversion import is_background
from siftlake.formats.annotations.regions import MIN_REGION_PIXELS, find_regions
from siftlake.formats.annotations.schema import VOID_NAMES, ClassInfo
from siftlake.lake.views.objects import NON_OBJECT_NAME_PATTERN, ZERO_VALUE_NAME_PATTERN
from tests.support.annotations import write_coco_file, write_images
from tests.support.basics import query_rows, query_value


def create_box(label, x1):
    return {"label": label, "x1": x1, "y1": 2, "x2": x1 + 10, "y2": 30}


def get_object_ids(lake):
    return [row[0] for row in query_rows(lake, "SELECT object_id FROM all_objects ORDER BY x1, object_index")]


def test_box_ids_depend_only_on_the_sample_and_the_coordinates(lake, tmp_path):
    source = write_images(tmp_path / "images", "a.png")
    boxes = [[1.5, 2, 10, 28], [20, 2, 10, 28], [5, 5, 0, 0], [20, 2, 10, 28], [40, 2, 10, 28]]
    write_coco_file(source / "coco.json", [(0, 1, box) for box in boxes])
    siftlake.ingest(lake, source)
    original_ids = get_object_ids(lake)
    sample_id = query_value(lake, "SELECT id FROM samples")
    assert len(set(original_ids)) == 4
    # Users keep these ids outside the lake, so the formula must never change.
    assert original_ids[0] == hashlib.md5(f"{sample_id} default 150 200 1150 3000 0".encode()).hexdigest()[:16]
    assert sorted(row[0] for row in query_rows(lake, "SELECT object_id FROM boxes")) == sorted(original_ids)

    siftlake.classes(lake, rename={"cat": "lynx"})
    edited = [create_box("dog", 41), create_box("dog", 20), create_box("lynx", 20), create_box("dog", 1.5)]
    siftlake.annotate(lake, "ada", boxes={"a.png": edited})
    edited_ids = get_object_ids(lake)
    assert edited_ids[:3] == original_ids[:3]
    assert edited_ids[3] not in original_ids


@pytest.mark.parametrize("seed", range(5))
def test_regions_are_the_connected_components_of_each_value(seed):
    rng = np.random.default_rng(seed)
    values = rng.choice([0, 3, 300], (14, 20)).repeat(3, axis=0).repeat(2, axis=1).astype(np.uint16)
    expected = set()
    for value in np.unique(values):
        components, count = ndimage.label(values == value, np.ones((3, 3)))
        pixel_sets = (components == number for number in range(1, count + 1))
        expected |= {(value, pixels.tobytes()) for pixels in pixel_sets if pixels.sum() >= MIN_REGION_PIXELS}
    regions = find_regions(values)
    outlines = [geometry.parse_outline(region.outline) for region in regions]
    pixel_sets = [geometry.rasterise_outline(outline, 40, 42).tobytes() for outline in outlines]
    assert sorted(zip((region.value for region in regions), pixel_sets, strict=True)) == sorted(expected)
    assert [region[1:5] for region in regions] == list(map(geometry.compute_bounds, outlines))


def test_views_and_formats_agree_on_which_classes_are_not_objects(small_lake):
    names = [*VOID_NAMES, "Void", "_background_", "Back ground", "BG", "0", "no defect", "other", "road", "avoid"]
    query = f"""
        SELECT name, regexp_full_match(name, '{NON_OBJECT_NAME_PATTERN}', 'i'),
               regexp_full_match(name, '{NON_OBJECT_NAME_PATTERN}|{ZERO_VALUE_NAME_PATTERN}', 'i')
        FROM unnest({names}) AS names(name)"""
    for name, *actual in query_rows(small_lake, query):
        is_void = name.lower() in VOID_NAMES
        assert actual == [is_void or is_background(ClassInfo("segment", name, value)) for value in (1, 0)], name
