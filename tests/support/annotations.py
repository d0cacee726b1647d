"""Small annotated data sets, written without Siftlake's own writers, and queries for what a lake stored."""

import json

import numpy as np
from PIL import Image

from tests.support.basics import create_image, query_rows, write_file

IMAGE_SIZE = (96, 72)


def write_images(root, *names, size=IMAGE_SIZE):
    for name in names:
        seed = sum(name.encode()) + 1000 * len(name) + names.index(name)
        write_file(root / name, create_image(seed, size=size))
    return root


def write_coco_file(path, annotations, names=("a.png",), categories=("cat", "dog"), size=IMAGE_SIZE, **extra_fields):
    """Each annotation is (image index, category id, a bbox or a dict of fields). Category ids start at 1."""
    width, height = size
    content = {
        "images": [
            {"id": image_id, "file_name": name, "width": width, "height": height} for image_id, name in enumerate(names)
        ],
        "categories": [{"id": category_id, "name": name} for category_id, name in enumerate(categories, 1)],
        "annotations": [
            {"id": annotation_id, "image_id": image_id, "category_id": category_id}
            | (fields if isinstance(fields, dict) else {"bbox": fields})
            for annotation_id, (image_id, category_id, fields) in enumerate(annotations)
        ],
    }
    return write_file(path, json.dumps(content | extra_fields))


def write_voc_file(path, objects, size=IMAGE_SIZE, filename="stale.jpg"):
    """Each object is (class name, x1, y1, x2, y2)."""
    box_template = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    body = "".join(
        f"<object><name>{name}</name><bndbox>{box_template.format(*box)}</bndbox></object>" for name, *box in objects
    )
    header = f"<filename>{filename}</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return write_file(path, f"<annotation>{header}{body}</annotation>")


def create_striped_mask(*values, size=IMAGE_SIZE, dtype=np.uint8):
    """Return an array with a vertical stripe of each of `values`, which are numbers or colours."""
    width, height = size
    row = np.array(values, dtype)[np.arange(width) * len(values) // width]
    return np.repeat(row[None], height, axis=0)


def get_boxes(lake):
    """Return the sorted (label, x1, y1, x2, y2) of each sample, by path."""
    boxes_by_path = {}
    query = "SELECT path, label, x1, y1, x2, y2 FROM boxes JOIN samples ON id = sample_id ORDER BY ALL"
    for path, *box in query_rows(lake, query):
        boxes_by_path.setdefault(path, []).append(tuple(box))
    return boxes_by_path


def get_masks(lake):
    """Return the stored pixel values and the legend of each sample's mask, by path."""
    query = "SELECT path, m.uri, legend FROM masks m JOIN samples ON id = sample_id"
    return {
        path: (np.asarray(Image.open(uri)), {entry["value"]: entry["label"] for entry in legend})
        for path, uri, legend in query_rows(lake, query)
    }


def get_pixel_classes(mask):
    """Return the class name of each pixel of an entry of `get_masks`, as nested lists."""
    values, legend = mask
    return np.vectorize(legend.get)(values).tolist()


def get_class_names(lake, task="detect"):
    return [name for (name,) in query_rows(lake, f"SELECT label FROM classes WHERE task = '{task}' ORDER BY class_id")]


def get_object_counts(lake):
    """Return each sample's number of objects by path, or None if it is unlabelled."""
    query = "SELECT path, len(objects) FROM samples LEFT JOIN (FROM annotations WHERE current) ON id = sample_id"
    return dict(query_rows(lake, query))
