"""Pasted objects are annotated exactly where they appear."""

import numpy as np
import pytest
from PIL import Image

import siftlake
from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.schema import Shape
from siftlake.pipelines.synthetic.annotation_editing import ShapeEditor
from tests.support.basics import query_rows, query_value, write_file
from tests.support.diffusion_models import save_pixel_model

SIDE = 96


def write_scenes(root, as_masks):
    """Every scene has a blue square, and every fourth a red one. The masks' values are 0, 1 for blue and 2 for red."""
    for index in range(12):
        rng = np.random.default_rng(index)
        pixels, mask = rng.integers(110, 150, (SIDE, SIDE, 3), np.uint8), np.zeros((SIDE, SIDE), np.uint8)
        lines = []
        for value, colour in [(1, (20, 20, 250)), (2, (250, 20, 20))][: 1 + (index % 4 == 0)]:
            x, y = 48 * (value - 1) + rng.integers(4, 28), rng.integers(4, 76)
            pixels[y : y + 16, x : x + 16], mask[y : y + 16, x : x + 16] = colour, value
            lines.append(f"{value - 1} {(x + 8) / SIDE} {(y + 8) / SIDE} {16 / SIDE} {16 / SIDE}")
        split = "val" if index > 9 else "train"
        write_file(root / "images" / split / f"{index}.png", Image.fromarray(pixels))
        if as_masks:
            write_file(root / "masks" / split / f"{index}.png", Image.fromarray(mask))
        else:
            write_file(root / "labels" / split / f"{index}.txt", "\n".join(lines))
    write_file(root / "classes.txt", "floor\nblue\nred" if as_masks else "blue\nred")
    return root


def load_red_pixels(lake, sample_id, as_masks):
    if as_masks:
        uri = query_value(lake, f"SELECT DISTINCT uri FROM masks WHERE sample_id = '{sample_id}'")
        return np.asarray(Image.open(uri)) == 2
    pixels = np.zeros((SIDE, SIDE), bool)
    for box in query_rows(lake, f"SELECT x1, y1, x2, y2 FROM boxes WHERE sample_id = '{sample_id}' AND label = 'red'"):
        x1, y1, x2, y2 = map(round, box)
        pixels[y1:y2, x1:x2] = True
    return pixels


@pytest.mark.parametrize("as_masks", [False, True])
def test_pasted_objects_match_their_annotations(lake, tmp_path, tiny_vit, as_masks):
    siftlake.ingest(lake, write_scenes(tmp_path / "scenes", as_masks))
    siftlake.embed(lake, encoder=tiny_vit, precision="fp32")
    result = siftlake.fill(lake, model=save_pixel_model(tmp_path / "ddpm"))
    assert (result.method, result.shares, [row.label for row in result.classes]) == ("paste", [], ["red"])
    assert result.used == result.classes[0].lacking
    for sample_id, uri in query_rows(lake, "SELECT sample_id, uri FROM fills"):
        pixels = np.asarray(Image.open(uri)).astype(int)
        is_red, is_annotated = pixels[..., 0] - pixels[..., 2] > 110, load_red_pixels(lake, sample_id, as_masks)
        assert (is_red & is_annotated).sum() > 0.85 * (is_red | is_annotated).sum() > 400
    query = "SELECT DISTINCT split FROM samples WHERE synthetic OR id IN (SELECT unnest(sources) FROM fills)"
    assert query_rows(lake, query) == [("train",)]
    assert siftlake.check(lake).ok


def test_a_box_that_encloses_another_object_is_not_pasted():
    editor = ShapeEditor([Shape("rider", 0, 0, 30, 30), Shape("helmet", 5, 5, 10, 10)], 40, 40)
    assert editor.sample_object_mask("rider", np.random.default_rng(0)) is None
    assert editor.sample_object_mask("helmet", np.random.default_rng(0)).sum() == 25


def test_a_pasted_object_is_removed_from_the_outline_that_it_covers():
    editor = ShapeEditor([Shape("car", 0, 0, 20, 20, "[[0,0,20,0,20,20,0,20]]")], 40, 40)
    pasted_pixels = np.zeros((40, 40), bool)
    pasted_pixels[15:25, 15:25] = True
    editor.add_object("dog", pasted_pixels, has_outline=True)
    areas = [geometry.compute_area(geometry.parse_outline(shape.outline)) for shape in editor.get_annotation().shapes]
    assert areas == [375, 100]
