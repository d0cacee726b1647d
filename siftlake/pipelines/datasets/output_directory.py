"""A command's output directory outside the lake. It is written atomically, and never overwrites files."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from siftlake.errors import InvalidImageError, SiftlakeError, get_first_line


def require_empty_directory(directory: str | PathLike[str]) -> Path:
    """Return the absolute path of `directory`. Raise SiftlakeError unless it is empty or does not exist."""
    path = Path(directory).expanduser().resolve()
    if path.is_file() or any(path.glob("*")):
        raise SiftlakeError(
            f"{path} already contains files, and Siftlake never overwrites. Pass a new or empty directory."
        )
    return path


@contextmanager
def write_directory_atomically(target: Path) -> Iterator[Path]:
    """Yield a hidden staging directory whose entries are moved into `target` if the block succeeds."""
    staging_directory = target / f".{uuid.uuid4().hex}.part"
    cleanup_directory = staging_directory if target.exists() else target
    try:
        staging_directory.mkdir(parents=True)
        yield staging_directory
        for entry in staging_directory.iterdir():
            entry.rename(target / entry.name)
        cleanup_directory = staging_directory
    except (OSError, ValueError, InvalidImageError) as error:
        cause = getattr(error, "strerror", None) or get_first_line(error)
        raise SiftlakeError(f"Could not write to {target}: {cause}. Nothing was left there.") from error
    finally:
        shutil.rmtree(cleanup_directory, ignore_errors=True)
