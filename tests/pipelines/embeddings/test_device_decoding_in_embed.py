import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image
from torchvision.io import decode_jpeg

import siftlake
from siftlake.ssl import device_decoding
from siftlake.ssl.encoders import load_encoder
from tests.support.basics import create_image, encode_image, query_rows, write_file
from tests.support.videos import write_video


def write_mixed_files(directory):
    for index in range(72):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = index % 8 + 1
        image = create_image(index).convert(("RGB", "L", "CMYK")[index % 3])
        write_file(directory / f"{index}.jpg", encode_image(image, "JPEG", exif=exif, progressive=index % 5 == 0))
    depth = np.random.default_rng(0).integers(0, 4096, (72, 96), dtype=np.uint16)
    write_file(directory / "depth.png", Image.fromarray(depth))
    write_file(directory / "photo.png", create_image(100))


@pytest.mark.parametrize("crop", [None, "0.8"])
def test_device_decoding_stores_the_vectors_and_skips_of_host_decoding(tmp_path, tiny_cnn, monkeypatch, crop):
    source, host_lake, device_lake = (tmp_path / name for name in ("source", "host", "device"))
    write_mixed_files(source)
    write_video(source / "clip.mp4")
    siftlake.ingest(host_lake, source, crop=crop)
    shutil.copytree(host_lake, device_lake)
    write_file(source / "1.jpg", (source / "1.jpg").read_bytes()[:900])
    write_file(source / "3.jpg", (source / "4.jpg").read_bytes())
    (source / "6.jpg").unlink()
    expected = siftlake.embed(host_lake, encoder=tiny_cnn, precision="fp32", device="cpu")

    batch_sizes = []

    def count_and_decode(files, *arguments):
        batch_sizes.append(len(files))
        return decode_jpeg(files, *arguments)

    monkeypatch.setattr(device_decoding, "decode_jpeg", count_and_decode)
    monkeypatch.setattr(load_encoder(str(tiny_cnn), "cpu"), "can_decode_jpegs", True)
    actual = siftlake.embed(device_lake, encoder=tiny_cnn, device="cpu")

    assert sum(batch_sizes) > 40
    assert (actual.embedded, actual.skipped) == (expected.embedded, expected.skipped)
    assert len(actual.skipped) == (0 if crop else 3)  # a cropped image is stored in the lake
    expected_vectors, actual_vectors = (
        np.array(query_rows(lake, "SELECT vector FROM embeddings ORDER BY sample_id"))[:, 0]
        for lake in (host_lake, device_lake)
    )
    tolerance = 1e-3 if actual.precision == "fp32" else 2e-2
    assert np.abs(actual_vectors - expected_vectors).max() < tolerance
