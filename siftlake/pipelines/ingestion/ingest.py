"""`ingest`: add a directory of images and videos to the lake, with the annotations that it contains."""

import math
import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import polars as pl

from siftlake import defaults
from siftlake.commands.base import PathArgument
from siftlake.commands.data import DataFrameLike, IngestOptions, SourceOptions
from siftlake.commands.definition import define_command
from siftlake.errors import EmptySourceError, SiftlakeError
from siftlake.formats.paths.listing import FileListing, escape_undecodable, get_source_directory
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot, list_datasets
from siftlake.lake.store import Lake, LakeLike
from siftlake.lake.write_access import hold_write_access
from siftlake.lake.writing import DatasetOutcome, Run, begin_run
from siftlake.media.files import resolve_location
from siftlake.media.preprocessing import PreprocessingConfig
from siftlake.pipelines.datasets.dataset_scope import create_cluster
from siftlake.pipelines.datasets.intensity_scales import rescale_samples
from siftlake.pipelines.datasets.preprocessing import Preprocessor
from siftlake.pipelines.datasets.source_listing import list_source, unpack_label_source
from siftlake.pipelines.datasets.tombstones import Tombstones
from siftlake.pipelines.datasets.write_buffer import WriteBuffer
from siftlake.pipelines.ingestion.candidate_samples import find_samples_at
from siftlake.pipelines.ingestion.dataset_name import choose_dataset_name, path_exists
from siftlake.pipelines.ingestion.images import ImageIngestor
from siftlake.pipelines.ingestion.label_sources import NO_LABELS, LabelSources, get_labels_option
from siftlake.pipelines.ingestion.preprocessing_setup import PreprocessingSetup, list_background_paths
from siftlake.pipelines.ingestion.pruning import drop_missing_files, find_missing_files
from siftlake.pipelines.ingestion.revisions import copy_resaved_vectors
from siftlake.pipelines.ingestion.source_labels import find_listed_samples, import_source_labels
from siftlake.pipelines.ingestion.videos import SamplingConfig, VideoCounts, VideoIngestor
from siftlake.pipelines.labels.annotation_import import AnnotationCounts
from siftlake.pipelines.labels.frame_labels import FrameLabelImporter, check_margin
from siftlake.pipelines.labels.label_import import CLASS_DIRECTORIES
from siftlake.pipelines.labels.label_writer import LabelCounts
from siftlake.pipelines.splits.automatic import update_splits


@dataclass(frozen=True, kw_only=True)
class IngestResult(DatasetOutcome):
    added: int = 0  # new samples: images and video frames
    already_there: int = 0  # files that were ingested before
    moved: int = 0  # of those, files at a new location
    resaved: int = 0  # of those, files with different bytes and the same pixels
    matched_by_thumbnail: int = 0  # re-saved samples from lake formats 1 to 4, which have no pixel hash
    overwritten: int = 0  # previously ingested files that now have different pixels
    rescaled: int = 0  # existing samples of more than 8 bits that were rendered again on a changed intensity scale
    missing: int = 0  # previously ingested files that are no longer in this directory
    pruned: bool = False  # whether the samples of missing files were removed
    empty_source: bool = False  # the directory has no usable image or video, so nothing was added or pruned
    rejected: int = 0  # unusable files; see the `rejects` view
    deleted: int = 0  # files that were skipped because `delete` has removed their samples
    pages_left_out: int = 0  # ignored pages of multi-page and animated files, whose first page is the sample
    bands: dict[str, int] = field(default_factory=dict)  # new samples by band choice, such as "bands 1,2,3 of 13"
    archives: int = 0  # archives and shards whose members were read
    extracted_archives: int = 0  # archives that were skipped because their files are in the directory too
    other_files: int = 0  # files that are not images, videos or annotations
    resumed: bool = False  # whether this run continued an interrupted one
    splits: dict[str, int] = field(default_factory=dict)  # sample counts of the splits that the source declares
    videos: VideoCounts | None = None  # None if the source has no videos
    labels: LabelCounts | None = None  # counts of imported class labels
    annotations: AnnotationCounts | None = None  # counts of imported boxes and masks
    unused_labels: str | None = None  # a value of `labels` that would probably label these images
    label_commands: list[list[str]] = field(default_factory=list)  # arguments of commands that may label the images
    preparation: str | None = None  # the data set's preprocessing, as command-line options


