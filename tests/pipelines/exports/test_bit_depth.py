"""An export contains the lake's 8-bit conversion of a 16-bit source, and reports that as a loss."""

import av
import numpy as np
import pytest
from PIL import Image

import siftlake
from tests.support.annotations import create_striped_mask, write_coco_file
from tests.support.basics import create_image, run_cli, write_file

BIT_DEPTH_LOSS = "images of more than 8 bits were written in 8 bits, as models see them"
PIXELS_16_BIT = create_striped_mask(0, 2000, 4095, dtype=np.uint16)


def write_image(directory):
    write_file(directory / "scan.png", Image.fromarray(PIXELS_16_BIT))


def write_video(directory):
    directory.mkdir()
    height, width = PIXELS_16_BIT.shape
    with av.open(str(directory / "scan.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 1, width=width, height=height, pix_fmt="gray16le")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(PIXELS_16_BIT, "gray16le")))
        container.mux(stream.encode())


@pytest.mark.parametrize(
    ("write_source", "ingest_options"), [(write_image, {}), (write_image, {"crop": "0.5"}), (write_video, {})]
)
def test_every_kind_of_16_bit_source_is_reported_as_a_loss(lake, tmp_path, write_source, ingest_options):
    write_source(tmp_path / "source")
    siftlake.ingest(lake, tmp_path / "source", **ingest_options)
    assert siftlake.export(lake, tmp_path / "out", format="parquet").lost == {BIT_DEPTH_LOSS: 1}
    (exported_path,) = (path for path in (tmp_path / "out/images").rglob("*") if path.is_file())
    with Image.open(exported_path) as image:
        assert np.asarray(image).dtype == np.uint8


def test_the_summary_reports_the_loss_only_for_images_that_were_written(lake, tmp_path):
    source = tmp_path / "source"
    write_image(source)
    write_file(source / "photo.png", create_image(0))
    write_coco_file(source / "boxes.json", [(0, 1, [1, 1, 5, 5])], ["photo.png"])
    siftlake.ingest(lake, source)
    summary = run_cli("export", tmp_path / "all", "--format", "parquet", "--lake", lake).stdout
    assert f"1 {BIT_DEPTH_LOSS}" in summary
    assert "Nothing was lost" not in summary
    assert not siftlake.export(lake, tmp_path / "tables", format="parquet", images=False).lost
    assert BIT_DEPTH_LOSS not in siftlake.export(lake, tmp_path / "boxes", format="coco").lost
