"""`python -m benchmarks.pretrain_comparison siftlake|lightly METHOD DEVICE DIRECTORY`: pretraining from JPEG files.

Both train every layer of the same ResNet-18 with the same heads, views, batch and epochs, and the clock includes
decoding. DIRECTORY is `cifar10n`.
"""

import csv
import json
import sys
import tempfile
import time
from dataclasses import replace
from itertools import batched, islice
from pathlib import Path

import numpy as np
from PIL import Image

from siftlake import defaults
from siftlake.arrays import normalise_vectors, predict_knn
from siftlake.parallel import get_core_count, map_in_threads

# device -> side of a large view, batch, images, epochs
SETTINGS_BY_DEVICE = {"cpu": (64, 64, 2048, 2), "cuda": (224, 256, 12800, 3)}
KNN_IMAGE_COUNT = 3000
WORKER_BATCH_SIZE = 32
MIN_CROP_AREA, BRIGHTNESS, SATURATION, HUE, GREY, BLUR = 0.2, 0.4, 0.4, 0.1, 0.2, 0.5
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def create_backbone(device, pretrained):
    from siftlake.ssl.backbone import Backbone  # imports `siftlake.engine` before PyTorch allocates, as in the command

    backbone, size = Backbone(defaults.BACKBONE, scratch=not pretrained), SETTINGS_BY_DEVICE[device][0]
    backbone.set_shape(size, size)
    return backbone


def create_pretraining_module(backbone, method, files, decoded_size, scratch_directory):
    """Decode `files` at `decoded_size`, and return the module that trains `backbone` on them."""
    from siftlake.engine.augmentation import AugmentationPreset
    from siftlake.engine.devices import use_seed
    from siftlake.engine.memmap_array import load_or_write_rows
    from siftlake.ssl.pretraining import PretrainingModule

    decode_spec = replace(backbone.spec, size=decoded_size)
    images = load_or_write_rows(
        scratch_directory / "images.raw",
        enumerate(map_in_threads(lambda file: decode_spec.prepare(file.read_bytes()), files, 4)),
    )
    preset = AugmentationPreset(
        MIN_CROP_AREA, BRIGHTNESS, SATURATION, HUE, greyscale_probability=GREY, blur_probability=BLUR
    )
    with use_seed(0):
        return PretrainingModule(
            backbone, method, images, preset, backbone.get_default_learning_rate(), head_warmup_fraction=0
        )


def train_with_siftlake(method, files, device, scratch_directory):
    import siftlake.ssl.pretraining  # noqa: F401 (imports are not timed)
    from siftlake.engine.devices import DeviceConfig
    from siftlake.engine.trainable_module import Schedule
    from siftlake.engine.trainer import fit_module

    (size, batch, _, epochs), backbone = SETTINGS_BY_DEVICE[device], create_backbone(device, pretrained=True)
    started = time.perf_counter()
    module = create_pretraining_module(backbone, method, files, size, scratch_directory)
    schedule = Schedule(epochs, batch, validation_count=1)
    fit_module(module, schedule, DeviceConfig(device), scratch_directory / "checkpoint.pt", "")
    return backbone, time.perf_counter() - started


