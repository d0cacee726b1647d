"""The working directory of a training run, for decoded images and checkpoints, and checks of training options."""

import errno
import hashlib
import math
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from siftlake.devices import check_device_name
from siftlake.errors import SiftlakeError, check_minimum, get_first_line
from siftlake.lake.writing import Run

MAX_IDLE_SECONDS = 7 * 24 * 3600  # an unused checkpoint directory is deleted after this time
MAX_IMAGE_SIZE = 8192


def check_training_options(
    minutes: float | None, epochs: int | None, size: int | None, batch: int | None, device: str, devices: int
) -> None:
    """Raise SiftlakeError if one of the options that the training commands share is out of range."""
    if minutes is not None and not 0 <= minutes < math.inf:
        raise SiftlakeError(f"--minutes must be a finite number of at least 0, not {minutes}.")
    if size is not None and size > MAX_IMAGE_SIZE:
        raise SiftlakeError(f"--size must be at most {MAX_IMAGE_SIZE}, not {size}.")
    minimums = ("--epochs", epochs, 1), ("--size", size, 32), ("--batch", batch, 2), ("--devices", devices, 1)
    for option, value, minimum in minimums:
        if value is not None:
            check_minimum(option, value, minimum)
    check_device_name(device)


@contextmanager
def open_checkpoint_directory(run: Run, *inputs: object) -> Iterator[Path]:
    """Yield a directory that is deleted only if the block succeeds.

    A later run with the same settings and `inputs` gets the same directory, and so can resume from its checkpoints.
    """
    record = run.record
    key = repr((record.verb, record.dataset, record.settings, record.seed, record.inputs["siftlake"], inputs))
    directory = run.lake.root / "cache" / "fits" / hashlib.sha256(key.encode()).hexdigest()[:16]
    with run.lake.translate_errors("write to"):
        directory.mkdir(parents=True, exist_ok=True)
        directory.touch()
        for sibling in directory.parent.iterdir():
            if time.time() - sibling.stat().st_mtime > MAX_IDLE_SECONDS:
                shutil.rmtree(sibling, ignore_errors=True)
        for partial_file in directory.glob(".*.part"):
            partial_file.unlink()
    try:
        yield directory
    except OSError as error:
        if not _is_write_error(error, directory):
            raise SiftlakeError(f"`{record.verb}` failed: {get_first_line(error)}.") from error
        with run.lake.translate_errors("write to"):
            raise
    shutil.rmtree(directory, ignore_errors=True)


def _is_write_error(error: OSError, directory: Path) -> bool:
    """Return whether `error` comes from writing in `directory`. A failed `write` has only an errno to decide by."""
    if error.filename is None:
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return Path(str(error.filename)).is_relative_to(directory)
