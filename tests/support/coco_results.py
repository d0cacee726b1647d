"""A seeded COCO data set, noisy detections of it, and pycocotools' scores of those as the reference."""

import io
import json
from contextlib import redirect_stdout

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.support.basics import create_image, write_file

WIDTH, HEIGHT = 192, 144
CATEGORIES = {7: "cat", 3: "dog", 12: "<b>bird"}
IMAGE_COUNT = 30


def create_triangle(x, y, width, height):
    return [[x, y, x + width, y, x, y + height]]


def write_ground_truth(directory):
    """Write `images/` and `truth.json`, whose image ids are not in path order, and return the JSON content."""
    rng = np.random.default_rng(0)
    images, annotations = [], []
    for index, image_id in enumerate((100 + 3 * rng.permutation(IMAGE_COUNT)).tolist()):
        name = f"photo_{index:02}.png"
        write_file(directory / "images" / name, create_image(index, size=(WIDTH, HEIGHT)))
        images.append({"id": image_id, "file_name": name, "width": WIDTH, "height": HEIGHT})
        for _ in range(rng.integers(7)):
            box = [*rng.integers(0, [80, 30]).tolist(), *rng.integers(10, 112, 2).tolist()]
            fields = {"bbox": box, "segmentation": create_triangle(*box), "area": box[2] * box[3] / 2}
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": int(rng.choice([*CATEGORIES]))}
            annotations.append(ids | fields | {"iscrowd": int(rng.random() < 0.08)})
    categories = [{"id": category_id, "name": name} for category_id, name in CATEGORIES.items()]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    write_file(directory / "truth.json", json.dumps(content))
    return content


def create_results(truth, seed, noise=5, with_masks=False):
    """Return up to three detections of each object, with tied and very low scores, and boxes past the image's edge."""
    rng = np.random.default_rng(seed)
    results = []
    for annotation in truth["annotations"]:
        for _ in range(rng.choice(4, p=[0.2, 0.5, 0.2, 0.1])):
            box = (annotation["bbox"] + rng.normal(0, noise * rng.choice([0.5, 1, 4]), 4)).round(3)
            box[2:] = box[2:].clip(min=2)
            category_id = annotation["category_id"] if rng.random() < 0.85 else int(rng.choice([*CATEGORIES]))
            score = float(rng.choice([0.001, 0.004, 0.3, 0.6, 0.6, 0.9]))
            result = {"image_id": annotation["image_id"], "category_id": category_id, "score": score}
            if with_masks:
                rle = coco_mask.frPyObjects(create_triangle(*box.tolist()), HEIGHT, WIDTH)[0]
                results.append(result | {"segmentation": rle | {"counts": rle["counts"].decode()}})
            else:
                results.append(result | {"bbox": box.tolist()})
    return results


def run_pycocotools(truth, results, iou_type="bbox"):
    """Return the evaluated and summarised COCOeval."""
    with redirect_stdout(io.StringIO()):
        ground_truth = COCO()
        ground_truth.dataset = json.loads(json.dumps(truth))
        ground_truth.createIndex()
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(json.loads(json.dumps(results))), iou_type)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation
