"""`predict` as a whole command, beside the exported model in the loop of `plain_prediction`."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import siftlake
from benchmarks.harness import Row, Workspace, time_module, time_siftlake
from siftlake.arrays import get_evenly_spaced_indices

MOBILENET, RESNET = "mobilenetv3_large_100.ra_in1k", "resnet18.tv_in1k"
VIDEO_FPS = 12.5  # every frame of the video
TRAINING_SUBSET = "hash(path) % 16 = 0"  # the speed of a model hardly depends on its accuracy


def measure_speed(workspace: Workspace) -> Iterator[Row]:
    """A network's first call includes building its graph, which `train` does if it predicts enough samples."""
    data_directory = workspace.data_directory
    segmenter = _PredictionCase(workspace, "MobileNetV3 segmenter", data_directory / "camvid")
    segmenter.train(encoder=MOBILENET, size=384, epochs=1, where=TRAINING_SUBSET)
    yield from segmenter.measure_directory(data_directory / "camvid/images/train")
    yield segmenter.measure_lake_samples("split = 'train'")
    yield segmenter.measure_video(data_directory / "videos/car-detection.mp4")

    detector = _PredictionCase(workspace, "ResNet-18 detector", data_directory / "pcb")
    detector.train(encoder=RESNET, size=320, epochs=1, where=TRAINING_SUBSET)
    yield from detector.measure_directory(data_directory / "pcb/test/images")

    few_flowers = _copy_sample(workspace, data_directory / "flowers", 60)
    classifier = _PredictionCase(workspace, "MobileNetV3 classifier", few_flowers, labels="folders")
    siftlake.ingest(classifier.lake, few_flowers, labels="folders", label_set="copy")
    classifier.train(encoder=MOBILENET, size=224, epochs=1, also=["copy"])  # with `also`, no probe replaces the network
    yield from classifier.measure_directory(data_directory / "flowers/tulips")

    probe = _PredictionCase(workspace, "DINOv2 probe", few_flowers, labels="folders")
    probe.train(minutes=0)
    yield from probe.measure_directory(few_flowers, call_names=("",))


class _PredictionCase:
    def __init__(self, workspace: Workspace, name: str, source: Path, labels: str | None = None) -> None:
        self._workspace = workspace
        self._name = name
        self.lake = workspace.create_empty_directory()
        self._export_directory = workspace.create_empty_directory()
        self._plain_rate = 0.0  # in images per second, on the last source
        siftlake.ingest(self.lake, source, labels=labels)

    def train(self, **options: Any) -> None:
        siftlake.train(self.lake, device="cpu", **options)
        siftlake.export(self.lake, self._export_directory, format="onnx")

    def measure_directory(self, directory: Path, call_names: tuple[str, ...] = (", first call", "")) -> Iterator[Row]:
        self._measure_plain_loop(directory)
        for call_name in call_names:
            yield self._measure_command(
                f"files{call_name}", directory, "--out", self._workspace.create_empty_directory()
            )

    def measure_lake_samples(self, condition: str) -> Row:
        """The SQL `condition` must select the samples of the directory that was measured last."""
        return self._measure_command("lake samples", "--where", condition)

    def measure_video(self, path: Path) -> Row:
        self._measure_plain_loop(path)
        output_directory = self._workspace.create_empty_directory()
        return self._measure_command("video frames", path, "--fps", VIDEO_FPS, "--out", output_directory)

    def _measure_plain_loop(self, source: Path) -> None:
        output_directory = self._workspace.create_empty_directory()
        timing = time_module("benchmarks.plain_prediction", self._export_directory, source, output_directory, VIDEO_FPS)
        self._plain_rate = timing.output["images"] / timing.seconds

    def _measure_command(self, input_name: str, *arguments: object) -> Row:
        timing = time_siftlake(self.lake, "predict", *arguments, "--device", "cpu")
        rate = timing.output["images"] / timing.seconds
        return Row(
            f"`predict`, {self._name}, {timing.output['images']} {input_name}",
            f"{rate:.1f} images/s",
            f"ONNX Runtime loop: {self._plain_rate:.1f} images/s",
            f"{rate / self._plain_rate:.2f}x",
        )


def _copy_sample(workspace: Workspace, source: Path, image_count: int) -> Path:
    """Return a directory with `image_count` images from the class directories of `source`."""
    directory, paths = workspace.create_empty_directory(), sorted(source.glob("*/*.jpg"))
    for index in get_evenly_spaced_indices(len(paths), image_count):
        class_directory = directory / paths[index].parent.name
        class_directory.mkdir(exist_ok=True)
        shutil.copy(paths[index], class_directory)
    return directory
