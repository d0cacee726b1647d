"""What the rows of `benchmarks.gpu` share: the result types, a throughput meter and synthetic photos."""

import threading
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import cv2
import numpy as np

from siftlake.parallel import map_in_threads

WARMUP_STEP_COUNTS = {"cpu": 1, "cuda": 6}  # these capture Siftlake's graph, and drain the DataLoader's prefetch queue
UTILISATION_INTERVAL_SECONDS = 0.1


class Measurement(NamedTuple):
    rate: float  # items per second
    utilisation: float | None  # the mean percentage of time in which a kernel ran; None on a CPU or without pynvml


class Comparison(NamedTuple):
    unit: str  # of the rates, such as "images/s"
    siftlake: Measurement
    baseline: Measurement
    target: str  # such as "3x and 10,000 images/s"
    note: str = ""  # what the baseline is, and any check of the results


class ThroughputMeter:
    """Measures from its construction until `stop`. Both wait for `device`, so that queued work is counted correctly."""

    def __init__(self, device: str, seconds: float = float("inf")) -> None:
        import torch

        self.synchronise = torch.cuda.synchronize if device == "cuda" else lambda: None
        self.synchronise()
        self.samples: list[int] = []
        self.stop_event = threading.Event()
        if device == "cuda" and find_spec("pynvml"):
            threading.Thread(target=self._sample_utilisation, args=[torch.cuda.utilization], daemon=True).start()
        self.start_time = time.perf_counter()
        self.deadline = self.start_time + seconds

    @property
    def is_expired(self) -> bool:
        return time.perf_counter() > self.deadline

    def stop(self, item_count: float) -> Measurement:
        self.synchronise()
        seconds = time.perf_counter() - self.start_time
        self.stop_event.set()
        return Measurement(item_count / seconds, fmean(self.samples) if self.samples else None)

    def _sample_utilisation(self, get_utilisation) -> None:
        while not self.stop_event.wait(UTILISATION_INTERVAL_SECONDS):
            self.samples.append(get_utilisation())


class StepTimer:
    """`count_step` is called after each step, and raises `TimeoutError` once `measurement` is set."""

    def __init__(self, device: str, seconds: float, items_per_step: int) -> None:
        self.device, self.seconds, self.items_per_step = device, seconds, items_per_step
        self.step_count = -WARMUP_STEP_COUNTS[device]
        self.measurement: Measurement | None = None

    def count_step(self, *progress_arguments) -> None:
        self.step_count += 1
        if self.step_count == 0:
            self.meter = ThroughputMeter(self.device, self.seconds)
        elif self.step_count > 0 and self.meter.is_expired:
            self.measurement = self.meter.stop(self.step_count * self.items_per_step)
            raise TimeoutError


def write_random_photos(directory: Path, count: int, size: tuple[int, int] = (500, 375)) -> list[Path]:
    """Write `count` different JPEG files of `size` (width, height) to `directory`, and return their paths."""

    def write_photo(index: int) -> Path:
        path = directory / f"{index:06}.jpg"
        noise = np.random.default_rng(index).integers(0, 256, (size[1] // 8, size[0] // 8, 3), dtype=np.uint8)
        cv2.imwrite(str(path), cv2.resize(noise, size, interpolation=cv2.INTER_CUBIC), [cv2.IMWRITE_JPEG_QUALITY, 90])
        return path

    directory.mkdir(parents=True, exist_ok=True)
    return list(map_in_threads(write_photo, range(count), chunk_size=16))
