"""The fine-tuning rows of `benchmarks.gpu`: steps per second for each task, beside a plain PyTorch loop.

Both sides train DINOv2-small with the same head, loss, input size and batch size. The baseline reads JPEG files through
a DataLoader, augments them with torchvision in its workers, and uses autocast and fused AdamW.
"""

import math
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageDraw
from timm.models import save_for_hf
from torch.utils._pytree import tree_map
from torchvision import tv_tensors
from torchvision.transforms import v2

from benchmarks.gpu_measurement import Comparison, StepTimer, write_random_photos
from siftlake import defaults
from siftlake.engine.devices import DeviceConfig
from siftlake.engine.memmap_array import load_or_write_rows
from siftlake.engine.trainable_module import Schedule
from siftlake.engine.trainer import fit_module
from siftlake.parallel import get_core_count, map_in_threads
from siftlake.training.data.dataset import ResizedImageDataset
from siftlake.training.data.outline_points import GRID_SIDE, OBJECTS_PER_VIEW, InstanceBatch
from siftlake.training.data.view_loader import ViewLoader
from siftlake.training.instances import InstanceTarget, RunLengthMask
from siftlake.training.networks.base import EncoderHeadNetwork
from siftlake.training.runtime import MASK_MARGIN, ModelConfig
from siftlake.training.trainers.fine_tuner import AVERAGING_FRACTION
from siftlake.training.trainers.fine_tuning_module import FineTuningModule

IMAGE_SIZE = 375, 500
CANVASES = {"classify": (224, 224), "segment": (364, 476), "detect": (336, 448), "instance": (336, 448)}
IMAGE_COUNTS = {"cpu": 8, "cuda": 1024}
BATCH_SIZES = {"classify": 64, "segment": 16, "detect": 16, "instance": 16}  # on a GPU
CLASS_COUNT, BOX_COUNT = 10, 12


def create_target(task, index, size):
    """Return a random class, mask or set of boxes for an image of `size`."""
    rng = np.random.default_rng(index)
    if task == "classify":
        return index % CLASS_COUNT
    if task == "segment":
        regions = Image.fromarray(rng.integers(CLASS_COUNT, size=(6, 8), dtype=np.uint8))
        return np.asarray(regions.resize(size[::-1], Image.Resampling.NEAREST), np.int16)
    corners = rng.uniform(0, 0.7, (BOX_COUNT, 2))
    xyxy = np.hstack([corners, corners + rng.uniform(0.05, 0.3, (BOX_COUNT, 2))]) * (size[::-1] * 2)
    return np.column_stack([xyxy, rng.integers(CLASS_COUNT, size=BOX_COUNT), np.zeros(BOX_COUNT)]).astype(np.float32)


def draw_ellipses(boxes, size):
    """Return the (boxes, height, width) masks of the ellipses that fill `boxes`."""
    images = [Image.new("1", size[::-1]) for _ in boxes]
    for image, box in zip(images, boxes, strict=True):
        ImageDraw.Draw(image).ellipse(box[:4].tolist(), 1)
    return np.stack(images)


def sample_mask_points(boxes, masks):
    """Return one view's `InstanceBatch` for its first objects."""
    starts, stops = boxes[:OBJECTS_PER_VIEW, :4, None].chunk(2, dim=1)
    points = starts + torch.linspace(-MASK_MARGIN, 1 + MASK_MARGIN, GRID_SIDE) * (stops - starts)
    x, y = (points[:, axis].long().clamp(0, masks.shape[2 - axis] - 1) for axis in range(2))
    rows = torch.arange(OBJECTS_PER_VIEW)
    labels = masks[rows[:, None, None], y[..., None], x[:, None]].float()
    return InstanceBatch(boxes, rows, points, labels, torch.ones_like(labels, dtype=torch.bool))


