"""Lists the images, videos and annotation files under a directory."""

import os
import re
import unicodedata
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

import polars as pl

from siftlake import s3
from siftlake.media.image import detect_image_format

IMAGE_SUFFIXES = {
    "jpg", "jpeg", "jpe", "jfif", "mpo", "png", "tif", "tiff", "webp", "bmp", "gif", "avif", "heic", "heif", "hif",
    "pgm", "ppm", "pbm", "pnm", "jp2",
}  # fmt: skip
VIDEO_SUFFIXES = {
    "mp4", "m4v", "mov", "qt", "3gp", "3g2", "f4v", "mkv", "webm", "avi", "flv", "wmv", "asf", "mxf", "ogv", "dv",
    "ivf", "y4m", "ts", "mts", "m2ts", "m2t", "mpg", "mpeg", "mpe", "vob", "dav",
    "h264", "264", "avc", "h265", "265", "hevc", "m1v", "m2v", "mjpeg", "mjpg",
}  # fmt: skip
AMBIGUOUS_VIDEO_SUFFIXES = {"ts", "mts", "264", "265"}  # TypeScript files and numbered logs have them too
MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
DOCUMENT_SUFFIXES = {
    "json",
    "jsonl",
    "ndjson",
    "xml",
    "txt",
    "yaml",
    "yml",
    "names",
    "labels",
    "csv",
    "tsv",
    "xlsx",
    "parquet",
}
CONTAINER_SUFFIXES = {
    "zip",
    "tar",
    "gz",
    "tgz",
    "bz2",
    "tbz",
    "tbz2",
    "xz",
    "txz",
    "zst",
    "7z",
    "rar",
    "parquet",
    "arrow",
}
SUFFIXES_BY_FORMAT = {
    "JPEG": ".jpg",
    "TIFF": ".tif",
    "JPEG2000": ".jp2",
    "HEIF": ".heic",
}  # otherwise the format's name
SYSTEM_DIRECTORY_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
# A spelling in a directory name or an annotation file -> the split.
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "excluded": "excluded",
}
SIGNATURE_BYTES = 32  # enough to recognise an image format
# The path relative to the source, the absolute path or URL, the size, and a number that changes with the content.
FILE_COLUMNS = {"path": pl.String, "origin": pl.String, "bytes": pl.Int64, "stamp": pl.Int64}

type FileRow = tuple[str, str, int, int]  # the values of FILE_COLUMNS


@dataclass
class FileListing:
    """The contents of a source."""

    files: pl.DataFrame = field(default_factory=pl.DataFrame)  # images: FILE_COLUMNS, sorted by path
    videos: pl.DataFrame = field(default_factory=pl.DataFrame)  # FILE_COLUMNS, sorted by path
    documents: list[str] = field(default_factory=list)  # relative paths of the files that may contain annotations
    unreadable: dict[str, str] = field(default_factory=dict)  # URI -> reason
    other_file_count: int = 0  # number of files that are neither images nor videos
    objects: list[s3.ObjectInfo] = field(default_factory=list)  # every object of a source on S3
    containers: list[FileRow] = field(default_factory=list)  # the other files with one of CONTAINER_SUFFIXES
    # `containers.source_tree` sets the rest when it adds the members of the containers.
    unpacked_root: Path | None = None  # a member's `origin` is its `path` under this directory
    unpacked_origins: dict[str, str] = field(default_factory=dict)  # a container's directory there -> its own origin
    member_table: Path | None = None  # the labels and metadata that the shards give their images
    extracted_archive_count: int = 0  # archives that were skipped because their files are in the source too

    def get_source_uri(self, origin: str) -> str:
        """Return `origin`, or for an unpacked member, its container's origin followed by its name."""
        for directory in map(str, Path(origin).parents) if self.unpacked_origins else ():
            if directory in self.unpacked_origins:
                return self.unpacked_origins[directory] + origin.removeprefix(directory)
        return origin

    def list_unreadable_locations(self) -> list[str]:
        """Return the unreadable files and directories, including those of the damaged containers' members."""
        directories = (directory for directory, uri in self.unpacked_origins.items() if uri in self.unreadable)
        return [*self.unreadable, *directories]


