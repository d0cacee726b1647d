"""Builds a data set of boxes with two imported detectors and with issues, all of whose outcomes are known."""

import json

import numpy as np
import polars as pl
from PIL import Image

import siftlake
from siftlake.lake.schema import BOX_COLUMNS, OBJECT_CORRECTION, SUGGESTED_BOX_COLUMNS
from siftlake.lake.store import Lake
from siftlake.lake.writing import RunOutcome, begin_run
from tests.support.annotations import write_coco_file
from tests.support.basics import create_image, query_rows, write_file

DATASET = "objects"
IMAGE_NAMES = [f"{number}.png" for number in range(7)]  # the last one is not annotated
CAT, DOG = 1, 2  # category ids
CAT_BOX, DOG_BOX, EMPTY_BOX = [4, 4, 30, 30], [50, 30, 40, 36], [4, 44, 20, 20]  # x, y, width, height
# Model -> (image index, category id, box, confidence)
PREDICTIONS = {
    "first": [
        *((index, CAT, CAT_BOX, 0.9) for index in range(7)),
        *((index, DOG, DOG_BOX, 0.6) for index in range(1, 6)),
        (0, DOG, EMPTY_BOX, 0.7),
    ],
    "second": [(index, DOG, DOG_BOX, 0.8) for index in range(6)],
}


def add_detection_dataset(lake, directory, encoder):
    """Add six images with a red `cat` and a blue `dog`, and one without annotations, and embed their objects."""
    for number, name in enumerate(IMAGE_NAMES):
        pixels = np.array(create_image(number, "green"))
        for (x, y, width, height), colour in ((CAT_BOX, "red"), (DOG_BOX, "blue")):
            pixels[y : y + height, x : x + width] = create_image(100 + number, colour, (width, height))
        write_file(directory / "images" / name, Image.fromarray(pixels))
    siftlake.ingest(lake, directory / "images", dataset=DATASET)
    boxes = [(index, *entry) for index in range(6) for entry in ((CAT, CAT_BOX), (DOG, DOG_BOX))]
    siftlake.label(lake, write_coco_file(directory / "truth.json", boxes, IMAGE_NAMES[:6]), dataset=DATASET)
    siftlake.embed(lake, encoder=encoder, dataset=DATASET)


def write_predictions(directory, model):
    """Write the COCO results of `model`, which is a key of PREDICTIONS, and return the path."""
    results = [
        {"image_id": IMAGE_NAMES[index], "category_id": category_id, "bbox": box, "score": confidence}
        for index, category_id, box, confidence in PREDICTIONS[model]
    ]
    return write_file(directory / f"{model}.json", json.dumps(results))


def add_box_issues(lake):
    """Store four issues of the image `0.png`: its cat is misplaced, its dog is a cat, and two cats have no box."""
    query = f"""
        SELECT object_id, sample_id, label, x1, y1, x2, y2 FROM boxes JOIN samples ON id = sample_id
        WHERE dataset = '{DATASET}' AND path = '0.png' ORDER BY label"""
    cat, dog = (
        dict(zip(("object_id", "sample_id", "label", *BOX_COLUMNS), row, strict=True))
        for row in query_rows(lake, query)
    )

    def create_issue(kind, score, annotated, suggested_box):
        fields = {"issue_id": f"{annotated.get('object_id', score)}:{kind}", "kind": kind, "score": score}
        suggestion = dict(zip(SUGGESTED_BOX_COLUMNS, suggested_box, strict=True), suggested_label="cat")
        return (
            {"sample_id": cat["sample_id"], "label_set": "default", "task": "detect"} | annotated | fields | suggestion
        )

    issues = [
        create_issue("misplaced_box", 0.9, cat, (6, 6, 36, 36)),
        create_issue("wrong_class", 0.9, dog, [dog[name] for name in BOX_COLUMNS]),
        create_issue("missing_box", 0.9, {}, (4, 44, 24, 64)),
        create_issue("missing_box", 0.8, {}, (60, 2, 80, 22)),
    ]
    with begin_run(Lake.open(lake), "annotate", DATASET, {}, ()) as run:
        run.write("object_issues", pl.DataFrame(issues, OBJECT_CORRECTION).with_columns(status=pl.lit("open")))
        run.finish(RunOutcome())


def query_boxes(lake, path):
    """Return the sorted (label, x1, y1, x2, y2) of the image `path`."""
    query = f"""
        SELECT label, x1, y1, x2, y2 FROM boxes JOIN samples ON id = sample_id
        WHERE dataset = '{DATASET}' AND path = '{path}' ORDER BY ALL"""
    return query_rows(lake, query)
