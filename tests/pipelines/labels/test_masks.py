import numpy as np
import pytest
from PIL import Image

import siftlake
from tests.support.annotations import create_striped_mask, get_class_names, get_masks, get_pixel_classes, write_images
from tests.support.basics import create_image, encode_image, get_labels_by_path, query_rows, query_value, write_file

RED, GREEN, BLACK = (128, 0, 0), (0, 128, 0), (0, 0, 0)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


def create_palette_image(values, *colours):
    image = Image.fromarray(values)
    image.putpalette([level for colour in colours for level in colour] + [224] * (768 - 3 * len(colours)))
    return image


@pytest.mark.long
@pytest.mark.parametrize(
    ("mask", "table", "legend"),
    [
        (Image.fromarray(create_striped_mask(0, 3, 255)), None, {0: "0", 3: "3", 255: "void"}),
        (Image.fromarray(create_striped_mask(0, 255)), None, {0: "background", 255: "foreground"}),
        (Image.fromarray(create_striped_mask(0, 255)).convert("1"), "name\nsound\ncrack", {0: "sound", 255: "crack"}),
        (
            Image.fromarray(create_striped_mask(1, 2, 9)),
            "Pixel Value; Class\n2;road\n1;sky",
            {1: "sky", 2: "road", 9: "void"},
        ),
        (
            Image.fromarray(create_striped_mask(0, 300, dtype=np.uint16)),
            "id,name\n300,cell",
            {0: "background", 300: "cell"},
        ),
        (Image.fromarray(create_striped_mask(1, 2)).convert("RGB"), "value,name\n1,sky\n2,road", {1: "sky", 2: "road"}),
        (create_palette_image(create_striped_mask(0, 2, 255), BLACK, RED, GREEN), None, {0: "0", 2: "2", 255: "void"}),
        (
            create_palette_image(create_striped_mask(0, 1), GREEN, RED),
            "name,r,g,b\nroof,128,0,0\ngrass,0,128,0",
            {1: "grass", 0: "roof"},
        ),
        (
            Image.fromarray(create_striped_mask(GREEN, BLACK)),
            "name,r,g,b\nvoid,0,0,0\nx,1,1,1\ngrass,0,128,0",
            {2: "grass", 0: "void"},
        ),
        (Image.fromarray(create_striped_mask(RED, (9, 9, 8))), "name,colour\nroof,#800000", {0: "roof", 255: "void"}),
        (Image.fromarray(create_striped_mask(BLACK, GREEN, RED)), None, {0: "background", 1: "#008000", 2: "#800000"}),
    ],
)
def test_every_mask_encoding_preserves_each_pixel_class(lake, root, tmp_path, mask, table, legend):
    write_file(write_images(root, "images/a.png") / "masks/a.png", mask)
    if table:
        write_file(root / "classes.csv", table)
    assert siftlake.ingest(lake, root).added == 1
    values, stored_legend = get_masks(lake)["images/a.png"]
    assert (stored_legend, values.tolist()) == (legend, create_striped_mask(*legend, dtype=int).tolist())
    assert not siftlake.export(lake, tmp_path / "out", format="masks").lost
    assert np.array_equal(Image.open(tmp_path / "out/masks/a.png"), values)
    siftlake.ingest(second_lake := tmp_path / "again", tmp_path / "out")
    assert get_masks(second_lake)["images/a.png"][1] == legend


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("a.jpg", "a_mask.png"),
        ("a.jpg", "a.png"),
        ("images/a_1.png", "GroundTruth/a_1_GT.bmp"),
        ("train/a.png", "trainannot/a.png"),
        ("val/a.png", "val_labels/a_L.png"),
        ("JPEGImages/a.jpg", "SegmentationClass/a.png"),
        ("img_dir/x/a.jpg", "masks/x/a_manual1.gif"),
    ],
)
def test_masks_with_conventional_names_are_detected_and_are_not_samples(lake, root, image, mask):
    write_file(write_images(root, image) / mask, Image.fromarray(create_striped_mask(0, 1)))
    assert siftlake.ingest(lake, root).added == 1
    assert list(get_masks(lake)) == [image]


def test_photos_named_like_masks_are_samples(lake, root):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (72, 96, 3), np.uint8))
    for name in ("mask/1.png", "bare/1.png", "bare/2.png", "bare/2_L.png", "bare/1.jpg"):
        write_file(root / name, noise)
    result = siftlake.ingest(lake, root, labels="folders")
    assert (result.added, result.annotations, get_labels_by_path(lake)["mask/1.png"]) == (5, None, "mask")


def test_files_with_different_palettes_are_matched_by_colour(lake, root):
    write_file(
        write_images(root, "a.jpg", "b.jpg") / "masks/a.png",
        create_palette_image(create_striped_mask(0, 1), RED, GREEN),
    )
    write_file(root / "masks/b.png", create_palette_image(create_striped_mask(1, 0), GREEN, RED))
    siftlake.ingest(lake, root)
    assert get_pixel_classes(get_masks(lake)["a.jpg"]) == get_pixel_classes(get_masks(lake)["b.jpg"])


def test_mismatched_lossy_and_orphan_masks_are_skipped(lake, root):
    write_file(
        write_images(root, "a.jpg", "b.jpg", "c.jpg") / "masks/a.png", Image.fromarray(create_striped_mask(0, 1))
    )
    write_file(root / "masks/b.png", Image.fromarray(create_striped_mask(0, 1, size=(48, 36))))
    write_file(root / "masks/c.jpg", encode_image(Image.fromarray(create_striped_mask(0, 120, 255)), "JPEG"))
    write_file(root / "masks/orphan.png", Image.fromarray(create_striped_mask(0, 1)))
    result = siftlake.ingest(lake, root)
    assert (result.added, list(get_masks(lake)), len(result.annotations.problems)) == (3, ["a.jpg"], 3)
    assert "save it as PNG" in query_value(lake, "SELECT reason FROM rejects")


def test_mask_directory_can_be_imported_later_and_is_stored_in_the_lake(lake, root, tmp_path):
    siftlake.ingest(lake, write_images(root, "a.jpg", "b.jpg"))
    file = write_file(tmp_path / "drawn/a.png", Image.fromarray(create_striped_mask(1, 0)))
    write_file(tmp_path / "drawn/labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\nrust:128,0,0::\n")
    assert siftlake.label(lake, file.parent).annotations.masks == 1
    assert siftlake.label(lake, file.parent).run is None
    file.unlink()
    moved = lake.rename(tmp_path / "moved")
    assert (get_masks(moved)["a.jpg"][1], get_class_names(moved, "segment")) == (
        {0: "background", 1: "rust"},
        ["background", "rust"],
    )
    write_file(moved / query_rows(moved, "SELECT uri FROM masks")[0][0], create_image(0))
    assert not siftlake.check(moved).ok
