"""The eleven classification sets on which selection, cleaning, fills and pretraining are measured.

Constants are chosen on `TUNING_SETS`. `HELD_OUT_SETS` are only reported.
"""

import gzip
import random
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image
from sklearn.datasets import load_digits

import siftlake
from benchmarks.harness import Workspace
from siftlake.lake.store import Lake
from siftlake.lake.writing import RunOutcome, begin_run
from siftlake.pipelines.datasets.mask_regions import store_mask_regions
from siftlake.pipelines.demo import CLASS_BY_DEFECT_PROBABILITY

TUNING_SETS = ("flowers", "sonar", "cifar10n", "magnetic_tile", "plantdoc", "solar_cells", "pcb_crops", "msrc_crops")
HELD_OUT_SETS = ("fashion", "digits", "camvid_crops")
FASHION_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")  # from Debian's package dataset-fashion-mnist
FASHION_IMAGE_COUNT = 2000
CIFAR_IMAGE_COUNT = 4000
MAX_CROP_COUNT = 2000
MIN_CROP_SIDE = 20  # pixels
MIN_CROPS_PER_CLASS = 20
CROP_MARGIN = 0.15  # of the longer side

type LabelRow = dict[str, str]  # `file`, `label` and any metadata columns


def _copy_cifar_images(workspace: Workspace, output_directory: Path) -> Iterator[LabelRow]:
    """The crowd labels become metadata."""
    directory = workspace.data_directory / "cifar10n"
    for row in pl.read_csv(directory / "labels.csv", n_rows=CIFAR_IMAGE_COUNT).rename({"clean": "label"}).to_dicts():
        shutil.copy(directory / "images" / row["file"], output_directory)
        yield row


def _copy_solar_cells(workspace: Workspace, output_directory: Path) -> Iterator[LabelRow]:
    directory = Path(str(files("elpv_dataset") / "data"))
    for line in (directory / "labels.csv").read_text().splitlines():
        path, defect_probability, _ = line.split()
        if label := CLASS_BY_DEFECT_PROBABILITY.get(float(defect_probability)):
            shutil.copy(directory / path, output_directory)
            yield {"file": Path(path).name, "label": label}


def _write_grey_images(images: np.ndarray, labels: np.ndarray, output_directory: Path) -> Iterator[LabelRow]:
    rng = random.Random(0)
    for pixels, label in zip(images, labels, strict=True):
        Image.fromarray(pixels).save(output_directory / (file_name := _create_file_name(rng)))
        yield {"file": file_name, "label": f"class {label}"}


def _write_fashion_images(workspace: Workspace, output_directory: Path) -> Iterator[LabelRow]:
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION_DIRECTORY / name).read_bytes()), np.uint8, offset=header_size)
        for name, header_size in (("t10k-images-idx3-ubyte.gz", 16), ("t10k-labels-idx1-ubyte.gz", 8))
    )
    rows = slice(FASHION_IMAGE_COUNT)
    return _write_grey_images(images.reshape(-1, 28, 28)[rows], labels[rows], output_directory)


def _write_digits(workspace: Workspace, output_directory: Path) -> Iterator[LabelRow]:
    digits = load_digits()
    return _write_grey_images((digits.images * 255 / 16).astype(np.uint8), digits.target, output_directory)


def _create_file_name(rng: random.Random) -> str:
    return f"{rng.randbytes(8).hex()}.png"  # consecutive numbers would be taken for frames


def _write_object_crops(name: str, workspace: Workspace, output_directory: Path) -> Iterator[LabelRow]:
    """Crop the objects of the set `name`. The crops of one image share a `subject`, and therefore a split."""
    lake = workspace.create_empty_directory()
    siftlake.ingest(lake, workspace.data_directory / name)
    with begin_run(Lake(lake), "embed", name, {}, ()) as run:  # finds the masks' objects without embedding them
        store_mask_regions(run)
        run.finish(RunOutcome())
    query = "SELECT uri, label, x1, y1, x2, y2 FROM all_objects JOIN samples ON id = sample_id ORDER BY path, x1, y1"
    objects = siftlake.sql(lake, query).rows()
    objects = [row for row in objects if min(row[4] - row[2], row[5] - row[3]) >= MIN_CROP_SIDE]
    class_counts = Counter(row[1] for row in objects)
    objects = [row for row in objects if class_counts[row[1]] >= MIN_CROPS_PER_CLASS]
    rng = random.Random(0)
    for uri, label, x1, y1, x2, y2 in rng.sample(objects, min(len(objects), MAX_CROP_COUNT)):
        image, margin = Image.open(uri), CROP_MARGIN * max(x2 - x1, y2 - y1)
        box = max(0, x1 - margin), max(0, y1 - margin), min(image.width, x2 + margin), min(image.height, y2 + margin)
        file_name = _create_file_name(rng)
        image.crop(box).save(output_directory / file_name)
        yield {"file": file_name, "label": label, "subject": Path(uri).stem}


SET_WRITERS: dict[str, Callable[[Workspace, Path], Iterator[LabelRow]]] = {
    "cifar10n": _copy_cifar_images,
    "solar_cells": _copy_solar_cells,
    "pcb_crops": partial(_write_object_crops, "pcb"),
    "msrc_crops": partial(_write_object_crops, "msrc"),
    "fashion": _write_fashion_images,
    "digits": _write_digits,
    "camvid_crops": partial(_write_object_crops, "camvid"),
}


def get_classification_lake(workspace: Workspace, name: str) -> Path:
    """Return an embedded lake of the set `name` with its true labels. It is built once: copy it before writing."""
    lake = workspace.scratch_directory / "classification" / name
    if lake.exists():
        return lake
    partial_lake = workspace.create_empty_directory()
    if name in SET_WRITERS:
        image_directory = workspace.scratch_directory / "classification_images" / name
        image_directory.mkdir(parents=True, exist_ok=True)
        label_table = image_directory.with_suffix(".csv")
        pl.DataFrame(SET_WRITERS[name](workspace, image_directory)).write_csv(label_table)
        siftlake.ingest(partial_lake, image_directory, labels=label_table, column="label")
    else:
        siftlake.ingest(partial_lake, workspace.data_directory / name, labels="folders")
    siftlake.embed(partial_lake)
    lake.parent.mkdir(exist_ok=True)
    return partial_lake.rename(lake)