class PlainDataset(torch.utils.data.Dataset):
    def __init__(self, task, files):
        self.task, self.files = task, files
        crop = v2.RandomResizedCrop(CANVASES[task], scale=(0.6, 1))
        self.transform = v2.Compose([crop, v2.RandomHorizontalFlip(), v2.ColorJitter(0.2, 0.2, 0.2), v2.PILToTensor()])

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image, target = Image.open(self.files[index]), create_target(self.task, index, IMAGE_SIZE)
        if self.task == "classify":
            return self.transform(image), target
        if self.task == "segment":
            pixels, mask = self.transform(image, tv_tensors.Mask(target))
            return pixels, mask.as_subclass(torch.Tensor)[::2, ::2]
        boxes = tv_tensors.BoundingBoxes(target[:, :4], format="XYXY", canvas_size=IMAGE_SIZE)
        masks = [tv_tensors.Mask(draw_ellipses(target, IMAGE_SIZE))] if self.task == "instance" else []
        pixels, boxes, *masks = self.transform(image, boxes, *masks)
        boxes = torch.cat([boxes, torch.from_numpy(target[:, 4:])], dim=1)
        return pixels, sample_mask_points(boxes, masks[0].as_subclass(torch.Tensor)) if masks else boxes


def create_network(encoder_directory, config, device):
    network = EncoderHeadNetwork(str(encoder_directory), defaults.ARCHITECTURE)
    network.configure(config)
    return network.to(device)


def train_plainly(network, dataset, batch_size, device, timer):
    optimizer = torch.optim.AdamW(network.to(memory_format=torch.channels_last).train().parameters(), 1e-4, fused=True)
    sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**7)
    worker_count = min(16, get_core_count())
    batches = torch.utils.data.DataLoader(
        dataset, batch_size, sampler=sampler, num_workers=worker_count, pin_memory=device == "cuda"
    )
    frequencies = torch.full((CLASS_COUNT,), 1 / CLASS_COUNT, device=device)
    for step, (pixels, targets) in enumerate(batches):
        images = pixels.to(device, non_blocking=True) / 255
        targets = tree_map(lambda tensor: tensor.to(device, non_blocking=True), targets)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = network.compute_loss(images, None, targets, frequencies, defaults.LOSS)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 3)
        optimizer.step()
        optimizer.zero_grad()
        if device == "cpu" or step >= 2 * worker_count:  # the earlier batches were prefetched
            timer.count_step()


def compare_fine_tuning(task: str, device: str, seconds: float) -> Comparison:
    batch_size = BATCH_SIZES[task] if device == "cuda" else 2
    config = ModelConfig(task, [str(index) for index in range(CLASS_COUNT)], CANVASES[task], CANVASES[task])
    siftlake_timer, plain_timer = StepTimer(device, seconds, 1), StepTimer(device, seconds, 1)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        save_for_hf(timm.create_model(defaults.ENCODER), directory / "encoder", safe_serialization=True)
        files = write_random_photos(directory / "images", IMAGE_COUNTS[device], IMAGE_SIZE[::-1])
        canvases = map_in_threads(lambda file: config.resize_image(np.asarray(Image.open(file))), files)
        images = load_or_write_rows(directory / "images.raw", enumerate(canvases))
        targets = [create_target(task, index, config.canvas) for index in range(len(files))]
        if task == "segment":
            targets = load_or_write_rows(directory / "masks.raw", enumerate(targets))
        if task == "instance":
            masks = (list(map(RunLengthMask.from_pixels, draw_ellipses(boxes, config.canvas))) for boxes in targets)
            targets = [InstanceTarget(boxes, config.canvas, entry) for boxes, entry in zip(targets, masks, strict=True)]
        dataset = ResizedImageDataset(config, images, targets, np.arange(len(files)), (True, False))
        network = create_network(directory / "encoder", config, device)
        module = FineTuningModule(network, ViewLoader(dataset, config.tile), None, defaults.LOSS)
        schedule = Schedule(math.inf, batch_size, seconds=3600, averaging_fraction=AVERAGING_FRACTION)
        with suppress(TimeoutError):
            fit_module(module, schedule, DeviceConfig(device), directory / "fit.pt", "", siftlake_timer.count_step)
        with suppress(TimeoutError):
            network = create_network(directory / "encoder", config, device)
            train_plainly(network, PlainDataset(task, files), batch_size, device, plain_timer)
    note = f"DINOv2-small at {config.tile[1]} x {config.tile[0]} px, batches of {batch_size}; baseline: a plain loop"
    return Comparison("steps/s", siftlake_timer.measurement, plain_timer.measurement, "2x and 85% utilisation", note)


ROWS = {task: partial(compare_fine_tuning, task) for task in CANVASES}
