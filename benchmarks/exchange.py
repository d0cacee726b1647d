"""Frame extraction from video, and import and export of a large COCO file."""

import json
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

import siftlake
from benchmarks.harness import CommandTiming, Row, Workspace, format_comparison, time_module, time_siftlake

MINUTES, RATE, SIZE = 5, 30, (1920, 1080)
# libx264's options
ENCODINGS = {
    "B-frames, a key frame every 250 (FFmpeg's default)": {},
    "no B-frames, a key frame every 32 (like a phone)": {"bf": "0", "g": "32"},
    "no B-frames, a key frame every 250 (the worst case)": {"bf": "0"},
}
IMAGE_COUNT, BOX_COUNT = 100_000, 1_000_000


def _write_long_video(clip: Path, path: Path, options: dict[str, str]) -> Path:
    """Write `clip`, enlarged and looped, to `path`. Only 25 s are encoded, and their packets are repeated."""
    with av.open(str(clip)) as source:
        frames = [frame.reformat(*SIZE) for frame in source.decode(video=0)]
    frames = (frames + frames[::-1])[: 25 * RATE]
    path.parent.mkdir()
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", RATE, options={"preset": "veryfast"} | options)
        stream.width, stream.height = SIZE
        packets = []
        for index, frame in enumerate(frames):
            frame.pts, frame.time_base, frame.pict_type = index, Fraction(1, RATE), 0
            packets += stream.encode(frame)
        packets += stream.encode()
        for offset in range(0, 60 * MINUTES * RATE, len(frames)):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.stream, copy.time_base, copy.is_keyframe = stream, packet.time_base, packet.is_keyframe
                copy.pts, copy.dts = packet.pts + offset, packet.dts + offset
                container.mux(copy)
    return path.parent


def measure_video(workspace: Workspace) -> Iterator[Row]:
    clip = workspace.data_directory / "videos/car-detection.mp4"
    directories = {
        f"{MINUTES} min of 1080p, {name}": _write_long_video(
            clip, workspace.scratch_directory / f"video{index}/a.mp4", options
        )
        for index, (name, options) in enumerate(ENCODINGS.items())
    }
    for name, directory in (directories | {"three clips, 74 s in all": workspace.data_directory / "videos"}).items():
        timing = time_siftlake(lake := workspace.create_empty_directory(), "ingest", directory, "--fps", 1)
        frame_indices = siftlake.sql(lake, "SELECT video, list(frame) FROM samples GROUP BY video").rows()
        job = workspace.create_empty_directory() / "frames.json"
        job.write_text(json.dumps({str(directory / file): frames for file, frames in frame_indices}))
        peer = time_module("benchmarks.peers", "frames", job)
        if peer.output["frames"] != timing.output["added"]:
            raise RuntimeError(f"OpenCV stored {peer.output['frames']} frames, and Siftlake {timing.output['added']}")
        yield format_comparison(f"`ingest --fps 1`, {name}", timing.seconds, "OpenCV loop", peer.seconds)


def _write_large_coco(directory: Path) -> Path:
    rng = np.random.default_rng(0)
    (directory / "images").mkdir(parents=True)
    for index in range(IMAGE_COUNT):
        Image.new("RGB", (64, 48), tuple(index.to_bytes(3))).save(directory / f"images/{index:012}.png")
    boxes = (rng.random((BOX_COUNT, 4)) * [32, 24, 31, 23] + [0, 0, 1, 1]).round(2).tolist()
    image_ids, classes = rng.integers(IMAGE_COUNT, size=BOX_COUNT).tolist(), rng.integers(80, size=BOX_COUNT).tolist()
    content = {
        "images": [{"id": n, "file_name": f"{n:012}.png", "width": 64, "height": 48} for n in range(IMAGE_COUNT)],
        "annotations": [
            {"id": n, "image_id": image, "category_id": category, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            for n, (image, category, box) in enumerate(zip(image_ids, classes, boxes, strict=True))
        ],
        "categories": [{"id": index, "name": f"class {index}"} for index in range(80)],
    }
    (directory / "instances.json").write_text(json.dumps(content))
    return directory / "instances.json"


def measure_coco(workspace: Workspace) -> Iterator[Row]:
    def format_row(description: str, timing: CommandTiming) -> Row:
        return Row(description, f"{timing.seconds:.1f} s, {timing.peak_mib:,.0f} MiB")

    file, lake = _write_large_coco(workspace.scratch_directory / "coco"), workspace.create_empty_directory()
    time_siftlake(lake, "ingest", file.parent / "images")
    timing = time_siftlake(lake, "label", file)
    if timing.output["annotations"]["boxes"] != BOX_COUNT:
        raise RuntimeError(f"Only {timing.output['annotations']['boxes']} boxes were imported")
    yield format_row(f"`label`, COCO with {IMAGE_COUNT:,} images and {BOX_COUNT:,} boxes", timing)
    yield format_row(
        "`ingest` of that file with its images",
        time_siftlake(workspace.create_empty_directory(), "ingest", file.parent),
    )
    file.write_text(file.read_text() + "\n")
    yield format_row("`label` again after an edit", time_siftlake(lake, "label", file))
    yield format_row(
        "`sql`, boxes by class", time_siftlake(lake, "sql", "SELECT label, count(*) FROM boxes GROUP BY label")
    )
    for format in ("coco", "yolo", "parquet"):
        yield format_row(
            f"`export --format {format} --no-images`",
            time_siftlake(
                lake, "export", workspace.scratch_directory / f"as-{format}", "--format", format, "--no-images"
            ),
        )
