"""Lakes of the learnable scenes, with known errors in their boxes or masks."""

import numpy as np
from PIL import Image

import siftlake
from tests.support.basics import write_file
from tests.support.learnable_sets import create_mask, create_scene, get_split

SCENE_COUNT = 60
MASK_CLASSES = ["floor", "red", "blue", "void"]
# Scene index -> the kind of its error. The last is in val, and the others are in train.
BOX_ERRORS = {3: "wrong_class", 4: "missing_box", 5: "misplaced_box", 8: "spurious_box", 9: "duplicate_box"}
BOX_ERRORS |= {10: "spurious_box", 11: "missing_box"}
SWAPPED_MASK, ERODED_MASK = 3, 4


def get_path(index):
    return f"{get_split(index)}/{index:03}.png"


def get_true_boxes(index):
    return [dict(zip(("label", "x1", "y1", "x2", "y2"), box, strict=True)) for box in create_scene(index)[1]]


def get_flawed_boxes(index):
    """Return the boxes of a scene with its error in BOX_ERRORS, which affects the red box if there is one."""
    boxes = get_true_boxes(index)
    if index == 3:
        boxes[0]["label"] = "blue"
    elif index in (4, 11):
        del boxes[0]
    elif index == 5:
        shift = 0.5 * (boxes[0]["x2"] - boxes[0]["x1"])
        boxes[0] |= {"x1": boxes[0]["x1"] + shift, "x2": boxes[0]["x2"] + shift}
    elif index == 8:
        boxes.append({"label": "red", "x1": 10, "y1": 20, "x2": 34, "y2": 44})
    elif index == 9:
        boxes.append(boxes[0])
    elif index == 10:
        boxes.append({"label": "blue", "x1": 1, "y1": 1, "x2": 2, "y2": 2})
    return boxes


def get_true_mask(index):
    return np.minimum(create_mask(index), MASK_CLASSES.index("void"))


def get_flawed_mask(index):
    mask = get_true_mask(index)
    if index == SWAPPED_MASK:
        mask[mask == 1] = 2
    elif index == ERODED_MASK:
        _, x1, y1, x2, y2 = create_scene(index)[1][0]
        core = mask[y1 + 6 : y2 - 6, x1 + 6 : x2 - 6].copy()
        mask[mask == 1] = 0
        mask[y1 + 6 : y2 - 6, x1 + 6 : x2 - 6] = core
    return mask


def create_flawed_lake(root, task, encoder, scene_count=SCENE_COUNT):
    """Return a lake with flawed boxes or masks, which is embedded unless `encoder` is None."""
    for index in range(scene_count):
        write_file(root / "set" / get_path(index), Image.fromarray(create_scene(index)[0]))
    lake = root / "lake"
    siftlake.ingest(lake, root / "set")
    if task == "detect":
        siftlake.annotate(lake, annotator="ann", boxes={get_path(i): get_flawed_boxes(i) for i in range(scene_count)})
    else:
        masks = {get_path(index): (get_flawed_mask(index), MASK_CLASSES) for index in range(scene_count)}
        siftlake.annotate(lake, annotator="ann", masks=masks)
    if encoder:
        siftlake.embed(lake, encoder=encoder, precision="fp32")
    return lake


def load_issues(lake):
    """Return the rows of `object_issues` by scene index. No scene may have several."""
    rows = siftlake.sql(lake, "SELECT i.*, path FROM object_issues i JOIN samples ON id = sample_id").to_dicts()
    issues = {int(row["path"][-7:-4]): row for row in rows}
    assert len(issues) == len(rows), rows
    return issues
