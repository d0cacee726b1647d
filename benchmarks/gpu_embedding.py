"""The `embed` row of `benchmarks.gpu`: JPEG files to vectors, without storing them, compared with a DataLoader.

`python -m benchmarks.gpu_embedding [DEVICE [SECONDS]]` also prints the throughput of each stage alone. It needs only
PyTorch, torchvision, timm and OpenCV: the weights are random and the images are generated.
"""

import hashlib
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import batched, chain, cycle, repeat
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torchvision import transforms

from benchmarks.gpu_measurement import Comparison, Measurement, ThroughputMeter, write_random_photos
from siftlake import defaults
from siftlake.media.files import read_original
from siftlake.parallel import get_core_count, map_in_threads
from siftlake.ssl.device_decoding import STREAM_COUNT, decode_jpegs
from siftlake.ssl.device_resize import resize_images
from siftlake.ssl.precision import FIDELITY_SAMPLE_COUNT, select_inference_mode
from siftlake.ssl.spec import DEVICE_INPUT_CHUNK_SIZE, EncoderSpec
from siftlake.ssl.torch_engine import TorchEngine

PHOTO_SIZES = ((500, 375), (375, 500), (500, 333), (500, 400), (480, 360), (333, 500), (640, 480), (500, 500))
BASELINE_WORKER_COUNT = 16
STAGE_SECONDS = 0.7

type File = tuple[str, str]  # a path and its content hash


class FileDataset(torch.utils.data.Dataset):
    def __init__(self, files: list[File], spec: EncoderSpec) -> None:
        self.files = files
        resize = transforms.Resize((spec.size, spec.size), transforms.InterpolationMode.BICUBIC)
        self.transform = transforms.Compose([resize, transforms.ToTensor(), transforms.Normalize(spec.mean, spec.std)])

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(Image.open(self.files[index][0]).convert("RGB"))


