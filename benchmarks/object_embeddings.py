"""The cost and quality of object embeddings, and searching a million objects."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl

import siftlake
from benchmarks.harness import Row, Workspace, time_siftlake
from benchmarks.scale import write_small_images
from siftlake.arrays import normalise_vectors
from siftlake.lake.store import Lake
from siftlake.lake.writing import RunOutcome, begin_run

IMAGE_COUNT, BOXES_PER_IMAGE, DIMENSION, CLUSTER_COUNT = 10_000, 100, 384, 500
SEARCH_COUNT = 30


def compute_neighbour_accuracy(lake: Path) -> tuple[float, float]:
    """Return the share of objects whose nearest object in another image has their class, and its mean over classes."""
    objects = siftlake.sql(lake, "FROM all_objects JOIN object_embeddings USING (object_id, sample_id)")
    vectors, images = np.stack(objects["vector"].to_numpy()), objects["sample_id"].rank("dense").to_numpy()
    neighbours = [
        np.where(images[rows, None] == images, -1, vectors[rows] @ vectors.T).argmax(axis=1)
        for rows in np.array_split(np.arange(len(vectors)), len(vectors) // 1000 + 1)
    ]
    objects = objects.select("label", is_correct=objects["label"] == objects["label"][np.concatenate(neighbours)])
    by_class = objects.group_by("label").mean()
    return float(objects["is_correct"].to_numpy().mean()), float(by_class["is_correct"].to_numpy().mean())


def measure_embedding(workspace: Workspace) -> Iterator[Row]:
    for name in ("bccd", "camvid", "pcb", "msrc"):
        lake, plain_lake = workspace.create_empty_directory(), workspace.create_empty_directory()
        siftlake.ingest(lake, workspace.data_directory / name)
        shutil.copytree(lake, plain_lake, dirs_exist_ok=True)
        plain, timing = time_siftlake(plain_lake, "embed", "--no-objects"), time_siftlake(lake, "embed")
        counts = "{objects_embedded:,} objects, {objects_cropped:,} cropped".format_map(timing.output)
        yield Row(
            f"`embed`, {name}, {counts}",
            f"{timing.seconds:.1f} s",
            f"`--no-objects`: {plain.seconds:.1f} s",
            f"{timing.seconds / plain.seconds:.2f}x the time",
        )
        accuracy, class_mean = compute_neighbour_accuracy(lake)
        yield Row(f"nearest object has the same class, {name}", f"{accuracy:.1%}; mean of classes {class_mean:.1%}")


def create_million_object_lake(workspace: Workspace) -> Path:
    """Return a lake of small images with boxes, whose vectors are drawn from a mixture of Gaussians."""
    lake, rng = workspace.create_empty_directory(), np.random.default_rng(0)
    dataset = siftlake.ingest(lake, write_small_images(workspace, IMAGE_COUNT)).dataset
    ids = siftlake.sql(lake, "SELECT id FROM samples")["id"].to_list()
    boxes = [
        {"label": str(index % 7), "x1": index % 10, "y1": index // 10, "x2": 20, "y2": 20}
        for index in range(BOXES_PER_IMAGE)
    ]
    siftlake.annotate(lake, "benchmark", boxes=dict.fromkeys(ids, boxes))
    vector_file = workspace.scratch_directory / "images.npz"
    np.savez(vector_file, names=ids, vectors=rng.normal(size=(len(ids), DIMENSION)))
    encoder_key = siftlake.embed(lake, encoder=vector_file, objects=False).encoder
    centres = rng.standard_normal((CLUSTER_COUNT, DIMENSION), np.float32)
    with begin_run(Lake.open(lake), "embed", dataset, {}, ()) as run:
        regions = run.get_snapshot().query_frame("SELECT DISTINCT content_hash, region_hash FROM _hashed_objects")
        for batch in regions.iter_slices(32768):
            noise = rng.standard_normal((len(batch), DIMENSION), np.float32)
            vectors = normalise_vectors(centres[rng.integers(CLUSTER_COUNT, size=len(batch))] + noise)
            run.write("object_vectors", batch.with_columns(vector=vectors, encoder=pl.lit(encoder_key)))
        run.finish(RunOutcome())
    return lake


def measure_search(workspace: Workspace) -> Iterator[Row]:
    lake = create_million_object_lake(workspace)
    object_ids = siftlake.sql(lake, f"SELECT object_id FROM boxes ORDER BY 1 LIMIT {SEARCH_COUNT}")["object_id"]
    for description in ("building the index", "as a command"):
        timing = time_siftlake(lake, "search", "--objects", object_ids[0])
        yield Row(
            f"`search --objects`, 1,000,000, {description}", f"{timing.seconds:.1f} s, {timing.peak_mib:,.0f} MiB"
        )
    durations = []
    for object_id in object_ids:
        started = time.perf_counter()
        siftlake.search(lake, object_id, objects=True)
        durations.append(time.perf_counter() - started)
    yield Row("`search(objects=True)`, 1,000,000, warm", f"{1000 * median(durations):.0f} ms")
