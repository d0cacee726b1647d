"""Predictions for images and videos that are not in the lake."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from siftlake.arrays import Floats, Pixels
from siftlake.errors import InvalidImageError, SiftlakeError
from siftlake.formats.annotations.documents import write_file
from siftlake.formats.paths.listing import FileListing
from siftlake.formats.tables.csv_escaping import format_safe_csv
from siftlake.media.timeline import get_median_frame_duration, sample_frames
from siftlake.parallel import map_in_threads
from siftlake.pipelines.datasets.intensity_scales import load_scales
from siftlake.pipelines.datasets.output_directory import write_directory_atomically
from siftlake.pipelines.datasets.preprocessing import Preprocessor, load_preprocessing
from siftlake.pipelines.models.base import Model, read_canvas
from siftlake.pipelines.models.prediction_store import build_prediction_rows, encode_predicted_mask
from siftlake.progress import Progress, track_progress
from siftlake.tasks import TASK_SPECS
from siftlake.training.inference.temporal_smoothing import find_segments, find_tag_segments
from siftlake.training.runtime import ModelConfig, Prediction, Size


@dataclass(frozen=True)
class FilePrediction:
    """An image's class, one of its tags or boxes, or its mask. An image without any has one row, with no label."""

    path: str  # relative to the source
    frame: int | None = None  # the index of a video frame
    time_s: float | None = None  # the time of a video frame
    label: str | None = None  # the predicted class; for a mask, its largest class
    confidence: float | None = None  # from 0 to 1
    x1: float | None = None  # the box's left edge, in pixels
    y1: float | None = None  # its top edge
    x2: float | None = None  # its right edge
    y2: float | None = None  # its bottom edge
    mask: str | None = None  # the mask's file, relative to the output directory
    outline: str | None = None  # the object's mask, as the JSON of COCO's compressed RLE


@dataclass(frozen=True)
class VideoSegment:
    """A time range of a video with one predicted class or tag."""

    path: str  # relative to the source
    start_s: float  # the start, in seconds
    end_s: float  # the end, in seconds
    label: str  # the predicted class
    confidence: float  # from 0 to 1


type _Input = tuple[FilePrediction, Pixels, Size]  # a row without its prediction, the canvas, and the original size