def write_files(directory: Path, count: int) -> list[File]:
    """Write about `count` photos, with their sizes interleaved."""
    paths_by_size = [
        write_random_photos(directory / str(index), count // len(PHOTO_SIZES), size)
        for index, size in enumerate(PHOTO_SIZES)
    ]
    paths = chain.from_iterable(zip(*paths_by_size, strict=True))
    return [(str(path), hashlib.sha256(path.read_bytes()).hexdigest()) for path in paths]


def load_files(files: Iterable[File], prepare: Callable, chunk_size=DEVICE_INPUT_CHUNK_SIZE, thread_count=None):
    """Read, verify and prepare `files` on threads, as `embed` does."""
    return map_in_threads(lambda file: prepare(read_original(*file)), files, chunk_size, thread_count)


def measure_stream(
    device: str, seconds: float, create_stream: Callable[[Iterator], Iterable[Sized]], items: Iterable
) -> Measurement:
    """Measure a stream of batches of images. Its input repeats `items` for `seconds`, and it is then drained.

    The clock starts before the first input, so no prefetched work is free.
    """
    meter = ThroughputMeter(device, seconds)

    def repeat_items() -> Iterator:
        for item in cycle(items):
            yield item
            if meter.is_expired:
                return

    return meter.stop(sum(map(len, create_stream(repeat_items()))))


def print_stages(engine: TorchEngine, files: list[File], precision: str) -> None:
    spec, decoder = engine.spec, engine.decoder

    def print_stage(description: str, create_stream: Callable, items: Iterable, seconds: float = STAGE_SECONDS) -> None:
        started, cpu_started = time.perf_counter(), time.process_time()
        rate, utilisation = measure_stream(engine.device.type, seconds, create_stream, items)
        cores = (time.process_time() - cpu_started) / (time.perf_counter() - started)
        print(f"  {description:<44}{rate:>9,.0f} images/s{cores:>6.1f} cores{utilisation or 0:>5.0f}% GPU", flush=True)

    batches = list(batched(load_files(files, spec.prepare_for_device), engine.batch_size))
    decoded = decode_jpegs([jpeg.data for jpeg in batches[0]], engine.device)
    pixels = decoder.decode_batch(batches[0])
    eager_forward, graph_forward = engine.get_forward(precision, []), engine.get_forward(precision, batches[0])
    for description, run_stage in {
        "decode": lambda batch: decode_jpegs([jpeg.data for jpeg in batch], engine.device),
        "resize": lambda _: resize_images(decoded, spec.size, spec.interpolation),
        "decode and resize": decoder.decode_batch,
        "model, eager": lambda _: eager_forward(pixels).cpu(),
        "model, as a CUDA graph": lambda _: graph_forward(pixels).cpu(),
    }.items():
        run_stage(batches[0])
        print_stage(description, lambda items, run_stage=run_stage: map(run_stage, items), batches)
    print_stage(
        f"decode and resize on {STREAM_COUNT} streams",
        lambda items: map_in_threads(decoder.decode_batch, items, 1, STREAM_COUNT),
        batches,
    )
    print_stage(
        "decode, resize and model",
        lambda items: zip(engine.embed(chain.from_iterable(items), precision)),
        batches,
        2 * STAGE_SECONDS,
    )
    for count in sorted({min(count, get_core_count()) for count in (2, 4, 8, 16)}):

        def load(items: Iterator, count: int = count) -> Iterator:
            return load_files(items, spec.prepare_for_device, thread_count=count)

        print_stage(f"read, hash and parse on {count} threads", lambda items: zip(load(items)), files)
        print_stage(
            f"whole path, reading on {count} threads",
            lambda items: zip(engine.embed(load(items), precision)),
            files,
            2 * STAGE_SECONDS,
        )
    print_stage(
        "whole path, decoding on the host",
        lambda items: zip(engine.embed(load_files(items, spec.prepare, 4), precision)),
        files,
        2 * STAGE_SECONDS,
    )


@torch.inference_mode()
def measure_baseline(model: torch.nn.Module, spec: EncoderSpec, files: list[File], device: str, seconds: float):
    """Measure a DataLoader with bf16 autocast, once its workers have started and their first prefetch is consumed."""
    is_cuda = device == "cuda"
    worker_count = min(BASELINE_WORKER_COUNT, get_core_count())
    loader = torch.utils.data.DataLoader(
        FileDataset(files, spec),
        batch_size=128 if is_cuda else 4,
        sampler=chain.from_iterable(repeat(range(len(files)))),
        num_workers=worker_count,
        pin_memory=is_cuda,
    )
    with torch.autocast(device, torch.bfloat16, enabled=is_cuda):
        outputs = (model(batch.to(device, non_blocking=True)) for batch in loader)
        for _ in range(worker_count * (loader.prefetch_factor + 1)):
            next(outputs)
        meter, image_count = ThroughputMeter(device, seconds), 0
        while not meter.is_expired:
            image_count += sum(len(next(outputs)) for _ in range(worker_count))  # workers finish in waves
    return meter.stop(image_count)


def compare_embedding(device: str, seconds: float, shows_stages: bool = False) -> Comparison:
    torch.manual_seed(0)
    # DINOv2's initial layer scale of 1e-5 would make every embedding the same.
    model = timm.create_model(defaults.ENCODER, img_size=224, init_values=0.3).eval()
    spec = EncoderSpec("random", 224, model.pretrained_cfg["mean"], model.pretrained_cfg["std"], "bicubic")
    engine = TorchEngine(model, spec, device)
    with tempfile.TemporaryDirectory() as directory:
        files = write_files(Path(directory), engine.batch_size * (8 if device == "cuda" else 1))
        sample = files[:FIDELITY_SAMPLE_COUNT]
        sample_images = list(load_files(sample, spec.prepare))
        mode = select_inference_mode(engine, sample_images, list(load_files(sample, spec.prepare_for_device)), "auto")
        prepare = spec.prepare_for_device if mode.decodes_on_device else spec.prepare

        def embed_files(items: Iterable[File]) -> Iterator:
            return engine.embed(load_files(items, prepare), mode.precision)

        vectors = np.stack(list(embed_files(files)))
        expected = np.stack(list(engine.embed(load_files(files, spec.prepare, 4), "fp32")))
        if shows_stages:
            print(f"Batches of {engine.batch_size}; {mode}", flush=True)
            print_stages(engine, files, mode.precision)
        measurement = measure_stream(device, seconds, lambda items: zip(embed_files(items)), files)
        baseline = measure_baseline(model, spec, files, device, seconds)
    decoder_name = "device" if mode.decodes_on_device else "host"
    note = (
        f"DataLoader with bf16 autocast; {mode.precision}, decoded on the {decoder_name}; "
        f"worst cosine to fp32 {(vectors * expected).sum(axis=1).min():.4f}"
    )
    return Comparison("images/s", measurement, baseline, "3x and 10,000 images/s", note)


def main(device: str = "cuda", seconds: str = "4") -> None:
    print(compare_embedding(device, float(seconds), shows_stages=True))


ROWS = {"embed": compare_embedding}

if __name__ == "__main__":
    main(*sys.argv[1:])
