"""The meaning of a mask's values: classes, blends of two values, or instance ids."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from siftlake.formats.annotation_directory import find_annotations
from siftlake.formats.annotations import geometry
from siftlake.formats.paths.listing import list_files
from tests.support.annotations import IMAGE_SIZE, create_striped_mask, write_images
from tests.support.basics import encode_image, write_file


def read_masks(root, masks, suffix=".png", directory="masks"):
    for index, mask in enumerate(masks):
        write_file(write_images(root, f"images/{index}.png") / f"{directory}/{index}{suffix}", mask)
    (parsed,) = find_annotations(root, list_files(root, "marker"))
    return parsed


def get_class_pixels(item, label):
    return np.isin(item.mask.load(), [value for value, name in item.mask.legend.items() if name == label])


def draw_shapes(*colours, mode="L"):
    image = Image.new(mode, IMAGE_SIZE)
    for index, colour in enumerate(colours):
        ImageDraw.Draw(image).ellipse((5 + 45 * index, 9, 44 + 45 * index, 60), colour)
    return image


def blur(image):
    return image.filter(ImageFilter.GaussianBlur(1))


def compress(image):
    return encode_image(image, "JPEG", quality=60)


SMOOTHED_MASKS = {
    "blurred": (blur(draw_shapes(255)), ".png"),
    "resized": (draw_shapes(255).resize((48, 36), Image.Resampling.BOX).resize(IMAGE_SIZE), ".png"),
    "red": (blur(draw_shapes("#c00000", mode="RGB")), ".png"),
    "palette": (blur(draw_shapes(255)).convert("RGB").quantize(), ".png"),
    "jpeg": (compress(draw_shapes(255)), ".jpg"),
    "colour jpeg": (compress(draw_shapes("white", mode="RGB")), ".jpg"),
    "webp": (encode_image(draw_shapes(255), "WEBP"), ".webp"),
}


@pytest.mark.parametrize("name", SMOOTHED_MASKS)
def test_a_smoothed_binary_mask_is_thresholded(tmp_path, name):
    mask, suffix = SMOOTHED_MASKS[name]
    parsed = read_masks(tmp_path, [mask], suffix)
    assert [info.label for info in parsed.classes] == ["background", "foreground"]
    assert (get_class_pixels(parsed.items[0], "foreground") != (np.asarray(draw_shapes(1)) > 0)).mean() < 0.01


@pytest.mark.parametrize(
    "table", ["value,name\n0,skin\n1,mole", "name,r,g,b\nmole,255,255,255\nskin,0,0,0", "name\nmole"]
)
def test_a_class_table_names_the_thresholded_foreground(tmp_path, table):
    write_file(tmp_path / "classes.csv", table)
    foreground = get_class_pixels(read_masks(tmp_path, [compress(draw_shapes(255))], ".jpg").items[0], "mole")
    assert (foreground[35, 25], foreground[0, 0]) == (True, False)


@pytest.mark.parametrize(
    ("mask", "suffix", "cause"),
    [(blur(draw_shapes(100, 255)), ".png", "smoothed"), (compress(draw_shapes(100, 255)), ".jpg", "save it as PNG")],
    ids=["blurred", "jpeg"],
)
def test_a_smoothed_mask_of_several_classes_is_rejected(tmp_path, mask, suffix, cause):
    parsed = read_masks(tmp_path, [mask], suffix)
    assert (parsed.items, cause in next(iter(parsed.unreadable_files.values()))) == ([], True)


def draw_squares(*values):
    pixels = np.zeros(IMAGE_SIZE[::-1], np.uint16)
    for index, value in enumerate(values):
        row, column = divmod(index, 10)
        pixels[9 * row : 9 * row + 6, 9 * column : 9 * column + 6] = value
    return Image.fromarray(pixels)


@pytest.mark.parametrize(
    "masks",
    [
        [Image.fromarray(create_striped_mask(0, 64, 170, 255))],
        [Image.fromarray(create_striped_mask(0, 1, 2, 3, 4))] * 2,
        [draw_squares(1, 2, 1, 2, 3, 3), draw_squares(1, 2, 3, 4, 1, 2, 4)],
        [draw_squares(2, 5, 7), draw_squares(1, 3, 4, 6, 7)],
    ],
)
def test_class_ids_are_kept(tmp_path, masks):
    parsed = read_masks(tmp_path, masks)
    assert [item.mask.load().tolist() for item in parsed.items] == [np.asarray(mask).tolist() for mask in masks]


@pytest.mark.parametrize(
    ("id_lists", "directory"),
    [([(1, 2), (1, 2, 3, 4, 5)], "masks"), ([range(300, 1100, 20)], "masks"), ([(4, 9)], "instances")],
)
def test_instance_ids_become_objects_of_one_class(tmp_path, id_lists, directory):
    parsed = read_masks(tmp_path, [draw_squares(*ids) for ids in id_lists], directory=directory)
    assert {info.label for info in parsed.classes} == {"background", "foreground"}
    for ids, mask_item, object_item in zip(id_lists, parsed.items[::2], parsed.items[1::2], strict=True):
        pixels = np.asarray(draw_squares(*ids))
        assert np.array_equal(get_class_pixels(mask_item, "foreground"), pixels > 0)
        assert [shape.outline for shape in object_item.shapes] == [
            geometry.encode_rle(pixels == value) for value in ids
        ]


def test_a_colour_for_each_object_is_an_instance_mask_of_the_only_listed_class(tmp_path):
    palette = np.random.default_rng(0).integers(1, 256, (41, 3), np.uint8)
    palette[0] = 0
    write_file(tmp_path / "classes.txt", "cell")
    parsed = read_masks(tmp_path, [Image.fromarray(palette[np.asarray(draw_squares(*range(1, 41)))])])
    assert [shape.label for shape in parsed.items[1].shapes] == ["cell"] * 40


@pytest.mark.parametrize("has_boxes", [False, True])
def test_instance_ids_take_their_classes_from_boxes_or_the_class_mask(tmp_path, has_boxes):
    write_images(tmp_path, "JPEGImages/a.jpg")
    write_file(tmp_path / "SegmentationObject/a.png", Image.fromarray(create_striped_mask(2, 1, 255, 0)))
    write_file(tmp_path / "SegmentationClass/a.png", Image.fromarray(create_striped_mask(1, 2, 255, 0)))
    write_file(tmp_path / "classes.csv", "id,name\n0,background\n1,cat\n2,dog\n")
    if has_boxes:
        template = "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>1</ymin>"
        template += "<xmax>{}</xmax><ymax>70</ymax></bndbox></object>"
        objects = "".join(template.format(*row) for row in [("dog", 25, 50), ("bird", 70, 90), ("cat", 1, 24)])
        write_file(tmp_path / "Annotations/a.xml", f"<annotation>{objects}</annotation>")
    items = [item for parsed in find_annotations(tmp_path, list_files(tmp_path, "marker")) for item in parsed.items]
    expected = {
        label: geometry.encode_rle(create_striped_mask(1, 2, 0, 0) == value)
        for value, label in enumerate(["cat", "dog"], 1)
    }
    assert {shape.label: shape.outline for item in items for shape in item.shapes or ()} == expected | (
        {"bird": None} if has_boxes else {}
    )
    assert sum(item.mask is not None for item in items) == 1


def test_cityscapes_gives_one_named_mask_and_the_objects_of_each_image(tmp_path):
    for split, values in (("train", (7, 26)), ("test", (0, 1))):
        stem = f"{split}/ulm/ulm_{split}_19"
        write_images(tmp_path, f"leftImg8bit/{stem}_leftImg8bit.png")
        for suffix in ("gtFine_labelIds", "gtFine_color", "gtCoarse_labelIds"):
            write_file(
                tmp_path / f"{suffix.partition('_')[0]}/{stem}_{suffix}.png",
                Image.fromarray(create_striped_mask(*values)),
            )
        instance_ids = create_striped_mask(7, 7, 7, 26, 26000, 26001, dtype=np.uint16)
        write_file(tmp_path / f"gtFine/{stem}_gtFine_instanceIds.png", Image.fromarray(instance_ids))
    (parsed,) = find_annotations(tmp_path, list_files(tmp_path, "marker"))
    item, object_item = parsed.items
    assert [(shape.label, shape.iscrowd) for shape in object_item.shapes] == [("car", True), *[("car", False)] * 2]
    assert (len(parsed.consumed_uris), item.file.endswith("gtFine_labelIds.png")) == (8, True)
    assert (item.name.endswith("_19_leftImg8bit"), item.mask.legend[7], item.mask.legend[26]) == (True, "road", "car")