class FilePredictor:
    """Runs `model` on the files in the `listing` of `source`, preprocessed like those of the model's own data set.

    Videos are sampled at `fps`, and their segments are longer than `min_segment_seconds`.
    """

    def __init__(self, model: Model, source: str, listing: FileListing, fps: float, min_segment_seconds: float) -> None:
        self._model = model
        self._source = source
        self._fps = fps
        self._min_segment_seconds = min_segment_seconds
        self._listing = listing
        preprocessing = load_preprocessing(model.lake, model.dataset)
        self._preprocessor = Preprocessor.from_listing(model.lake, preprocessing, self._listing)
        self._intensity_scales = load_scales(model.lake, model.dataset, as_of=model.id)
        self._video_end_times: dict[str, float] = {}
        self._frame_probabilities: dict[str, dict[float, Floats]] = defaultdict(dict)  # by video path, then by time
        self.image_count = 0
        self.predictions: list[FilePrediction] = []
        self.segments: list[VideoSegment] = []
        self.skipped = dict(self._listing.unreadable)

    def predict(self, output_directory: Path | None, progress: Progress) -> None:
        """Fill `predictions`, `segments` and `skipped`, and write the tables and masks to `output_directory`."""
        if TASK_SPECS[self._model.config.task].has_mask and not output_directory:
            raise SiftlakeError("Predicted masks are written as files. Pass --out with a new or empty directory.")
        total_count = 0 if len(self._listing.videos) else len(self._listing.files)  # frame counts are not yet known
        with write_directory_atomically(output_directory) if output_directory else nullcontext(Path()) as staging:
            predictions = self._model.predict_canvases(self._iterate_inputs())
            for key, prediction in track_progress(predictions, "Predicting", total_count, progress):
                self._add_prediction(key, prediction, staging)
            self.skipped = {self._listing.get_source_uri(uri): reason for uri, reason in self.skipped.items()}
            if not self.image_count:
                path, reason = next(iter(self.skipped.items()), (self._source, "no image or video is there"))
                raise SiftlakeError(f"Nothing could be predicted; {path}: {reason}. Pass images or videos.")
            self.segments = list(self._iterate_segments())
            if output_directory:
                self._write_tables(staging)

    def compute_class_durations(self) -> dict[str, dict[str, float]]:
        """Return the total length of the segments in seconds, by video path and class."""
        durations: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(self._model.config.classes, 0.0))
        for segment in self.segments:
            durations[segment.path][segment.label] += segment.end_s - segment.start_s
        return {
            path: {label: round(float(seconds), 6) for label, seconds in seconds_by_class.items()}
            for path, seconds_by_class in durations.items()
        }

    def _add_prediction(self, key: FilePrediction, prediction: Prediction, directory: Path) -> None:
        config = self._model.config
        if TASK_SPECS[config.task].has_mask:
            frame_suffix = "" if key.frame is None else f"/{key.frame:06}"
            mask_path = f"masks/{key.path}{frame_suffix}.png"
            write_file(directory / mask_path, encode_predicted_mask(config, prediction))
            key = replace(key, mask=mask_path)
        if key.time_s is not None and prediction.probabilities is not None:
            self._frame_probabilities[key.path][key.time_s] = prediction.probabilities
        self.predictions += [replace(key, **row) for row in build_prediction_rows(config, prediction) or [{}]]
        self.image_count += 1

    def _iterate_segments(self) -> Iterator[VideoSegment]:
        config = self._model.config
        for path, probabilities_by_time in self._frame_probabilities.items():
            times = np.array(list(probabilities_by_time))
            probabilities = np.array(list(probabilities_by_time.values()))
            end_time, min_seconds = self._video_end_times[path], self._min_segment_seconds
            if TASK_SPECS[config.task].has_tags:
                thresholds = np.full(len(config.classes), config.thresholds or config.threshold, np.float32)
                segments = find_tag_segments(times, end_time, probabilities, thresholds, min_seconds)
            else:
                segments = find_segments(times, end_time, probabilities, min_seconds)
            for start, end, class_index, confidence in segments:
                yield VideoSegment(path, start, end, config.classes[class_index], confidence)

    def _write_tables(self, directory: Path) -> None:
        table = pl.DataFrame(map(asdict, self.predictions), infer_schema_length=None)
        tables = {
            "predictions": table.select(column for column in table if column.count() or column.name == "label"),
            "classes": pl.DataFrame({"label": self._model.config.classes}).with_row_index("value"),
        }
        if self.segments:
            durations = [
                (path, label, seconds)
                for path, seconds_by_class in self.compute_class_durations().items()
                for label, seconds in seconds_by_class.items()
            ]
            tables["segments"] = pl.DataFrame(map(asdict, self.segments))
            tables["seconds"] = pl.DataFrame(durations, ["path", "label", "seconds"], orient="row")
        for name, rows in tables.items():
            write_file(directory / f"{name}.csv", format_safe_csv(rows))

    def _iterate_inputs(self) -> Iterator[_Input]:
        config = self._model.input_config
        files = self._listing.files.select("path", "origin").iter_rows()
        yield from filter(None, map_in_threads(lambda file: self._read_image(config, *file), files, chunk_size=4))
        for path, origin in self._listing.videos.select("path", "origin").iter_rows():
            try:
                yield from self._read_video(config, path, origin)
            except InvalidImageError as error:
                self.skipped[origin] = str(error)

    def _read_image(self, config: ModelConfig, path: str, origin: str) -> _Input | None:
        try:
            data = self._preprocessor.render_image(self._preprocessor.read_files(origin)[0], self._intensity_scales)
            return FilePrediction(path), *read_canvas(config, data)
        except InvalidImageError as error:
            self.skipped[origin] = str(error)
            return None

    def _read_video(self, config: ModelConfig, path: str, origin: str) -> Iterator[_Input]:
        from siftlake.media.video import scan_video

        video = scan_video(origin)
        frame_indices = sample_frames(video.times, self._fps)
        self._video_end_times[path] = round(video.times[-1] + get_median_frame_duration(video.times), 6)
        decoded_count = 0
        for index, frame in video.decode_frames(frame_indices, scales=self._intensity_scales):
            rgb = self._preprocessor.steps.apply_crop(frame)
            decoded_count += 1
            key = FilePrediction(path, index, float(video.times[index]))
            yield key, config.resize_image(rgb), (rgb.shape[0], rgb.shape[1])
        if video.is_truncated or decoded_count < len(frame_indices):
            self.skipped[origin] = f"damaged or truncated; its {decoded_count} readable frames were used"
