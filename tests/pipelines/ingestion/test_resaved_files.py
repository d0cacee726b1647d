"""A file with new bytes is the same sample exactly when its pixels are unchanged."""

import av
import numpy as np
import pytest
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

import siftlake
from siftlake.lake.store import Lake
from siftlake.lake.writing import RunOutcome, begin_run
from tests.support.basics import create_image, encode_image, get_labels_by_path, query_rows, write_file
from tests.support.videos import create_numbered_frame, write_video

LARGE_SIZE = (1100, 800)


def build_exif(tag=ExifTags.Base.Artist, value="someone"):
    exif = Image.Exif()
    exif[tag] = value
    return exif


def build_png_text():
    info = PngInfo()
    info.add_text("Comment", "checked")
    return info


def build_resaved_pairs():
    """File name -> its bytes before and after a change that keeps the pixels."""
    small, large = create_image(1), create_image(2, size=LARGE_SIZE)
    grey_16_bit = Image.fromarray(np.asarray(create_image(3))[..., 0].astype(np.uint16) * 16)
    return {
        "exif.jpg": (encode_image(small, "JPEG"), encode_image(small, "JPEG", exif=build_exif())),
        "progressive.jpg": (encode_image(large, "JPEG"), encode_image(large, "JPEG", progressive=True, xmp=b"<x/>")),
        "text.png": (
            encode_image(create_image(4)),
            encode_image(create_image(4), pnginfo=build_png_text(), compress_level=1),
        ),
        "deep.tif": (encode_image(grey_16_bit, "TIFF"), encode_image(grey_16_bit, "TIFF", compression="tiff_lzw")),
    }


def build_edited_pairs():
    """File name -> its bytes before and after a change of the pixels."""
    large = create_image(5, size=LARGE_SIZE)
    marked = large.copy()
    marked.paste((255, 255, 255), (500, 400, 503, 403))
    rotation = build_exif(ExifTags.Base.Orientation, 3)
    return {
        "spotted.png": (encode_image(large), encode_image(marked)),
        "marked.jpg": (encode_image(large, "JPEG"), encode_image(marked, "JPEG")),
        "lossy.jpg": (
            encode_image(create_image(6), "JPEG", quality=95),
            encode_image(create_image(6), "JPEG", quality=90),
        ),
        "turned.png": (encode_image(create_image(7)), encode_image(create_image(7), exif=rotation)),
    }


def write_version(directory, pairs, version):
    for name, versions in pairs.items():
        write_file(directory / name, versions[version])
    return directory


def get_ids(lake):
    return dict(query_rows(lake, "SELECT path, id FROM samples"))


@pytest.mark.parametrize("options", [{}, {"copy": True}, {"crop": "0.9"}], ids=str)
def test_only_files_with_the_same_pixels_keep_their_labels(lake, tmp_path, options):
    resaved, edited = build_resaved_pairs(), build_edited_pairs()
    source = write_version(tmp_path / "set/cat", resaved | edited, 0).parent
    siftlake.ingest(lake, source, labels="folders", **options)
    ids = get_ids(lake)
    write_version(source / "cat", resaved | edited, 1)
    result = siftlake.ingest(lake, source, prune=True, **options)
    assert (result.resaved, result.overwritten, result.added) == (4, 4, 4)
    assert get_labels_by_path(lake) == {f"cat/{name}": "cat" for name in resaved}
    assert {path for path, sample_id in get_ids(lake).items() if ids[path] == sample_id} == {
        f"cat/{name}" for name in resaved
    }
    assert siftlake.check(lake).ok
    assert siftlake.ingest(lake, source, **options).run is None


def test_samples_without_a_pixel_hash_are_compared_by_thumbnail(lake, tmp_path):
    resaved, edited = build_resaved_pairs(), build_edited_pairs()
    del resaved["deep.tif"]
    source = write_version(tmp_path / "set/cat", resaved | edited, 0).parent
    siftlake.ingest(lake, source, labels="folders")
    # Erase the pixel hashes, which lake formats 1 to 4 do not have.
    with begin_run(Lake.open(lake), "ingest", "set", {"source": source}, ()) as run:
        run.write("contents", run.get_snapshot().query_frame("SELECT sample_id FROM _contents"))
        run.finish(RunOutcome())
    write_version(source / "cat", resaved | edited, 1)
    assert siftlake.ingest(lake, source).matched_by_thumbnail == 3
    assert get_labels_by_path(lake) == {f"cat/{name}": "cat" for name in resaved}


def test_resaved_sample_keeps_its_embedding_and_path_despite_a_backup(lake, photos, tiny_vit):
    siftlake.ingest(lake, photos, labels="folders")
    siftlake.embed(lake, encoder=tiny_vit)
    expected = dict(query_rows(lake, "SELECT sample_id, vector FROM embeddings"))
    write_file(photos / "backup/000.png", (photos / "red/000.png").read_bytes())
    write_file(photos / "red/000.png", encode_image(create_image(0), pnginfo=build_png_text()))
    Image.open(photos / "red/001.png").save(photos / "red/001.webp", lossless=True)
    (photos / "red/001.png").unlink()
    result = siftlake.ingest(lake, photos)
    assert (result.resaved, result.moved, result.added) == (2, 1, 1)
    assert {"red/000.png", "red/001.webp"} <= get_labels_by_path(lake).keys()
    assert expected.items() <= dict(query_rows(lake, "SELECT sample_id, vector FROM embeddings")).items()


def remux_video(source, target):
    with av.open(str(source)) as reader, av.open(str(target), "w") as writer:
        writer.metadata["title"] = "remuxed"
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for packet in reader.demux(video=0):
            if packet.size:
                packet.stream = stream
                writer.mux(packet)
    source.unlink()
    return target


def test_remuxed_video_keeps_its_frames_and_an_edited_one_does_not(lake, tmp_path):
    video = write_video(tmp_path / "clips/wash/a.mp4")
    siftlake.ingest(lake, tmp_path / "clips", labels="folders", copy=True)
    expected = query_rows(lake, "SELECT id, frame FROM samples ORDER BY frame")
    for name in ("a.mp4", "a.mkv"):
        video = remux_video(video, tmp_path / name).rename(video.with_name(name))
        result = siftlake.ingest(lake, tmp_path / "clips")
        assert (result.resaved, result.added, result.overwritten) == (1, 0, 0)
        assert query_rows(lake, "SELECT id, frame FROM samples ORDER BY frame") == expected
    assert siftlake.check(lake).ok
    write_video(video, [create_numbered_frame(number if number < 20 else 0) for number in range(30)])
    result = siftlake.ingest(lake, tmp_path / "clips")
    assert (result.resaved, result.added, result.overwritten) == (0, 3, 1)
