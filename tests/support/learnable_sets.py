"""Small data sets that a tiny network can learn in seconds."""

import json

import numpy as np
from PIL import Image

from tests.support.basics import write_file

SCENE_SHAPE = 64, 96
OBJECT_COLOURS = {"red": (250, 30, 30), "blue": (30, 30, 250)}


def write_stripe_classes(root, images_per_class, start=0):
    """Write two class directories whose images differ only in the orientation of their stripes."""
    for axis, label in enumerate(("across", "down")):
        for index in range(start, start + images_per_class):
            rng = np.random.default_rng([axis, index])
            wave = np.sin(np.indices((32, 32))[axis] * rng.uniform(0.6, 1.4) + rng.uniform(0, 6))
            pixels = rng.uniform(90, 160) + 50 * wave + rng.normal(0, 25, (32, 32))
            write_file(root / label / f"{index:03}.png", Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))
    return root


def create_scene(index):
    """Return noise with a red square on the left and a blue one on the right, and their (label, x1, y1, x2, y2).

    Every eighth scene is empty.
    """
    rng = np.random.default_rng(index)
    pixels = rng.integers(90, 170, (*SCENE_SHAPE, 3), np.uint8)
    boxes = []
    for column, (label, colour) in enumerate(OBJECT_COLOURS.items() if index % 8 else ()):
        side = int(rng.integers(18, 30))
        x, y = 48 * column + int(rng.integers(48 - side)), int(rng.integers(64 - side))
        pixels[y : y + side, x : x + side] = colour
        boxes.append((label, x, y, x + side, y + side))
    return pixels, boxes


def get_split(index):
    return {1: "val", 2: "test"}.get(index % 5, "train")


def write_detection_set(root, image_count):
    """Write scenes as a COCO data set with boxes and outlines, one directory per split."""
    height, width = SCENE_SHAPE
    for split in ("train", "val", "test"):
        indices = [index for index in range(image_count) if get_split(index) == split]
        for index in indices:
            write_file(root / split / f"{index:03}.png", Image.fromarray(create_scene(index)[0]))
        annotations = [
            {"image_id": index, "category_id": list(OBJECT_COLOURS).index(label), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            | {"segmentation": [[x1, y1, x2, y1, x2, y2, x1, y2]]}
            for index in indices
            for label, x1, y1, x2, y2 in create_scene(index)[1]
        ]
        coco = {
            "images": [
                {"id": index, "file_name": f"{index:03}.png", "height": height, "width": width} for index in indices
            ],
            "categories": [{"id": index, "name": label} for index, label in enumerate(OBJECT_COLOURS)],
            "annotations": [annotation | {"id": index} for index, annotation in enumerate(annotations)],
        }
        write_file(root / split / "_annotations.coco.json", json.dumps(coco))
    return root


def create_mask(index):
    """Return the mask of a scene: 0 is floor, 1 red and 2 blue. The top four rows are void (255)."""
    mask = np.zeros(SCENE_SHAPE, np.uint8)
    for label, x1, y1, x2, y2 in create_scene(index)[1]:
        mask[y1:y2, x1:x2] = 1 + list(OBJECT_COLOURS).index(label)
    mask[:4] = 255
    return mask


def write_segmentation_set(root, image_count):
    """Write scenes under `images/` and their masks under `masks/`, with a class table."""
    for index in range(image_count):
        write_file(root / "images" / get_split(index) / f"{index:03}.png", Image.fromarray(create_scene(index)[0]))
        write_file(root / "masks" / get_split(index) / f"{index:03}.png", Image.fromarray(create_mask(index)))
    write_file(root / "classes.csv", "id,name\n0,floor\n1,red\n2,blue\n255,void\n")
    return root