@dataclass(frozen=True)
class _IngestSource:
    """Everything that is read from the source before the run begins."""

    location: str  # a directory, a container or a single file
    directory: str  # `location`, or the parent of a single file
    listing: FileListing
    label_sources: LabelSources

    @property
    def is_directory(self) -> bool:
        return self.location == self.directory


def validate_source_options(options: SourceOptions) -> None:
    """Raise SiftlakeError for a missing `source`, or an invalid `dataset`, `fps`, `margin` or preprocessing."""
    check_source(options.source)
    background_names = [str(path) for path in list_background_paths(options)]
    PreprocessingConfig.from_options(options.crop, options.views, options.depth, background_names, options.bands)
    if options.dataset is not None and not options.dataset.strip():
        raise SiftlakeError("A data set needs a name. Pass one with --dataset, or omit the option.")
    check_fps(options.fps)
    check_margin(options.margin)


def check_source(source: PathArgument) -> str:
    """Return `source` as an absolute path or URL. Raise SiftlakeError if it does not exist or is not valid UTF-8."""
    location = resolve_location(source)
    escaped_location = escape_undecodable(location)
    if escaped_location != location:
        raise SiftlakeError(f"The name of {escaped_location} is not UTF-8. Rename it.")
    if not path_exists(location):
        raise SiftlakeError(f"{location} does not exist. Pass the directory that contains the images or videos.")
    return location


def check_fps(fps: float | None) -> None:
    if fps is not None and not (math.isfinite(fps) and 0 < fps <= defaults.MAX_FPS):
        raise SiftlakeError(f"--fps must be above 0 and at most {defaults.MAX_FPS:,}, not {fps:g}.")


@define_command(IngestOptions, validate_source_options)
def ingest(lake: LakeLike, options: IngestOptions) -> IngestResult:
    """Add the images and video frames under `source` that the data set lacks, and import the annotations there.

    Zip and tar archives, WebDataset shards and Parquet files with images are read like directories, and their images
    are stored in the lake.

    `labels` is "folders", a label table, an annotation file or directory, or "none". Videos are sampled at `fps`;
    with `skip_idle`, only where the scene has changed. Originals stay where they are, and `copy` also stores them in
    the lake. `prune` removes the samples whose file is no longer in the directory; they are restored, with their
    labels, if the file returns. An empty `source` adds and prunes nothing. `synthetic` marks the new samples as
    renders, which never enter val or test. Files that `delete` has removed are skipped, unless `restore_deleted`.

    `bands`, `crop`, `views`, `depth` and `background` set a new data set's preprocessing, which later ingests repeat.
    Frames of hand-washing videos are excluded within `margin` seconds of a label change, and, unless `keep_disputed`,
    where annotators disagree. `ray` is the address of a cluster on which to read the files.
    """
    lake = Lake.open(lake, allow_missing=True)
    with hold_write_access(lake, options.progress):  # already now, because a deletion clears the unpacked archives
        return _list_and_ingest(lake, options)


def _list_and_ingest(lake: Lake, options: IngestOptions) -> IngestResult:
    location = resolve_location(options.source)
    if location == lake.address:
        raise SiftlakeError(f"{location} is the lake itself. Pass the directory of the images, or another --lake.")
    setup = PreprocessingSetup.from_options(options)
    options.progress("Listing files", 0, 0)
    listing = list_source(lake, location, options.progress)
    directory = location if location in listing.unpacked_origins.values() else get_source_directory(location)
    runs = read_runs(lake)
    dataset = options.dataset or choose_dataset_name(lake, runs, location, directory, listing)
    if not _has_media(listing) and location == directory and not listing.unreadable:
        if dataset not in list_datasets(runs):
            raise EmptySourceError(
                f"No images or videos were found at {directory}. Pass a directory that contains some."
            )
        return _report_empty_source(Snapshot(lake, runs, dataset), dataset, directory, listing)
    if setup.config == PreprocessingConfig():
        setup = PreprocessingSetup.from_lake(lake, runs, dataset)
    background_depths = [background.depth for background in setup.backgrounds]
    preprocessor = Preprocessor.from_listing(lake, setup.config, listing, background_depths)
    label_options = replace(options, labels=_locate_labels(lake, directory, listing, options))
    label_sources = LabelSources.from_listing(directory, listing, label_options)
    source = _IngestSource(location, directory, listing, label_sources)
    _check_source_contents(source, setup.config, options)
    settings = _build_settings(source, setup.config, options)
    with begin_run(lake, "ingest", dataset, settings, ("samples",), options.progress, resumable=True) as run:
        setup.store(run)
        return run.finish(_ingest_source(run, dataset, source, preprocessor, options))


