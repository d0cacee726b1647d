"""A lake with one person's data in it, and a scan of a lake's files for that data."""

import base64
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

import siftlake
from siftlake.lake.store import Lake
from tests.support.annotations import write_coco_file
from tests.support.basics import create_clustered_vectors, create_image, query_rows, write_file

PERSON = "Zoë O'Quartz"
CONDITION = "(meta->>'person') = 'Zoë O''Quartz'"
PRIVATE_PATHS = ["quartz/qz_front.png", "quartz/qz_side.png"]
PRIVATE_CLASS = "aardvarkitis"  # the first in alphabetical order, so it has the class id 0
PRIVATE_WORDS = ("quartz", "qz_front", "qz_side", PRIVATE_CLASS, "scar_zq", "plate-zq1", "904417238")
PUBLIC_CLASSES = ("bee", "cow")


def create_private_lake(lake, root, public_count=30):
    """Ingest, label and embed `public_count` images and the two of PERSON, which also have a box and a mask."""
    paths = [f"public/{number:03}.png" for number in range(public_count)] + PRIVATE_PATHS
    for seed, path in enumerate(paths):
        write_file(root / "images" / path, create_image(seed))
    siftlake.ingest(lake, root / "images", copy=True, labels="none")
    rows = [(path, PUBLIC_CLASSES[index % 2], f"p{index}", 100 + index) for index, path in enumerate(paths[:-2])]
    rows = [*rows, (paths[-2], PRIVATE_CLASS, PERSON, 904417238), (paths[-1], None, PERSON, 904417238)]
    pl.DataFrame(rows, ["file", "label", "person", "record"], orient="row").write_csv(root / "labels.csv")
    siftlake.label(lake, root / "labels.csv", column="label")
    boxes = [(0, 1, {"bbox": [5, 5, 20, 20], "attributes": {"plate": "PLATE-ZQ1"}}), (1, 2, [8, 8, 20, 20])]
    coco_file = write_coco_file(root / "boxes.json", boxes, [paths[-2], paths[0]], ("scar_zq", "wing"))
    siftlake.label(lake, coco_file, label_set="boxes")
    vectors = create_clustered_vectors(len(paths), classes=2)[0]
    np.savez(root / "vectors.npz", names=paths, vectors=vectors)
    siftlake.embed(lake, encoder=root / "vectors.npz")
    return lake


def collect_markers(lake, condition=CONDITION):
    """Return, by name, the bytes of the images, thumbnails, sketches, vectors, masks and keys of matching samples."""
    samples = siftlake.sql(lake, f"SELECT id, content_hash, uri FROM samples WHERE {condition}")
    markers = {}
    for sample_id, content_hash, uri in samples.iter_rows():
        markers |= {f"id {sample_id}": sample_id.encode(), f"hash of {sample_id}": content_hash.encode()}
        if Path(uri).is_file():
            markers[f"image of {sample_id}"] = Path(uri).read_bytes()
    for table, columns in {"thumbnails": ("jpeg", "sketch"), "vectors": ("vector",)}.items():
        for file in Lake.open(lake).list_table_files(table):
            for row in pl.read_parquet(file).join(samples, on="content_hash").iter_rows(named=True):
                markers |= {f"{column} of {row['id']}": _encode_value(row[column]) for column in columns}
    for sample_id, uri in query_rows(lake, "SELECT sample_id, uri FROM masks"):
        if sample_id in samples["id"] and Path(uri).is_file():
            markers[f"mask of {sample_id}"] = Path(uri).read_bytes()
    assert markers
    return markers


def find_markers(files, markers, words=PRIVATE_WORDS):
    """Return (file, marker name) for the `markers` and `words` in `files`: a directory, or (name, bytes) pairs."""
    if isinstance(files, Path):
        files = [(path.relative_to(files).as_posix(), path.read_bytes()) for path in files.rglob("*") if path.is_file()]
    found = set()
    for file_name, data in files:
        content = file_name.encode() + data + _decompress(data)
        found |= {(file_name, word) for word in words if word.encode() in content.lower()}
        for name, marker in markers.items():
            if marker in content or base64.b64encode(marker)[:-4] in content:
                found.add((file_name, name))
    return found


def _decompress(data):
    if data.startswith(b"PAR1"):
        rows = pq.read_table(io.BytesIO(data)).to_pylist()
        return b" ".join(_encode_value(value) for row in rows for value in row.values())
    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return b" ".join(map(archive.read, archive.namelist()))
    return b""


def _encode_value(value):
    if isinstance(value, bytes):
        return value
    if isinstance(value, list) and value and isinstance(value[0], float):
        return np.array(value, np.float32).tobytes()
    return json.dumps(value, default=str).encode()
