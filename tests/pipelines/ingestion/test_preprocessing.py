"""Crops, complex chips, foreground extraction and joined views at ingest."""

import shutil

import numpy as np
import pytest
from PIL import Image

import siftlake
from siftlake import SiftlakeError
from siftlake.media.foreground import extract_foreground
from siftlake.media.image import decode_image
from tests.support.annotations import write_coco_file, write_images
from tests.support.basics import create_image, get_labels_by_path, query_rows, query_value, write_file
from tests.support.recipes import create_depth_image, create_table_depth, create_towel_shot, write_complex_chip
from tests.support.videos import write_video


def load_pixels(lake, path):
    return np.asarray(Image.open(query_value(lake, f"SELECT uri FROM samples WHERE path = '{path}'")))


@pytest.mark.parametrize(
    ("crop", "box"), [("10,20,50,60", (10, 20, 50, 60)), ("40,20", (28, 26, 68, 46)), ("0.5", (24, 18, 72, 54))]
)
def test_crop_selects_exact_pixels(lake, tmp_path, crop, box):
    siftlake.ingest(lake, write_file(tmp_path / "set/a.png", create_image(0)).parent, crop=crop)
    assert np.array_equal(load_pixels(lake, "a.png"), create_image(0).crop(box))


def test_later_ingests_repeat_the_crop_and_keep_sample_ids(lake, tmp_path, photos):
    siftlake.ingest(lake, photos, crop="0,0,64,48", labels="folders")
    write_file(photos / "red/small.png", create_image(1, size=(20, 20)))
    write_video(photos / "red/clip.mp4")
    shutil.copy(photos / "red/000.png", photos / "red/copy.png")
    (photos / "red/001.png").rename(photos / "red/moved.png")
    result = siftlake.ingest(lake, photos.rename(tmp_path / "elsewhere"))
    assert (result.added, result.moved, result.rejected, result.preparation) == (4, 12, 1, "--crop 0,0,64,48")
    assert query_rows(lake, "SELECT DISTINCT width, height FROM samples") == [(64, 48)]
    assert "red/moved.png" in get_labels_by_path(lake)
    assert "too small for the crop" in query_value(lake, "SELECT reason FROM rejects")
    assert siftlake.check(lake).ok
    with pytest.raises(SiftlakeError, match="was ingested with --crop 0,0,64,48"):
        siftlake.ingest(lake, tmp_path / "elsewhere", crop="0.5")


def test_predict_and_search_repeat_the_crop(lake, tmp_path, tiny_vit):
    def create_two_colour_image(number, left_colour, right_colour):
        return Image.fromarray(
            np.hstack([create_image(number, left_colour, (24, 24)), create_image(number + 99, right_colour, (96, 24))])
        )

    for number in range(12):
        write_file(
            tmp_path / f"set/{('red', 'blue')[number % 2]}/{number}.png",
            create_two_colour_image(number, ("red", "blue")[number % 2], "green"),
        )
    siftlake.ingest(lake, tmp_path / "set", labels="folders", crop="0,0,24,24")
    siftlake.embed(lake, encoder=tiny_vit)
    siftlake.train(lake, minutes=0)
    query = write_file(tmp_path / "new.png", create_two_colour_image(0, "red", "blue"))
    assert [prediction.label for prediction in siftlake.predict(lake, query).predictions] == ["red"]
    assert siftlake.search(lake, query).matches[0].path == "red/0.png"


@pytest.mark.parametrize(
    "options",
    [{"crop": "5,5,1,1"}, {"crop": "nan"}, {"crop": "wide"}, {"views": "top"}, {"depth": "rgb,depth"}, {"margin": 1}],
)
def test_invalid_options_write_nothing(lake, photos, options):
    with pytest.raises(SiftlakeError, match=f"--{next(iter(options))}"):
        siftlake.ingest(lake, photos, **options)
    assert not lake.exists()


def test_preprocessing_is_rejected_for_a_source_with_boxes(lake, tmp_path):
    write_coco_file(write_images(tmp_path / "set", "a.png") / "a.json", [(0, 1, [1, 1, 5, 5])])
    with pytest.raises(SiftlakeError, match="would change"):
        siftlake.ingest(lake, tmp_path / "set", crop="0.5")


def test_views_are_joined_and_unpaired_files_are_rejected(lake, tmp_path):
    for name, size in {
        "top/laptop.png": (30, 20),
        "side/laptop.bmp": (10, 10),
        "top/alone.png": (9, 9),
        "side/lost.png": (9, 9),
    }.items():
        write_file(tmp_path / "set" / name, create_image(0, "red" if "top/" in name else "blue", size))
    assert siftlake.ingest(lake, tmp_path / "set", views="top,side").rejected == 2
    joined = load_pixels(lake, "top/laptop.png")
    assert joined.shape == (20, 50, 3)
    assert [view.sum((0, 1)).argmax() for view in (joined[:, :30], joined[:, 30:])] == [0, 2]  # red, then blue
    assert siftlake.ingest(lake, tmp_path / "set").run is None
    write_file(tmp_path / "set/side/laptop.bmp", create_image(1))
    assert siftlake.ingest(lake, tmp_path / "set").overwritten == 1


@pytest.mark.parametrize(("depth_offset", "stride"), [(0, 1), (2, 1), (-2, 1), (0, 2)])
def test_foreground_contour_follows_photo_edges_rather_than_depth_edges(depth_offset, stride):
    photo, depth = create_towel_shot((40, 30, 110, 90), (220, 200, 20), 1, depth_offset)
    foreground = extract_foreground(
        np.asarray(photo), np.asarray(depth)[::stride, ::stride], create_table_depth()[::stride, ::stride]
    )
    assert foreground.shape[:2] == pytest.approx((60, 70), abs=2)
    assert (foreground[..., 0] > 150).mean() > 0.9


def test_depth_image_without_an_object_is_rejected(lake, tmp_path):
    write_file(tmp_path / "set/rgb/a.png", create_image(0))
    write_file(tmp_path / "set/depth/a.png", create_depth_image(create_table_depth(1)))
    with pytest.raises(SiftlakeError, match="nothing stands out"):
        siftlake.ingest(
            lake,
            tmp_path / "set",
            depth="rgb,depth",
            background=write_file(tmp_path / "b.png", create_depth_image(create_table_depth())),
        )


def test_chip_tone_mapping_is_invariant_to_gain_and_phase(lake, tmp_path):
    raw = np.load(write_complex_chip(tmp_path / "set/a.npy", 0, 0))
    np.save(tmp_path / "set/b.npy", raw.astype(complex)[None] * 1e6j)
    np.save(tmp_path / "set/cube.npy", np.stack([raw, raw]))
    np.save(tmp_path / "set/vectors.npy", raw.real)
    result = siftlake.ingest(lake, tmp_path / "set")
    assert (result.added, result.rejected, result.other_files) == (2, 1, 1)
    first, second = (decode_image((tmp_path / f"set/{name}.npy").read_bytes()).rgb[..., 0] for name in "ab")
    assert np.abs(first - second.astype(int)).max() <= 1
    assert (np.median(first), first.max()) == (pytest.approx(0.3 * 255, abs=1), 255)
    assert (np.diff(first.ravel()[np.abs(raw).argsort(axis=None)].astype(int)) >= 0).all()
    siftlake.export(lake, tmp_path / "out", format="csv")
    assert np.array_equal(np.asarray(Image.open(next(tmp_path.glob("out/**/a.npy.png"))))[..., 0], first)
