"""Listing of a source with the members of its archives and shards, which are unpacked into the lake's cache."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from siftlake import s3
from siftlake.commands.base import PathArgument
from siftlake.errors import SiftlakeError
from siftlake.formats.annotation_file import CVAT_ARCHIVE_MEMBER
from siftlake.formats.containers.archives import iterate_archive_members
from siftlake.formats.containers.members import ContainerError
from siftlake.formats.containers.naming import is_archive_name
from siftlake.formats.containers.source_tree import SourceTree
from siftlake.formats.containers.unpacking import open_container
from siftlake.formats.paths.listing import FileListing, get_suffix, list_files
from siftlake.lake.store import MARKER_FILE_NAME, Lake
from siftlake.media.files import resolve_location
from siftlake.progress import Progress

# Hidden, so that a lake inside its own source is skipped even before it has a marker file.
CACHE_DIRECTORY = "cache/.unpacked"


def list_source(lake: Lake, location: str, progress: Progress) -> FileListing:
    """List the directory, container or single file at `location`. Unpacked containers are kept for the next call."""
    return _list_with_members(lake.root / CACHE_DIRECTORY, location, progress)


@contextmanager
def list_source_temporarily(location: str, progress: Progress) -> Iterator[FileListing]:
    """Like `list_source`, but the unpacked files are in a temporary directory, and exist only inside the context."""
    with TemporaryDirectory(prefix="siftlake-") as directory:
        yield _list_with_members(Path(directory), location, progress)


def unpack_label_source(lake: Lake, path: PathArgument, progress: Progress) -> PathArgument:
    """Return the unpacked form of `path` if it is an archive or a file inside one, such as `set.zip/labels.csv`.

    Any other `path`, and a CVAT zip, is returned unchanged. An archive with a single document stands for that file.
    """
    archive, member_path = _split_archive_path(resolve_location(path))
    if not archive or (not member_path and _is_cvat_zip(archive)):
        return path
    listing = list_source(lake, archive, progress)
    if reason := listing.unreadable.get(archive):
        raise SiftlakeError(f"{archive} cannot be used: {reason}.")
    if not member_path and len(listing.documents) == 1 and listing.files.is_empty():
        return Path(str(listing.unpacked_root), listing.documents[0])
    unpacked_path = Path(next(iter(listing.unpacked_origins)), member_path)
    if not unpacked_path.exists():
        raise SiftlakeError(f"{archive} has no annotation file or directory {member_path!r}.")
    return unpacked_path


def _split_archive_path(location: str) -> tuple[str, str]:
    """Return the archive file that is or contains `location`, and the path inside it; or two empty strings."""
    parts = location.split("/")
    for depth in range(1, len(parts) + 1):
        path = "/".join(parts[:depth])
        if is_archive_name(path) and (s3.get_object_info(path) if s3.is_url(path) else Path(path).is_file()):
            return path, "/".join(parts[depth:])
    return "", ""


def _is_cvat_zip(archive: str) -> bool:
    if get_suffix(archive) != "zip":
        return False
    with suppress(ContainerError), open_container(archive) as file:
        return any(member.name == CVAT_ARCHIVE_MEMBER for member in iterate_archive_members(file, math.inf))
    return False


def _list_with_members(cache_directory: Path, location: str, progress: Progress) -> FileListing:
    listing = list_files(location, MARKER_FILE_NAME)
    SourceTree(cache_directory, location, progress).add_members(listing, MARKER_FILE_NAME)
    return listing
