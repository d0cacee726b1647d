"""An OSError during training is reported as the lake's only if it comes from writing there."""

import errno

import pytest

from siftlake import SiftlakeError
from siftlake.lake.store import Lake
from siftlake.lake.writing import begin_run
from siftlake.pipelines.datasets.checkpoint_directory import open_checkpoint_directory


@pytest.mark.parametrize(
    ("build_error", "message"),
    [
        (lambda _: OSError("libcudnn.so: cannot open shared object file"), "^`train` failed: libcudnn.so"),
        (lambda _: OSError(errno.EMFILE, "Too many open files"), "^`train` failed: .*Too many open files"),
        (lambda _: OSError(errno.ENOSPC, "No space left on device", "/cache/a.bin"), "^`train` failed: .*/cache/a.bin"),
        (lambda _: OSError(errno.ENOSPC, "No space left on device"), "^Could not write to the lake .* disk is full"),
        (lambda directory: OSError(errno.EACCES, "Denied", str(directory / "a")), "^Could not write to the lake"),
    ],
)
def test_os_error_message_names_the_cause(small_lake, build_error, message):
    with (
        pytest.raises(SiftlakeError, match=message),
        begin_run(Lake.open(small_lake), "train", "photos", {}, ()) as run,
        open_checkpoint_directory(run) as directory,
    ):
        raise build_error(directory)
