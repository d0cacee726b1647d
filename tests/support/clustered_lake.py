"""Builds a lake with synthetic clustered vectors, whose true classes are known."""

import numpy as np
from PIL import Image

import siftlake
from tests.support.basics import create_clustered_vectors, query_rows, write_file

CLASS_NAMES = ["ant", "bee", "cow"]


def add_images(lake, directory, count, start=0, shift=0, **options):
    """Add `count` images, numbered from `start`, with vectors offset by `shift`. Image `n` has class `n % 3`."""
    for number in range(start, start + count):
        noise = np.random.default_rng(number).integers(0, 256, (32, 32), np.uint8)
        write_file(directory / f"{number:03}.png", Image.fromarray(noise))
    siftlake.ingest(lake, directory, **options)
    vectors = create_clustered_vectors(start + count, classes=3, noise=0.6)[0]
    vectors[start:, :8] += shift
    np.savez(
        directory.parent / "vectors.npz", names=[f"{number:03}.png" for number in range(start + count)], vectors=vectors
    )
    siftlake.embed(lake, encoder=directory.parent / "vectors.npz")


def import_labels(lake, labels, name="labels.csv", **options):
    """Import `labels`, which maps image numbers to class indices, modulo 3."""
    lines = "".join(f"{number:03}.png,{CLASS_NAMES[label % 3]}\n" for number, label in labels.items())
    return siftlake.label(lake, write_file(lake.parent / name, "file,label\n" + lines), **options)


def query_image_numbers(lake, query):
    """Return the numbers of the images whose `sample_id` is selected by `query`."""
    return {int(path[:3]) for (path,) in query_rows(lake, f"SELECT path FROM samples WHERE id IN ({query})")}


def list_images_in_split(lake, split):
    return sorted(query_image_numbers(lake, f"SELECT id FROM samples WHERE split = '{split}'"))
