import os

import polars as pl
import pytest

from siftlake.formats.paths.directory_layout import infer_directory_layout
from siftlake.formats.paths.listing import list_files
from tests.support.basics import create_image, write_file


def test_hidden_and_system_files_are_skipped_and_misnamed_images_are_listed(tmp_path):
    root = tmp_path / "photos"
    for name in ("a.JPG", "no_extension", "deep/b.dat", "._a.JPG", ".hidden/c.png", "__MACOSX/d.png", "lake/e.png"):
        write_file(root / name, create_image(0))
    for name in (".DS_Store", "Thumbs.db", "LICENSE", "lake/marker", "clip.MP4"):
        write_file(root / name, "x")
    write_file(root / "notes.txt", "BMW parts, photographed on Monday and Tuesday")
    (root / "deep/loop").symlink_to(root)
    (root / "alias").symlink_to(root / "deep")
    (root / "up").symlink_to(tmp_path)
    (root / "broken.png").symlink_to(root / "nothing")
    os.mkfifo(root / "pipe.png")
    listing = list_files(root, "marker")
    assert listing.files["path"].to_list() == ["a.JPG", "deep/b.dat", "no_extension"]
    assert (listing.videos["path"].to_list(), listing.other_file_count) == (["clip.MP4"], 3)
    assert sorted(listing.unreadable) == [str(root / "broken.png"), str(root / "pipe.png")]


def test_a_symlink_to_an_external_directory_is_followed(tmp_path):
    write_file(tmp_path / "store/a.png", create_image(0))
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cats").symlink_to(tmp_path / "store")
    assert list_files(tmp_path / "photos", "marker").files["path"].to_list() == ["cats/a.png"]


@pytest.mark.parametrize(
    "expected",
    [
        {"cat/a": (None, "cat"), "dog/day1/b": (None, "dog"), "c": (None, None), "unlabeled/d": (None, None)},
        {"train/cat/a": ("train", "cat"), "valid/cat/b": ("val", "cat"), "Test/c": ("test", None)},
        {"bus/a": (None, "bus"), "train/b": (None, "train")},
        {"train/train/a": ("train", "train"), "train/bus/b": ("train", "bus"), "test/train/c": ("test", "train")},
        {"images/train/cat/a": ("train", "cat"), "images/val/dog/b": ("val", "dog")},
        {"cat/train/a": ("train", "cat"), "cat/test/b": ("test", "cat"), "dog/train/c": ("train", "dog")},
    ],
)
def test_directory_names_determine_splits_and_classes(expected):
    layout = infer_directory_layout(pl.Series(list(expected))).select("path", "split", "class_name")
    assert {path: (split, class_name) for path, split, class_name in layout.rows()} == expected
