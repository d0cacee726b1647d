"""`python -m benchmarks.plain_training LAKE TASK SIZE MINUTES`: the plain script that `train` is compared with.

It trains every layer of ResNet-18 from the first step, with AdamW and a cosine schedule over MINUTES. The images are
one tensor in memory with a longer side of SIZE, and the losses have no Python loop. Only training is on its clock;
start-up, decoding and scoring are not. It uses the lake's splits and Siftlake's metrics, and prints the test score.
"""

import json
import math
import sys
import time
from pathlib import Path

import numpy as np
import timm
import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import generalized_box_iou_loss

from siftlake.training.runtime import ModelConfig
from siftlake.training.tasks import TASK_ALGORITHMS

BATCH_SIZES = {"classify": 16, "segment": 4, "detect": 8}
LEARNING_RATES = {"classify": (3e-4, 3e-3), "segment": (5e-4, 3e-3), "detect": (5e-4, 3e-3)}  # backbone, head
STRIDE = 8


def create_conv_block(in_channels, out_channels):
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 3, 1, 1), nn.BatchNorm2d(out_channels), nn.ReLU())


class PlainNetwork(nn.Module):
    """A classifier, or ResNet-18 up to stride 16 with a two-layer head at stride 8."""

    def __init__(self, task, class_count):
        super().__init__()
        self.task = task
        indices = [4] if task == "classify" else [2, 3]
        self.backbone = timm.create_model("resnet18.tv_in1k", pretrained=True, features_only=True, out_indices=indices)
        if task == "classify":
            self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, class_count))
            return
        output = nn.Conv2d(96, class_count + 4 * (task == "detect"), 1)
        if task == "detect":
            output.bias.data = torch.tensor([1.0] * 4 + [-4.0] * class_count)
        self.head = nn.Sequential(nn.Conv2d(384, 96, 1), create_conv_block(96, 96), create_conv_block(96, 96), output)

    def forward(self, pixels):
        maps = self.backbone((pixels.permute(0, 3, 1, 2) - 115.0) / 58)
        return self.head(torch.cat([functional.interpolate(level, maps[0].shape[2:]) for level in maps], dim=1))


def decode_cells(logits):
    y, x = ((torch.arange(side) + 0.5) * STRIDE for side in logits.shape[2:])
    centres = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=2).flatten(0, 1)
    cells = logits.flatten(2).mT
    distances = cells[..., :4].clamp(max=5).exp() * STRIDE
    return centres, torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], dim=2), cells[..., 4:]


def compute_detection_loss(logits, targets):
    """Quality focal loss and GIoU loss on the cells near each centre. Rows of `targets` with class -1 are padding."""
    centres, boxes, class_logits = decode_cells(logits)
    radii = ((targets[..., 2:4] - targets[..., :2]) / 4).clamp(min=0.75 * STRIDE)
    offsets = (centres - (targets[..., None, :2] + targets[..., None, 2:4]) / 2) / radii[:, :, None]
    distances, nearest = offsets.norm(dim=3).masked_fill(targets[..., 4:5] < 0, 9).min(dim=1)
    is_positive = distances < 1
    matched = targets.gather(1, nearest[..., None].expand(-1, -1, 6))[is_positive]
    box_losses = generalized_box_iou_loss(boxes[is_positive], matched[:, :4])
    scores = torch.zeros_like(class_logits)
    scores[*is_positive.nonzero().T, matched[:, 4].long()] = (1 - box_losses.detach()).clamp(min=0.2)
    errors = functional.binary_cross_entropy_with_logits(class_logits, scores, reduction="none")
    return ((errors * (class_logits.sigmoid() - scores) ** 2).sum() + 2 * box_losses.sum()) / max(1, len(matched))