def _locate_labels(
    lake: Lake, directory: str, listing: FileListing, options: IngestOptions
) -> PathArgument | DataFrameLike | None:
    """Return `options.labels`, with a path into an archive replaced by that of the unpacked file."""
    if not isinstance(options.labels, str | os.PathLike) or options.labels in (CLASS_DIRECTORIES, NO_LABELS):
        return options.labels
    location = resolve_location(options.labels)
    if listing.unpacked_root and not path_exists(location):
        for member_path in (location.removeprefix(f"{directory}/"), os.fspath(options.labels)):
            if not os.path.isabs(member_path) and (listing.unpacked_root / member_path).exists():
                return listing.unpacked_root / member_path
    return unpack_label_source(lake, options.labels, options.progress)


def _has_media(listing: FileListing) -> bool:
    return not (listing.files.is_empty() and listing.videos.is_empty())


def _report_empty_source(snapshot: Snapshot, dataset: str, directory: str, listing: FileListing) -> IngestResult:
    """Count the missing files without pruning them, because an unmounted disk is also an empty directory."""
    images, videos = find_missing_files(snapshot, directory, listing, include_overwritten=False)
    missing_count = len(images) + len(videos)
    return IngestResult(dataset=dataset, empty_source=True, missing=missing_count, other_files=listing.other_file_count)


def _check_source_contents(source: _IngestSource, preprocessing: PreprocessingConfig, options: IngestOptions) -> None:
    if not _has_media(source.listing):
        failures = (f"{uri}: {reason}" for uri, reason in source.listing.unreadable.items())
        detail = next(failures, "Pass a directory that contains some")
        raise SiftlakeError(f"No images or videos were found at {source.location}. {detail}.")
    annotations = source.label_sources.annotations
    if preprocessing and source.label_sources.has_geometry:
        raise SiftlakeError(
            f"The source has boxes or masks in the coordinates of the original images, which {preprocessing} would "
            "change. Pass --labels none, or ingest without preprocessing."
        )
    FrameLabelImporter(options.margin, options.keep_disputed).check_options_apply(annotations)


def _build_settings(
    source: _IngestSource, preprocessing: PreprocessingConfig, options: IngestOptions
) -> dict[str, object]:
    labels_input = source.label_sources.labels_input
    return {
        "source": source.location,
        "domain": options.domain,
        "column": options.column,
        "task": options.task,
        "separator": options.separator,
        "blank_is_empty": options.blank_is_empty,
        "label_set": options.label_set,
        "labels": labels_input.location if labels_input else options.labels,
        "fps": options.fps,
        "skip_idle": options.skip_idle,
        "copy": options.copy,
        "prune": options.prune,
        "synthetic": options.synthetic,
        "preparation": vars(preprocessing),
        "margin": options.margin,
        "keep_disputed": options.keep_disputed,
    }