def train_with_lightly(method, files, device, scratch_directory):
    _, batch, _, epochs = SETTINGS_BY_DEVICE[device]
    backbone, steps = create_lightly_trainer(method, files, device, pretrained=True)
    started = time.perf_counter()
    *_, last_loss = islice(steps, epochs * (len(files) // batch))
    last_loss.item()
    return backbone, time.perf_counter() - started


def create_lightly_trainer(method, files, device, pretrained):
    """Return the backbone, and an endless iterator that runs one step and yields its loss.

    As in lightly's examples: PIL transforms in a DataLoader, fp32, and each example's optimiser.
    """
    import timm
    import torch
    from lightly import loss, transforms
    from lightly.data import LightlyDataset
    from lightly.models import modules

    torch.manual_seed(0)
    size, batch, _, _ = SETTINGS_BY_DEVICE[device]
    backbone = timm.create_model(defaults.BACKBONE, pretrained=pretrained, num_classes=0)
    views = {
        "cj_bright": BRIGHTNESS,
        "cj_contrast": BRIGHTNESS,
        "cj_sat": SATURATION,
        "cj_hue": HUE,
        "gaussian_blur": BLUR,
    }
    views |= {"random_gray_scale": GREY, "sigmas": (0.1 * size / 224, 2 * size / 224)}
    if method == "simclr":
        transform = transforms.SimCLRTransform(size, min_scale=MIN_CROP_AREA, **views)
        heads, criterion = torch.nn.ModuleList([modules.SimCLRProjectionHead(512, 512, 128)]), loss.NTXentLoss(0.2)
    else:
        areas = (MIN_CROP_AREA, MIN_CROP_AREA / 2), (1.0, 2 * MIN_CROP_AREA)
        transform = transforms.SwaVTransform((size, size // 2), (2, 4), *areas, **views)
        prototypes = modules.SwaVPrototypes(128, len(files) // 32)
        heads, criterion = torch.nn.ModuleList([modules.SwaVProjectionHead(512, 512, 128), prototypes]), loss.SwaVLoss()
    parameters = torch.nn.ModuleList([backbone, heads]).to(device).parameters()
    optimizer = torch.optim.SGD(parameters, lr=0.06) if method == "simclr" else torch.optim.Adam(parameters, lr=0.001)
    images = LightlyDataset(str(files[0].parent), transform=transform, filenames=[file.name for file in files])
    # On a CPU, workers would only compete with the model. On a GPU, each worker prepares a part of a batch: with whole
    # batches, nothing arrives for several seconds and 10 GB of shared memory are queued.
    worker_count, part_size = (min(16, get_core_count()), WORKER_BATCH_SIZE) if device == "cuda" else (0, batch)
    sampler = torch.utils.data.RandomSampler(images, num_samples=1000 * len(images))
    loader = torch.utils.data.DataLoader(images, part_size, sampler=sampler, num_workers=worker_count)

    def run_steps():
        for parts in batched((crops for crops, *_ in loader), batch // part_size):
            crops = [torch.cat([part.to(device) for part in view]) for view in zip(*parts, strict=True)]
            outputs = [heads[0](backbone(crop)) for crop in crops]
            if method == "swav":
                heads[1].normalize()
                outputs = [heads[1](torch.nn.functional.normalize(output)) for output in outputs]
            value = criterion(*outputs) if method == "simclr" else criterion(outputs[:2], outputs[2:])
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield value.detach()

    return backbone, run_steps()


def compute_knn_accuracy(backbone, files, labels, device):
    import torch

    size, vectors = SETTINGS_BY_DEVICE[device][0], []
    for batch_files in np.array_split(files, len(files) // 100):
        pixels = np.stack([Image.open(file).convert("RGB").resize((size, size), Image.BICUBIC) for file in batch_files])
        with torch.no_grad():
            batch = torch.from_numpy((pixels / 255 - MEAN) / STD).float().permute(0, 3, 1, 2)
            vectors.append(backbone.eval()(batch.to(device)).cpu().numpy())
    vectors, half = normalise_vectors(np.concatenate(vectors)), len(files) // 2
    return float((predict_knn(vectors[:half], labels[:half], vectors[half:]) == labels[half:]).mean())


def main(implementation, method, device, directory):
    count, epochs = SETTINGS_BY_DEVICE[device][2:]
    rows = list(csv.DictReader(Path(directory, "labels.csv").read_text().splitlines()))
    files = [Path(directory, "images", Path(row["file"]).name) for row in rows]
    labels = np.unique([row["clean"] for row in rows], return_inverse=True)[1]
    with tempfile.TemporaryDirectory() as scratch_directory:
        train = {"siftlake": train_with_siftlake, "lightly": train_with_lightly}[implementation]
        backbone, seconds = train(method, files[:count], device, Path(scratch_directory))
        knn = compute_knn_accuracy(backbone, files[-KNN_IMAGE_COUNT:], labels[-KNN_IMAGE_COUNT:], device)
    print(json.dumps({"images_per_second": count * epochs / seconds, "knn": knn}))


if __name__ == "__main__":
    main(*sys.argv[1:])
