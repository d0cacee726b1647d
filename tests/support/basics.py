"""Generators of small images and vectors, and functions that query a lake or run the command line."""

import io
import subprocess
import sys

import numpy as np
from PIL import Image

import siftlake

COLOURS = {"red": (1, 0.25, 0.25), "green": (0.25, 1, 0.25), "blue": (0.25, 0.25, 1)}


def create_image(seed, colour="red", size=(96, 72)):
    """Return sharp random blocks in one hue. Images with different seeds are uncorrelated."""
    blocks = np.random.default_rng(seed).integers(40, 256, (18, 24, 1)) * COLOURS[colour]
    return Image.fromarray(blocks.astype(np.uint8)).resize(size, Image.Resampling.NEAREST)


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def write_file(path, content):
    """Write an image, text or bytes to `path`, creating its parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content = encode_image(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def create_class_directories(root, images_per_class, start=0):
    for class_index, colour in enumerate(COLOURS):
        for number in range(start, start + images_per_class):
            write_file(root / colour / f"{number:03}.png", create_image(1000 * class_index + number, colour))
    return root


def create_clustered_vectors(count, classes=4, dim=32, noise=0.35, seed=0):
    """Return `count` unit vectors around `classes` centres, and the class of images_per_class."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    vectors = rng.normal(size=(classes, dim))[labels] + noise * rng.normal(size=(count, dim))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32), labels


def query_rows(lake, query, **options):
    return siftlake.sql(lake, query, **options).rows()


def query_value(lake, query, **options):
    return siftlake.sql(lake, query, **options).item()


def get_labels_by_path(lake, **options):
    return dict(query_rows(lake, "SELECT path, label FROM labels JOIN samples ON id = sample_id", **options))


def read_all_files(lake):
    """Return the content of every table file in `lake`, to assert that nothing changed."""
    return {path: path.read_bytes() for path in (lake / "tables").rglob("*") if path.is_file()}


def build_cli_command(*arguments):
    return [sys.executable, "-m", "siftlake", *map(str, arguments)]


def run_cli(*arguments, **options):
    return subprocess.run(build_cli_command(*arguments), capture_output=True, text=True, check=False, **options)
