"""Times whole commands, including start-up, and builds the lakes that they run on."""

import json
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

import siftlake
from siftlake.arrays import Floats

PEAK_MEMORY_PATTERN = re.compile(r"VmHWM:\s+(\d+)")


class Row(NamedTuple):
    description: str
    siftlake: str
    baseline: str = ""
    ratio: str = ""


class CommandTiming(NamedTuple):
    seconds: float
    peak_mib: float
    output: Any  # the JSON on the last line that the command printed


def time_module(*arguments: object, working_directory: Path | None = None) -> CommandTiming:
    """Run `python -m ARGUMENTS` in a new process, and return its time, peak memory and JSON output."""
    with tempfile.TemporaryFile("w+") as stdout_file, tempfile.TemporaryFile("w+") as stderr_file:
        started = time.perf_counter()
        command = [sys.executable, "-m", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=stdout_file, stderr=stderr_file, cwd=working_directory)
        peak_kib = 0
        while process.poll() is None:  # the kernel's own total for a child would include this process's memory
            peak_kib = max(
                [peak_kib, *map(int, PEAK_MEMORY_PATTERN.findall(Path(f"/proc/{process.pid}/status").read_text()))]
            )
            time.sleep(0.01)
        seconds = time.perf_counter() - started
        stdout_file.seek(0)
        stderr_file.seek(0)
        if process.returncode:
            raise RuntimeError(f"{arguments} failed:\n{stderr_file.read()[-3000:]}")
        last_line = stdout_file.read().splitlines()[-1]
    return CommandTiming(seconds, peak_kib / 1024, json.loads(last_line) if last_line.startswith("{") else None)


def time_siftlake(lake: Path, *arguments: object) -> CommandTiming:
    return time_module("siftlake", *arguments, "--lake", lake, "--json")


def format_comparison(description: str, seconds: float, peer: str, peer_seconds: float) -> Row:
    return Row(description, f"{seconds:.1f} s", f"{peer}: {peer_seconds:.1f} s", f"{peer_seconds / seconds:.1f}x")


def load_samples_and_vectors(lake: Path) -> tuple[pl.DataFrame, Floats]:
    """Return the samples in path order with their labels, and their embeddings of shape (n, dim)."""
    query = """
        SELECT id, path, split, group_id, label, meta, vector FROM samples JOIN embeddings ON id = sample_id
        LEFT JOIN labels USING (sample_id) WHERE coalesce(label_set = 'default', true) ORDER BY path"""
    rows = siftlake.sql(lake, query)
    return rows.drop("vector"), np.stack(rows["vector"].to_numpy())


@dataclass(frozen=True)
class Workspace:
    data_directory: Path
    scratch_directory: Path

    def create_empty_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch_directory))

    def get_embedded_lake(self, name: str, precision: str = "auto") -> Path:
        """Return an embedded, audited lake of the data set `name` with its true labels. It is built once."""
        lake, directory = self.scratch_directory / f"{name}-{precision}".replace("/", "-"), self.data_directory / name
        if not lake.exists():
            if (directory / "labels.csv").exists():
                siftlake.ingest(lake, directory, labels=directory / "labels.csv", column="clean")
            else:
                siftlake.ingest(lake, directory, labels="folders" if "/" not in name else None)
            siftlake.embed(lake, precision=precision)
            siftlake.audit(lake)
        return lake
