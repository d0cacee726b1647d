"""Tens of thousands of samples: time compared with the peers, and peak memory."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image
from sklearn.metrics import f1_score

import siftlake
from benchmarks.classification_sets import get_classification_lake
from benchmarks.harness import Row, Workspace, format_comparison, load_samples_and_vectors, time_module, time_siftlake
from siftlake.arrays import Floats, Ints, normalise_vectors

SAMPLE_COUNT = 50_000
NOISE_RATE = 0.1


def write_small_images(workspace: Workspace, count: int) -> Path:
    """Write `count` CIFAR images, shifted by a different offset on each pass, and return their directory."""
    directory, files = (
        workspace.scratch_directory / f"small-{count}",
        sorted((workspace.data_directory / "cifar10n/images").iterdir()),
    )
    if not directory.exists():
        directory.mkdir()
        for index in range(count):
            pixels = np.roll(Image.open(files[index % len(files)]), 5 * (index // len(files)), axis=(0, 1))
            Image.fromarray(pixels).save(directory / f"{index:06}.jpg", quality=90)
    return directory


def sample_class_vectors(workspace: Workspace, count: int) -> tuple[Floats, Ints]:
    """Return `count` embeddings and their classes, sampled from a Gaussian fitted to each CIFAR class."""
    samples, real_vectors = load_samples_and_vectors(get_classification_lake(workspace, "cifar10n"))
    rng = np.random.default_rng(0)
    by_class = [real_vectors[(samples["label"] == name).to_numpy()] for name in samples["label"].unique().sort()]
    sampled_vectors = [
        normalise_vectors(rng.multivariate_normal(part.mean(axis=0), np.cov(part.T), count // 10)) for part in by_class
    ]
    return np.concatenate(sampled_vectors), np.arange(10).repeat(count // 10)


def measure_audit_and_select(workspace: Workspace) -> Iterator[Row]:
    """A tenth of the labels are flipped."""
    rng, names = np.random.default_rng(1), [f"{index:06}.jpg" for index in range(SAMPLE_COUNT)]
    vectors, true_labels = sample_class_vectors(workspace, SAMPLE_COUNT)
    is_wrong = rng.random(SAMPLE_COUNT) < NOISE_RATE
    labels = (true_labels + is_wrong * rng.integers(1, 10, SAMPLE_COUNT)) % 10
    file, table, lake = (
        workspace.scratch_directory / "sampled.npz",
        workspace.scratch_directory / "sampled.csv",
        workspace.create_empty_directory(),
    )
    np.savez(file, names=names, vectors=vectors, labels=labels)
    pl.DataFrame({"file": names, "label": labels}).write_csv(table)

    yield Row(
        "`ingest`, 50,000 images of 32 px",
        f"{time_siftlake(lake, 'ingest', write_small_images(workspace, SAMPLE_COUNT)).seconds:.1f} s",
    )
    time_siftlake(lake, "embed", "--encoder", file)
    time_siftlake(lake, "label", table)
    audit, peer = time_siftlake(lake, "audit"), time_module("benchmarks.peers", "datalab", file)
    yield format_comparison(
        "`audit`, 50,000 vectors, including the splits", audit.seconds, "cleanlab Datalab", peer.seconds
    )
    flagged_indices = siftlake.sql(
        lake, "SELECT path[:6]::INT FROM issues JOIN samples ON id = sample_id WHERE kind = 'label'"
    )
    scores = (
        f1_score(is_wrong, np.isin(np.arange(SAMPLE_COUNT), rows))
        for rows in (flagged_indices.to_series(), peer.output["rows"])
    )
    yield Row("the same, F1 on the flipped labels", *(f"{score:.2f}" for score in scores))
    select, peer = (
        time_siftlake(lake, "select", "-n", 1000, "--label-set", "none yet"),
        time_module("benchmarks.peers", "coreset", file),
    )
    yield format_comparison("`select`, 1,000 of 50,000", select.seconds, "scikit-activeml CoreSet", peer.seconds)
    yield Row("the same, peak memory", f"{select.peak_mib:.0f} MiB", f"{peer.peak_mib:.0f} MiB")


def create_large_lake(workspace: Workspace) -> tuple[Path, pl.DataFrame]:
    """Return a lake of 100,000 embedded, split and unlabelled samples, and each `file`'s true `label`."""
    lake, (vectors, true_labels) = (
        workspace.scratch_directory / "hundred-thousand",
        sample_class_vectors(workspace, 100_000),
    )
    names = [f"{index:06}.jpg" for index in range(len(true_labels))]
    if not lake.exists():
        np.savez(workspace.scratch_directory / "many.npz", names=names, vectors=vectors)
        siftlake.ingest(lake, write_small_images(workspace, len(true_labels)))
        siftlake.embed(lake, encoder=workspace.scratch_directory / "many.npz")
        siftlake.audit(lake)
    return shutil.copytree(lake, workspace.create_empty_directory(), dirs_exist_ok=True), pl.DataFrame(
        {"file": names, "label": true_labels}
    )


def measure_memory(workspace: Workspace) -> Iterator[Row]:
    """Embeds with a one-block ViT of the default width, so that it ends in minutes; images stream the same way."""
    for count in (10_000, 100_000):
        lake = workspace.create_empty_directory()
        ingest = time_siftlake(lake, "ingest", write_small_images(workspace, count))
        embed = time_siftlake(lake, "embed", "--encoder", save_tiny_vit(workspace))
        yield Row(
            f"peak memory, {count:,} images", f"`ingest` {ingest.peak_mib:.0f} MiB, `embed` {embed.peak_mib:.0f} MiB"
        )


def save_tiny_vit(workspace: Workspace) -> Path:
    import timm
    from timm.models import save_for_hf

    from siftlake.ssl.encoders import load_encoder

    directory, shape = workspace.scratch_directory / "vit", {"img_size": 32, "depth": 1}
    if not directory.exists():
        model = timm.create_model("vit_small_patch16_224", **shape)
        model.pretrained_cfg["input_size"] = (3, 32, 32)
        save_for_hf(model, directory, model_args=shape, safe_serialization=True)
        load_encoder(str(directory), "cpu")
    return directory
