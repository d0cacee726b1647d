"""Builds lakes from given file names, vectors and table columns, for the tests of split assignment."""

import numpy as np
import polars as pl
from PIL import Image

import siftlake
from tests.support.basics import query_rows, write_file


def ingest_vectors(lake, names, vectors, **options):
    """Add a noise image for each of `names` that is not on disk yet, and set the vectors of all `names`."""
    directory = lake.parent / "images"
    for index, name in enumerate(names):
        if not (directory / name).exists():
            write_file(
                directory / name, Image.fromarray(np.random.default_rng(index).integers(0, 256, (32, 32), np.uint8))
            )
    siftlake.ingest(lake, directory, **options)
    np.savez(lake.parent / "vectors.npz", names=names, vectors=vectors)
    siftlake.embed(lake, encoder=lake.parent / "vectors.npz")


def import_columns(lake, names, labels, **columns):
    table = pl.DataFrame({"file": names, "label": [str(label) for label in labels], **columns})
    return siftlake.label(lake, write_file(lake.parent / "table.csv", table.write_csv()))


def get_splits(lake, names):
    splits = dict(query_rows(lake, "SELECT path, split FROM samples"))
    return [splits[name] for name in names]


def get_group_ids(lake, names):
    group_ids = dict(query_rows(lake, "SELECT path, group_id FROM samples"))
    return [group_ids[name] for name in names]


def make_random_vectors(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 32))


def make_recording(frame_count, seed):
    """Return the vectors of a random walk, with a correlation of 0.9 between adjacent frames."""
    vectors = make_random_vectors(frame_count, seed)
    for index in range(1, frame_count):
        vectors[index] = 0.9 * vectors[index - 1] + 0.44 * vectors[index]
    return vectors