def _ingest_source(
    run: Run, dataset: str, source: _IngestSource, preprocessor: Preprocessor, options: IngestOptions
) -> IngestResult:
    listing = source.listing
    write_buffer = WriteBuffer(run, options.domain or _get_latest_domain(run), options.synthetic)
    cluster = create_cluster(options.ray, run.lake, source.location, *list(listing.unpacked_origins)[:1])
    tombstones = Tombstones.load(run, options.restore_deleted)
    images = ImageIngestor(run, source.directory, write_buffer, options.copy, preprocessor, cluster, tombstones)
    located_ids = find_samples_at(run.get_snapshot(), pl.concat([listing.files, listing.videos]))
    images.ingest_files(listing.files, located_ids, options.progress)
    has_sampling_option = options.fps or options.skip_idle
    sampling = SamplingConfig(options.fps or defaults.FPS, options.skip_idle) if has_sampling_option else None
    videos = VideoIngestor(
        run, source.directory, write_buffer, options.copy, preprocessor, cluster, tombstones, sampling
    )
    videos.ingest_files(listing.videos, options.progress)
    tombstones.write_lifted(run)
    deleted_count = images.deleted_count + videos.deleted_count

    media_rejects = {listing.get_source_uri(uri): reason for uri, reason in (images.rejects | videos.rejects).items()}
    samples = find_listed_samples(run, listing, located_ids)
    if samples.is_empty() and not (source.is_directory and dataset in list_datasets(run.history)):
        if deleted_count:
            _delete_unpacked_files(listing)
            raise EmptySourceError(
                f"`delete` has removed the usable files of this source ({deleted_count:,}), so nothing was added. "
                "Pass --restore-deleted to add them again."
            )
        uri, reason = next(iter(media_rejects.items()), (source.location, "its frames were pruned"))
        raise SiftlakeError(f"No file at {source.location} is a usable image or video. {uri}: {reason}.")
    rejects = listing.unreadable | media_rejects | source.label_sources.bad_files
    _update_rejects(run, source.location, rejects)
    should_prune = options.prune and not samples.is_empty()
    missing_count = _count_and_prune_missing(run, source, should_prune) if source.is_directory else 0
    copy_resaved_vectors(run)
    rescaled_count = rescale_samples(run, preprocessor, write_buffer, options.progress)
    imported = import_source_labels(run, samples, source.label_sources, options)

    is_unlabelled = run.written_row_counts["samples"] > 0 and options.labels is None and not imported.has_labels
    label_commands = source.label_sources.suggest_commands(source.location, listing) if is_unlabelled else []
    if deleted_count:
        _delete_unpacked_files(listing)
    new_file_count = run.written_row_counts["samples"] - videos.counts.frames + videos.counts.new
    return IngestResult(
        dataset=dataset,
        added=run.written_row_counts["samples"],
        already_there=max(
            0, len(listing.files) + len(listing.videos) - len(media_rejects) - new_file_count - deleted_count
        ),
        deleted=deleted_count,
        rejected=len(rejects),
        moved=images.moved_count + videos.counts.moved,
        overwritten=len(images.overwritten_ids) + videos.counts.overwritten,
        resaved=images.resaved_count + videos.counts.resaved,
        matched_by_thumbnail=images.thumbnail_match_count,
        rescaled=rescaled_count,
        missing=missing_count,
        pruned=should_prune,
        empty_source=samples.is_empty(),
        pages_left_out=images.ignored_page_count,
        bands=dict(images.band_choices),
        archives=len(listing.unpacked_origins),
        extracted_archives=listing.extracted_archive_count,
        other_files=listing.other_file_count,
        resumed=run.resumed,
        splits=imported.declared_splits,
        videos=videos.counts if len(listing.videos) else None,
        labels=imported.labels,
        annotations=imported.annotations,
        unused_labels=get_labels_option(label_commands),
        label_commands=label_commands,
        preparation=str(preprocessor.steps) if preprocessor.steps != PreprocessingConfig() else None,
        split_notes=update_splits(run, options.label_set),
    )


def _delete_unpacked_files(listing: FileListing) -> None:
    """Delete the cached members of the source's archives, because some of them belong to deleted samples."""
    if listing.unpacked_root:
        shutil.rmtree(listing.unpacked_root, ignore_errors=True)


def _get_latest_domain(run: Run) -> str | None:
    query = "SELECT arg_max(domain, seq) FROM _samples WHERE domain IS NOT NULL AND _in_scope(dataset)"
    domain: str | None = run.get_snapshot().query_value(query)
    return domain


def _count_and_prune_missing(run: Run, source: _IngestSource, should_prune: bool) -> int:
    snapshot = run.get_snapshot()
    images, videos = find_missing_files(snapshot, source.directory, source.listing, include_overwritten=should_prune)
    if should_prune:
        drop_missing_files(run, images, videos)
    return len(images) + len(videos)


def _update_rejects(run: Run, location: str, rejects: dict[str, str | None]) -> None:
    """Record `rejects` (uri to reason), and clear the other rejects under `location`, which were fixed or deleted."""
    recorded_rejects = dict(run.get_snapshot().query_frame("SELECT uri, reason FROM rejects").iter_rows())
    cleared_rejects = {uri: None for uri in recorded_rejects if Path(uri).is_relative_to(location)}
    changes = [
        (uri, reason) for uri, reason in (cleared_rejects | rejects).items() if recorded_rejects.get(uri) != reason
    ]
    rows = pl.DataFrame(changes, schema={"uri": pl.String, "reason": pl.String}, orient="row")
    run.write("rejects", rows.with_columns(dataset=pl.lit(run.record.dataset)))
