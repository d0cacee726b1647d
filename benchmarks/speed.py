"""The main job and its parts, from the command line, compared with the peers."""

from collections.abc import Callable, Iterator
from statistics import median

import polars as pl
from PIL import Image

from benchmarks.harness import CommandTiming, Row, Workspace, format_comparison, time_module, time_siftlake
from siftlake import defaults
from siftlake.ssl.encoders import load_encoder


def get_median_seconds(command: Callable[[], CommandTiming], repetitions: int = 5) -> float:
    return median(command().seconds for _ in range(repetitions))


def measure_main_job(workspace: Workspace) -> Iterator[Row]:
    load_encoder(defaults.ENCODER, "cpu")  # both sides start with the weights on disk
    flowers, lake, embed_lake = (
        workspace.data_directory / "flowers",
        workspace.create_empty_directory(),
        workspace.create_empty_directory(),
    )
    files = sorted(path.relative_to(flowers) for path in flowers.glob("*/*.jpg"))
    labels = workspace.scratch_directory / "flowers.csv"
    pl.DataFrame({"file": map(str, files), "label": (file.parent.name for file in files)}).sample(
        fraction=0.9, seed=0
    ).write_csv(labels)
    time_siftlake(embed_lake, "ingest", flowers)
    embed = time_siftlake(embed_lake, "embed")
    peers = time_module("benchmarks.peers", "chain", flowers)
    job = ("run", flowers, "--labels", labels)
    yield format_comparison(
        f"`embed`, {len(files):,} photos, {embed.output['precision']}",
        embed.seconds,
        "fp32 PyTorch",
        peers.output["embed_seconds"],
    )
    yield format_comparison(
        f"`run`, {len(files):,} photos", time_siftlake(lake, *job).seconds, "peers chained", peers.seconds
    )
    yield Row("`run` again, nothing new", f"{get_median_seconds(lambda: time_siftlake(lake, *job)):.2f} s")
    query = "SELECT label, count(*) FROM samples JOIN labels ON id = sample_id GROUP BY label"
    yield Row("`sql`, a join", f"{get_median_seconds(lambda: time_siftlake(lake, 'sql', query)):.2f} s")
    yield Row(
        "`search` by image", f"{get_median_seconds(lambda: time_siftlake(lake, 'search', flowers / files[0])):.2f} s"
    )
    yield Row("`--help`", f"{get_median_seconds(lambda: time_module('siftlake', '--help')):.2f} s")


def measure_ingest(workspace: Workspace) -> Iterator[Row]:
    large = workspace.scratch_directory / "large"
    large.mkdir()
    for index, file in enumerate(sorted((workspace.data_directory / "flowers").glob("*/*.jpg"))[:300]):
        Image.open(file).resize((3000, 2000), Image.Resampling.BICUBIC).save(large / f"{index}.jpg", quality=90)
    for name, directory in {
        "3,670 photos of 256 px": workspace.data_directory / "flowers",
        "300 photos enlarged to 6 megapixels": large,
        "10,000 photos of 32 px": workspace.data_directory / "cifar10n/images",
        "2,364 sonar PNGs": workspace.data_directory / "sonar",
    }.items():
        seconds = get_median_seconds(
            lambda directory=directory: time_siftlake(workspace.create_empty_directory(), "ingest", directory), 3
        )
        yield format_comparison(
            f"`ingest`, {name}",
            seconds,
            "CleanVision",
            time_module("benchmarks.peers", "cleanvision", directory).seconds,
        )