def list_files(source: str | Path, lake_marker: str) -> FileListing:
    """List `source`, which is a directory or a single file, either local or on S3.

    Hidden files, system directories and any directory that contains a file called `lake_marker` are skipped.
    """
    listing = FileListing()
    list_media = _list_s3_media if s3.is_url(source) else _list_local_media
    rows = list_media(str(source), lake_marker, listing)
    batches = [pl.DataFrame(list(batch), schema=FILE_COLUMNS, orient="row") for batch in batched(rows, 8192)]
    media = pl.concat([pl.DataFrame(schema=FILE_COLUMNS), *batches]).sort("path")
    is_video = pl.col("path").str.extract(r"\.(\w+)$").str.to_lowercase().is_in(VIDEO_SUFFIXES).fill_null(False)
    listing.files = media.filter(~is_video)
    listing.videos = media.filter(is_video)
    listing.documents.sort()
    listing.containers.sort()
    return listing


def is_image_name(name: str) -> bool:
    """Return whether `name` has the extension of an image format."""
    return name.rpartition(".")[2].lower() in IMAGE_SUFFIXES and "." in name


def get_suffix(name: str) -> str:
    """Return the text after the last dot of `name`, in lower case."""
    return name.rpartition(".")[2].lower()


def is_hidden_path(path: str) -> bool:
    """Return whether the relative `path` is empty, or is or lies in a hidden or system directory or file."""
    return any(part[:1] in ("", ".") or part in SYSTEM_DIRECTORY_NAMES for part in path.split("/"))


def detect_image_suffix(head: bytes) -> str | None:
    """Return the usual suffix for an image file that starts with the SIGNATURE_BYTES `head`, or None if it is none.

    Plain text can start with a signature too, such as the `BM` of a bitmap.
    """
    name = None if _is_text(head) else detect_image_format(head)
    return name and SUFFIXES_BY_FORMAT.get(name, f".{name.lower()}")


def escape_undecodable(name: str) -> str:
    """Return a file name with each byte that is not valid UTF-8 written as a backslash escape."""
    return os.fsencode(name).decode(errors="backslashreplace")


def get_source_directory(source: str) -> str:
    """Return `source` if it is a directory, and otherwise its parent."""
    is_file = s3.get_object_info(source) if s3.is_url(source) else not os.path.isdir(source)
    return os.path.dirname(source) if is_file else source


def _list_s3_media(source: str, lake_marker: str, listing: FileListing) -> Iterator[FileRow]:
    """Yield a row for each image or video, and record the other objects in `listing`."""
    directory = get_source_directory(source)
    objects = s3.list_objects(f"{source}/") if directory == source else filter(None, [s3.get_object_info(source)])
    listing.objects = list(objects)
    marker_urls = (info.url for info in listing.objects if info.url.endswith(f"/{lake_marker}"))
    lake_prefixes = tuple(url.removesuffix(lake_marker) for url in marker_urls)
    for url, size, version in listing.objects:
        path = url[len(directory) + 1 :]
        if is_hidden_path(path) or url.startswith(lake_prefixes):
            continue
        suffix = get_suffix(url)
        if suffix in CONTAINER_SUFFIXES:
            listing.containers.append((unicodedata.normalize("NFC", path), url, size, version))
        elif suffix not in DOCUMENT_SUFFIXES and _is_media(url, suffix, _read_s3_head):
            yield unicodedata.normalize("NFC", path), url, size, version
            continue
        listing.other_file_count += 1
        if suffix in DOCUMENT_SUFFIXES:
            listing.documents.append(path)


