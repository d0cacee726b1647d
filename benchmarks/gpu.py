"""Measures each GPU target beside its baseline, on synthetic images with random weights.

Each row runs in its own process with a timeout, so that a failure affects no other row.
"""

import argparse
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

from benchmarks.gpu_measurement import Comparison, Measurement

# Row -> the module in whose `ROWS` it is a function from the device and the seconds per side to a `Comparison`.
ROW_MODULES = {
    "embed": "gpu_embedding",
    "simclr": "gpu_pretraining",
    "classify": "gpu_fine_tuning",
    "detect": "gpu_fine_tuning",
    "segment": "gpu_fine_tuning",
    "instance": "gpu_fine_tuning",
    "graph": "gpu_graph",
    "swav": "gpu_pretraining",
}
RESULT_PREFIX = "result: "
ERROR_LINE_COUNT = 12


def format_comparison(comparison: Comparison) -> str:
    def format_measurement(measurement: Measurement) -> str:
        utilisation = "" if measurement.utilisation is None else f" (GPU {measurement.utilisation:.0f}%)"
        return f"{measurement.rate:,.1f} {comparison.unit}{utilisation}"

    return (
        f"{format_measurement(comparison.siftlake)} against {format_measurement(comparison.baseline)}: "
        f"{comparison.siftlake.rate / comparison.baseline.rate:.2f}x; target {comparison.target}. {comparison.note}"
    )


def measure_row(row: str, device: str, seconds: float) -> None:
    try:
        comparison = importlib.import_module(f"benchmarks.{ROW_MODULES[row]}").ROWS[row](device, seconds)
    except ModuleNotFoundError as error:
        sys.exit(f"the module {error.name} is missing")
    print(RESULT_PREFIX + format_comparison(comparison), flush=True)


def run_row_process(row: str, device: str, seconds: float, timeout: float) -> tuple[bool, str]:
    """Return whether `row` was measured within `timeout` seconds, and its result or the end of its output."""
    command = [sys.executable, "-m", "benchmarks.gpu", "--in-process", row]
    command += ["--device", device, "--seconds", str(seconds)]
    status = "failed"
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as log:
        environment = os.environ | {"TMPDIR": directory}  # so that the files of a killed row are deleted too
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # includes a DataLoader's workers
            process.wait()
        log.seek(0)
        lines = log.read().splitlines()
    results = [line.removeprefix(RESULT_PREFIX) for line in lines if line.startswith(RESULT_PREFIX)]
    return bool(results), results[0] if results else "\n    ".join([status, *lines[-ERROR_LINE_COUNT:]])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROW_MODULES)}; by default all")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--seconds", type=float, default=4, help="the timed duration of each side of a row")
    parser.add_argument("--row-timeout", type=float, default=55, help="in seconds")
    parser.add_argument("--timeout", type=float, default=240, help="of all rows together, in seconds")
    parser.add_argument("--in-process", action="store_true", help="run the rows here, without timeouts")
    arguments = parser.parse_args()
    if unknown_rows := set(arguments.rows) - set(ROW_MODULES):
        parser.error(f"unknown rows: {', '.join(sorted(unknown_rows))}. The rows are {', '.join(ROW_MODULES)}.")
    deadline, failure_count = time.monotonic() + arguments.timeout, 0
    for row in arguments.rows or ROW_MODULES:
        if arguments.in_process:
            measure_row(row, arguments.device, arguments.seconds)
            continue
        start_time = time.monotonic()
        timeout = min(arguments.row_timeout, deadline - start_time)
        is_measured, text = run_row_process(row, arguments.device, arguments.seconds, timeout)
        print(f"{row} [{time.monotonic() - start_time:.0f} s]: {text}", flush=True)
        failure_count += not is_measured
    return min(1, failure_count)


if __name__ == "__main__":
    sys.exit(main())
