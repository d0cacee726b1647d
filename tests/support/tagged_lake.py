"""Builds a lake whose synthetic vectors encode known tags."""

import json

import numpy as np
from PIL import Image

import siftlake
from tests.support.basics import query_rows, write_file

TAG_NAMES = ["cow", "grass", "sky"]


def get_true_tags(number):
    """Return the tags of image `number`: its three lowest bits, so every eighth image has none."""
    return [name for bit, name in enumerate(TAG_NAMES) if number >> bit & 1]


def create_tag_vectors(is_tagged, noise=0.3, dim=32, seed=0):
    """Return a unit vector for each row of (n, tags) `is_tagged`: the sum of its tags' directions, with noise."""
    rng = np.random.default_rng(seed)
    vectors = (is_tagged - 0.5) @ rng.normal(size=(is_tagged.shape[1], dim)) + rng.normal(
        0, noise, (len(is_tagged), dim)
    )
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def add_taggable_images(lake, directory, count):
    """Add `count` unlabelled images with vectors that encode `get_true_tags`."""
    names = [f"{number:03}.png" for number in range(count)]
    for number, name in enumerate(names):
        write_file(
            directory / name, Image.fromarray(np.random.default_rng(number).integers(0, 256, (32, 32), np.uint8))
        )
    siftlake.ingest(lake, directory)
    is_tagged = np.arange(count)[:, None] >> np.arange(len(TAG_NAMES)) & 1
    np.savez(directory.parent / "vectors.npz", names=names, vectors=create_tag_vectors(is_tagged, noise=0.7))
    siftlake.embed(lake, encoder=directory.parent / "vectors.npz")


def import_tags(lake, tags_by_number, name="tags.jsonl", **options):
    lines = (json.dumps({"file": f"{number:03}.png", "tags": tags}) for number, tags in tags_by_number.items())
    return siftlake.label(lake, write_file(lake.parent / name, "\n".join(lines)), **options)


def get_tags_by_path(lake, label_set="default", **options):
    """Return the sorted current tags of each labelled sample."""
    query = f"""
        SELECT path, coalesce(list(label ORDER BY label) FILTER (label IS NOT NULL), [])
        FROM labels JOIN samples ON id = sample_id WHERE task = 'tag' AND label_set = '{label_set}' GROUP BY path"""
    return dict(query_rows(lake, query, **options))
