"""Training on several devices.

Lightning starts one process per device by running the current program again. That program must be this module and not
the caller's, which has locked the lake.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from siftlake.engine.devices import DeviceConfig
from siftlake.engine.trainable_module import Schedule, TrainableModule
from siftlake.engine.training_loop import TrainingLoop
from siftlake.errors import SiftlakeError
from siftlake.parallel import get_core_count
from siftlake.progress import Progress

PROGRESS_PREFIX = "siftlake-progress "  # of the lines on which rank 0 prints the completed percentage


def fit_in_processes(
    module: TrainableModule,
    schedule: Schedule,
    device_config: DeviceConfig,
    checkpoint_path: Path,
    progress_label: str,
    progress: Progress,
) -> None:
    """Train a copy of `module` in one subprocess per device, and leave the final state in `checkpoint_path`.

    If the calling process dies, the subprocesses stop at their next step.
    """
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as error_log:
        arguments_path = Path(directory, "arguments.pt")
        torch.save((module.cpu(), schedule, device_config, checkpoint_path), arguments_path)
        environment = os.environ | {
            "OMP_NUM_THREADS": str(max(1, get_core_count() // device_config.device_count)),
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        command = [sys.executable, "-m", __name__, str(arguments_path)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=error_log, text=True, env=environment) as process:
            for line in process.stdout or ():
                if line.startswith(PROGRESS_PREFIX):
                    progress(progress_label, int(line.removeprefix(PROGRESS_PREFIX)), 100)
        if process.returncode:
            error_log.seek(0)
            last_line = error_log.read().strip().rpartition("\n")[2]
            cause = last_line.rpartition("SiftlakeError: ")[2] or "a process was killed."
            raise SiftlakeError(
                f"Training on {device_config.device_count} devices stopped: {cause} "
                "Run the same command to resume from the last checkpoint."
            )


def _print_progress(step: str, done: int, total: int) -> None:
    print(f"{PROGRESS_PREFIX}{done}", flush=True)


if __name__ == "__main__":
    # Unpickling is safe here: `fit_in_processes` wrote the file to a private temporary directory.
    TrainingLoop(*torch.load(sys.argv[1], weights_only=False)).run("", _print_progress)
