"""Names as labelling tools and other machines write them, and directory names that are not classes."""

import polars as pl
import pytest

from siftlake.formats.annotations.schema import ImageAnnotation
from siftlake.formats.paths.annotation_matcher import AnnotationMatcher
from siftlake.formats.paths.directory_layout import infer_directory_layout
from siftlake.formats.paths.name_matcher import NameMatcher

HASH = "0123456789abcdef" * 2


def create_samples(paths):
    return pl.DataFrame({"id": [f"id:{path}" for path in paths], "path": paths}).with_columns(
        origin="/data/source/" + pl.col("path")
    )


@pytest.mark.parametrize(
    "expected",
    [
        {
            "/data/upload/1/0a1b2c3d-IMG_001.jpg": "IMG 001.jpg",
            "/data/upload/2/12345678-photo_2.jpg": "photo (2).jpg",
            "0a1b2c3d__decran.jpg": "d'écran.jpg",
            f"a-1-_png.rf.{HASH}.jpg": "a (1).png",
            "caf%C3%A9%20noir.jpeg": "café noir.jpg",
            "/data/local-files/?d=source/day%201/b.jpg": "day 1/b.jpg",
            "c.jpg": "0a1b2c3d-c.jpg",
        },
        {"..\\..\\label-studio\\media\\upload\\4\\cb0618f6-a.jpg": "images/cb0618f6-a.jpg"},
        {"https://bucket.example/v1/a.jpg?X-Amz-Signature=x/y": "images/a.jpg"},
        {"/content/drive/project/a.jpg": "day1/a.jpg", "/content/drive/project/b.jpg": "day2/b.jpg"},
        {"/mnt/batch1/a.jpg": "a.jpg", "/mnt/batch2/b.jpg": "b.jpg"},
        {"D:/x/train/1.jpg": "images/train/1.jpg", "D:/x/test/1.jpg": "images/test/1.jpg"},
        {"D:/x/train/images/1.jpg": "train/1.jpg", "D:/x/test/images/1.jpg": "test/1.jpg"},
        {"a.png": "a.jpg", "b.png": "b.jpg"},
    ],
)
def test_altered_and_foreign_names_match_their_images(expected):
    matcher = NameMatcher(create_samples(list(expected.values())))
    assert matcher.match(list(expected)) == [[f"id:{path}"] for path in expected.values()]


@pytest.mark.parametrize(
    ("names", "paths"),
    [
        (["20240131-camera.jpg"], ["camera.jpg"]),
        (["aaaa1111-a.jpg"], ["bbbb2222-a.jpg"]),
        (["1_23.jpg"], ["12_3.jpg"]),
        (["a b.jpg", "a_b.jpg"], ["a_b.jpg"]),
        (["/x/test/1.jpg"], ["train/1.jpg"]),
        (["/x/day2/1.jpg"], ["day1/1.jpg"]),
        (["/x/dog/1.jpg"], ["cat/1.jpg", "dog/2.jpg"]),
        (["/x/a/1.jpg", "/x/b/1.jpg"], ["1.jpg"]),
        (["__.jpg"], ["--.jpg"]),
    ],
)
def test_the_name_of_another_image_matches_nothing(names, paths):
    assert NameMatcher(create_samples(paths)).match(names)[0] == []


def test_sidecar_files_match_altered_names_within_their_split():
    matcher = AnnotationMatcher(create_samples(["train/IMG 1.jpg", "val/IMG 1.jpg", "val/a_b.jpg"]))
    stems = ["labels/val/0a1b2c3d-IMG_1", f"train/labels/IMG-1_jpg.rf.{HASH}", "labels/val/a_b", "labels/val/a b"]
    items = [ImageAnnotation(stem, f"{stem}.txt", is_sidecar=True) for stem in stems]
    assert matcher.match(items) == [["id:val/IMG 1.jpg"], ["id:train/IMG 1.jpg"], ["id:val/a_b.jpg"], []]


@pytest.mark.parametrize(
    "expected",
    [
        {"train/images/a": ("train", None), "valid/images/b": ("val", None)},
        {"images/a": (None, None), "masks/a": (None, None)},
        {"JPEGImages/a": (None, None), "SegmentationClass/a": (None, None)},
        {"images/cat/a": (None, "cat"), "images/dog/b": (None, "dog"), "preview": (None, None)},
        {"cat/images/a": (None, "cat"), "dog/images/b": (None, "dog")},
        {"train2017/a": ("train", None), "val2017/b": ("val", None)},
        {"train_images/cat/a": ("train", "cat"), "test_images/b": ("test", None)},
        {
            "seg_train/seg_train/sea/a": ("train", "sea"),
            "seg_test/seg_test/sea/b": ("test", "sea"),
            "seg_pred/seg_pred/c": (None, None),
        },
        {"train/train/cat/a": ("train", "cat"), "test/test/dog/b": ("test", "dog")},
        {"part1/cat/a": (None, "cat"), "part2/dog/b": (None, "dog"), "shard-0001/c": (None, None)},
        {"train/mask/a": ("train", "mask"), "train/bare/b": ("train", "bare"), "val/mask/c": ("val", "mask")},
        {"mask/a": (None, "mask"), "no_mask/b": (None, "no_mask")},
        {"photo/a": (None, "photo"), "sketch/b": (None, "sketch"), "guitar/c": (None, "guitar")},
        {"guitar/a": (None, "guitar"), "sitar/b": (None, "sitar")},
        {"train_station/a": (None, "train_station"), "test_tube/b": (None, "test_tube")},
    ],
)
def test_a_structural_directory_is_never_a_class(expected):
    layout = infer_directory_layout(pl.Series(list(expected))).select("path", "split", "class_name")
    assert {path: (split, class_name) for path, split, class_name in layout.rows()} == expected
