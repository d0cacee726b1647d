"""The pretraining rows of `benchmarks.gpu`: the throughput of `pretrain_comparison`'s two sides after a warm-up."""

import math
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import siftlake.ssl.pretraining  # noqa: F401 (imports are not timed)
from benchmarks.gpu_measurement import Comparison, StepTimer, write_random_photos
from benchmarks.pretrain_comparison import (
    SETTINGS_BY_DEVICE,
    create_backbone,
    create_lightly_trainer,
    create_pretraining_module,
)
from siftlake.engine.devices import DeviceConfig
from siftlake.engine.trainable_module import Schedule
from siftlake.engine.trainer import fit_module

IMAGE_COUNTS = {"cpu": 128, "cuda": 2048}


def compare_pretraining(method: str, device: str, seconds: float) -> Comparison:
    size, batch_size = SETTINGS_BY_DEVICE[device][:2]
    siftlake_timer, lightly_timer = StepTimer(device, seconds, batch_size), StepTimer(device, seconds, batch_size)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        files = write_random_photos(directory / "images", IMAGE_COUNTS[device])
        backbone, start_time = create_backbone(device, pretrained=False), time.perf_counter()
        module = create_pretraining_module(backbone, method, files, size * 3 // 2, directory)
        decoding_rate = len(files) / (time.perf_counter() - start_time)
        schedule, checkpoint_path = Schedule(math.inf, batch_size, seconds=3600), directory / "checkpoint.pt"
        with suppress(TimeoutError):
            fit_module(module, schedule, DeviceConfig(device), checkpoint_path, "", siftlake_timer.count_step)
        with suppress(TimeoutError):
            for _ in create_lightly_trainer(method, files, device, pretrained=False)[1]:
                lightly_timer.count_step()
    note = (
        f"ResNet-18 at {size} px, batches of {batch_size}, after decoding once at {decoding_rate:,.0f} images/s; "
        "baseline: lightly's example"
    )
    return Comparison("images/s", siftlake_timer.measurement, lightly_timer.measurement, "4x", note)


ROWS = {method: partial(compare_pretraining, method) for method in ("simclr", "swav")}