def augment_batch(task, pixels, targets):
    """Flip and shift the whole batch, and change each image's brightness."""
    height, width = pixels.shape[1:3]
    if torch.rand(()) < 0.5:
        pixels = pixels.flip(2)
        if task == "segment":
            targets = targets.flip(2)
        elif task == "detect":
            targets[..., [0, 2]] = width - targets[..., [2, 0]]
    top, left = (int(torch.randint(side // 8 + 1, ())) for side in (height, width))
    rows, columns = slice(top, top + height - height // 8), slice(left, left + width - width // 8)
    if task == "segment":
        targets = targets[:, rows, columns]
    elif task == "detect":
        limits = torch.tensor([width - width // 8, height - height // 8] * 2)
        targets[..., :4] = (targets[..., :4] - torch.tensor([left, top] * 2)).clamp(min=0).minimum(limits)
        targets[..., 4][(targets[..., 2:4] - targets[..., :2]).amin(dim=2) < 2] = -1
    return pixels[:, rows, columns] * torch.empty(len(pixels), 1, 1, 1).uniform_(0.8, 1.2), targets


def train_network(network, pixels, targets, seconds, clock):
    """Train in place for `seconds` of `clock`, and return the number of epochs."""
    task, rates = network.task, LEARNING_RATES[network.task]
    parts = zip((network.backbone, network.head), rates, strict=True)
    optimizer = torch.optim.AdamW([{"params": part.parameters(), "peak": rate} for part, rate in parts], fused=True)
    class_weights = None
    if task != "detect":
        class_weights = torch.bincount(targets[targets >= 0]).clamp(min=1) ** (-0.5 if task == "classify" else -0.25)
    start_time, order, image_count = clock(), [], 0
    while (fraction := (clock() - start_time) / seconds) < 1:
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * min(1, 0.05 + 20 * fraction) * (1 + math.cos(math.pi * fraction)) / 2
        if len(order) < BATCH_SIZES[task]:
            order = torch.randperm(len(pixels))
        indices, order = order[: BATCH_SIZES[task]], order[BATCH_SIZES[task] :]
        batch, batch_targets = augment_batch(task, pixels[indices], targets[indices])
        logits = network(batch)
        if task == "detect":
            loss = compute_detection_loss(logits, batch_targets)
        else:
            if task == "segment":
                logits = functional.interpolate(logits, batch_targets.shape[1:], mode="bilinear")
            loss = functional.cross_entropy(logits, batch_targets.long(), class_weights, ignore_index=-1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        image_count += len(indices)
    return image_count / len(pixels)


@torch.no_grad()
def compute_outputs(network, pixels):
    """Return the outputs for one image in the form that `ModelConfig.decode_outputs` reads."""
    logits = network(pixels[None])
    if network.task == "classify":
        return [logits.softmax(dim=1).numpy()]
    if network.task == "segment":
        return [functional.interpolate(logits, pixels.shape[:2], mode="bilinear").softmax(dim=1).numpy()]
    _, boxes, class_logits = decode_cells(logits)
    return [class_logits.sigmoid().numpy(), boxes.numpy() / np.tile(pixels.shape[1::-1], 2)]


def load_splits(lake, task, size):
    """Return the model's configuration, and the resized pixels, targets and samples of train and test."""
    from siftlake.lake.runs import read_runs
    from siftlake.lake.snapshot import Snapshot
    from siftlake.lake.store import Lake
    from siftlake.pipelines.datasets.dataset_scope import load_samples
    from siftlake.pipelines.datasets.image_loading import attach_uris
    from siftlake.pipelines.models.base import read_canvas
    from siftlake.pipelines.models.targets import Targets, attach_target_classes, list_class_occurrences

    snapshot = Snapshot(opened_lake := Lake.open(lake), read_runs(opened_lake))
    samples = attach_uris(snapshot, attach_target_classes(snapshot, load_samples(snapshot, "default"), task, "default"))
    classes = sorted(set(list_class_occurrences(samples, task, False)))
    shape = (1, 1) if task == "classify" else samples.select("height", "width").median().row(0)
    canvas = tuple(16 * round(size * side / max(shape) / 16) for side in shape)
    config, splits = ModelConfig(task, classes, canvas, canvas), []
    for split in ("train", "test"):
        subset = samples.filter(split=split)
        pixels = np.stack([read_canvas(config, Path(uris[0]).read_bytes())[0] for uris in subset["uris"]])
        splits.append(
            (torch.from_numpy(pixels), Targets.load(snapshot, subset, task, "default", classes, False), subset)
        )
    return config, *splits


def main(lake, task, size, minutes, clock=time.perf_counter):
    torch.manual_seed(0)
    config, (pixels, targets, _), (test_pixels, test_targets, test_samples) = load_splits(lake, task, int(size))
    rows = [torch.as_tensor(targets.get_target(row, config.canvas)) for row in range(len(pixels))]
    stacked = nn.utils.rnn.pad_sequence(rows, True, -1) if task == "detect" else torch.stack(rows)
    network = PlainNetwork(task, len(config.classes)).to(memory_format=torch.channels_last)
    epochs = train_network(network, pixels, stacked, 60 * float(minutes), clock)
    algorithms, records = TASK_ALGORITHMS[task], []
    for row, image_size in enumerate(test_samples.select("height", "width").iter_rows()):
        prediction = config.decode_outputs(compute_outputs(network.eval(), test_pixels[row]), image_size)
        records.append(algorithms.compute_sample_metrics(test_targets.get_target(row), prediction, config))
    score = vars(algorithms.compute_score(records, np.arange(len(records)), config, 0))
    print(json.dumps({name: value for name, value in score.items() if isinstance(value, float)} | {"epochs": epochs}))


if __name__ == "__main__":
    main(*sys.argv[1:])
