"""Local mirrors of annotation files, in the layout of their source, because the readers need one local directory."""

import filecmp
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import polars as pl

from siftlake import s3
from siftlake.formats.codecs.masks.discovery import find_masks
from siftlake.formats.paths.listing import FileListing
from siftlake.media.files import resolve_location
from siftlake.parallel import map_in_threads

CONCURRENT_DOWNLOADS = 16


def fetch_local_copy(location: str | PathLike[str]) -> Path:
    """Return a local path for the file or directory at `location`, updating its mirror first if it is on S3."""
    url = resolve_location(location)
    if not s3.is_url(url):
        return Path(url)
    mirror_root = s3.get_mirror_path(url)
    single_object = s3.get_object_info(url)
    current_paths = _download_objects([single_object] if single_object else s3.list_objects(f"{url}/"))
    for stale_path in filter(Path.is_file, {mirror_root, *mirror_root.rglob("*")} - current_paths):
        stale_path.unlink()  # its object has been deleted
    return mirror_root


@contextmanager
def stage_annotation_files(directory: str, listing: FileListing) -> Iterator[Path]:
    """Yield a local directory with the documents and masks of `directory`; images on S3 are not downloaded.

    If the source has unpacked containers, it is their directory tree, into which the other files are copied.
    Inside the context, the origins in `listing` refer to the local directory.
    """
    if not (s3.is_url(directory) or listing.unpacked_root):
        yield Path(directory)
        return
    local_root = listing.unpacked_root or s3.get_mirror_path(directory)
    masks = listing.files.filter(pl.col("path").is_in(list(find_masks(listing.files, None))))
    required_uris = {f"{directory}/{name}" for name in listing.documents} | set(masks["origin"])
    required_objects = [info for info in listing.objects if info.url in required_uris]
    outcomes = map_in_threads(_try_sync_object, required_objects, max_threads=CONCURRENT_DOWNLOADS)
    archived = {info.url: reason for info, reason in zip(required_objects, outcomes, strict=True) if reason}
    listing.unreadable |= archived
    listing.documents = [name for name in listing.documents if f"{directory}/{name}" not in archived]
    listing.files = listing.files.filter(~pl.col("origin").is_in(list(archived)))
    if listing.unpacked_root:
        _copy_loose_files(required_uris, directory, local_root)
    origin = pl.col("origin")
    is_loose = ~origin.str.starts_with(f"{local_root}/")
    local_origin = pl.when(is_loose).then(str(local_root) + origin.str.strip_prefix(directory)).otherwise(origin)
    origins = listing.files.select(local_origin.alias("origin"), source_origin=origin)
    listing.files = listing.files.with_columns(origins["origin"])
    yield local_root
    source_origin = origin.replace_strict(origins["origin"], origins["source_origin"], return_dtype=pl.String)
    listing.files = listing.files.with_columns(source_origin)


def _copy_loose_files(uris: Iterable[str], directory: str, root: Path) -> None:
    """Copy those of `uris` that are files under `directory`, and not members of a container, to `root`."""
    for uri in uris:
        if uri.startswith(f"{directory}/") and not uri.startswith(f"{root}/"):
            source = s3.get_mirror_path(uri) if s3.is_url(uri) else Path(uri)
            target = root / uri.removeprefix(f"{directory}/")
            if source.is_file() and not (target.is_file() and filecmp.cmp(source, target)):
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)
                shutil.copy2(source, target)


def _try_sync_object(info: s3.ObjectInfo) -> str | None:
    """Download the object, or return the reason if it is archived."""
    try:
        s3.sync_object(info)
    except s3.ArchivedObjectError as error:
        return f"cannot be read: {error.strerror}"
    return None


def _download_objects(objects: Iterable[s3.ObjectInfo]) -> set[Path]:
    return set(map_in_threads(s3.sync_object, objects, max_threads=CONCURRENT_DOWNLOADS))