def _list_local_media(source: str, lake_marker: str, listing: FileListing) -> Iterator[FileRow]:
    """Yield a row for each image or video, and record the other files in `listing`."""
    root = Path(source)
    entries = _walk_directory(root, lake_marker, listing) if os.path.isdir(source) else _scan_single_file(root)
    for entry, path in entries:
        suffix = get_suffix(entry.name)
        if _is_media(entry.path, suffix, _read_local_head):
            if row := _stat_media_file(entry, path, listing):
                yield row
            continue
        listing.other_file_count += 1
        if suffix in CONTAINER_SUFFIXES and entry.is_file() and (row := _stat_media_file(entry, path, listing)):
            listing.containers.append(row)
        is_document = suffix in DOCUMENT_SUFFIXES and entry.is_file()
        if is_document and escape_undecodable(path) == path and os.access(entry, os.R_OK):
            listing.documents.append(path)


def _scan_single_file(path: Path) -> list[tuple[os.DirEntry[str], str]]:
    with os.scandir(path.parent) as entries:
        return [(entry, entry.name) for entry in entries if entry.name == path.name]


def _walk_directory(root: Path, lake_marker: str, listing: FileListing) -> Iterator[tuple[os.DirEntry[str], str]]:
    """Yield each file with its relative path.

    Each directory is visited once. Symbolic links are followed last, so a directory's real name is preferred.
    """
    pending = deque([(str(root), "")])
    visited = {str(parent) for parent in root.parents}
    while pending:
        directory, prefix = pending.pop()
        real_path = os.path.realpath(directory)
        if real_path in visited or os.path.exists(os.path.join(directory, lake_marker)):
            continue
        visited.add(real_path)
        try:
            with os.scandir(directory) as entries:
                for entry in entries:
                    if entry.name.startswith(".") or entry.name in SYSTEM_DIRECTORY_NAMES:
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        pending.append((entry.path, f"{prefix}{entry.name}/"))
                    elif entry.is_symlink() and os.path.isdir(entry.path):
                        pending.appendleft((entry.path, f"{prefix}{entry.name}/"))
                    else:
                        yield entry, prefix + entry.name
        except OSError as error:
            listing.unreadable[escape_undecodable(directory)] = f"cannot be read: {error.strerror}"


def _stat_media_file(entry: os.DirEntry[str], path: str, listing: FileListing) -> FileRow | None:
    """Return the file's row, or record in `listing` why the file is unreadable and return None."""
    try:
        entry.path.encode()
        stat = entry.stat()
        if entry.is_file():
            stamp = hash((stat.st_mtime_ns, stat.st_ctime_ns))  # changes on any edit, even one that restores mtime
            return unicodedata.normalize("NFC", path), entry.path, stat.st_size, stamp
        reason = "not a regular file"
    except UnicodeEncodeError:
        reason = "the name is not UTF-8; rename the file"
    except OSError as error:
        reason = f"cannot be read: {error.strerror}"
    listing.unreadable[escape_undecodable(entry.path)] = reason
    return None


def _is_media(location: str, suffix: str, read_head: Callable[[str], bytes]) -> bool:
    if suffix in AMBIGUOUS_VIDEO_SUFFIXES:
        return not _is_text(read_head(location))
    return suffix in MEDIA_SUFFIXES or bool(detect_image_suffix(read_head(location)))


def _read_local_head(path: str) -> bytes:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        return file.read(SIGNATURE_BYTES)


def _read_s3_head(url: str) -> bytes:
    try:
        return s3.open_object(url, SIGNATURE_BYTES).read(SIGNATURE_BYTES)
    except s3.ArchivedObjectError:
        return b""


def _is_text(head: bytes) -> bool:
    """Binary formats have control characters or invalid UTF-8 early on. The last character may be cut."""
    return not re.search("[\0-\x08\x0e-\x1f\ufffd]", head.decode(errors="replace").rstrip("\ufffd"))
