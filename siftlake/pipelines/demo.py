"""`demo`: execute `run` on public images of solar cells, with most labels hidden."""

import csv
import random
import tempfile
from importlib.util import find_spec
from pathlib import Path

from siftlake import defaults
from siftlake.commands.data import DemoOptions, RunOptions
from siftlake.commands.definition import define_command
from siftlake.errors import SiftlakeError
from siftlake.lake.store import LakeLike
from siftlake.pipelines.run import RunResult, run

ATTRIBUTION = (
    "Images and labels: the ELPV data set by Buerhop-Lutz, Deitsch and others (2018), "
    "CC BY-NC-SA 4.0, for non-commercial use only."
)
LABELLED_FRACTION = 0.2
# Cells with an intermediate probability, about which the data set's expert was uncertain, stay unlabelled.
CLASS_BY_DEFECT_PROBABILITY = {0.0: "functional", 1.0: "defective"}


@define_command(DemoOptions)
def demo(lake: LakeLike, options: DemoOptions) -> RunResult:
    """Execute `run` on 2,624 electroluminescence images of solar cells, with a fifth of their labels.

    The images are installed by the `demo` extra.
    """
    package = find_spec("elpv_dataset")
    if package is None or package.origin is None:
        raise SiftlakeError("The demo's images are an extra. In a clone of Siftlake, run: pip install '.[demo]'")
    data_directory = Path(package.origin).parent / "data"
    with tempfile.TemporaryDirectory() as temporary_directory:
        label_table = Path(temporary_directory) / "elpv-labels.csv"
        _write_partial_labels(data_directory / "labels.csv", label_table)
        return run(
            lake,
            data_directory / "images",
            dataset="elpv",
            domain="solar cells",
            labels=label_table,
            **options.get_arguments(RunOptions),
        )


def _write_partial_labels(source_path: Path, output_path: Path) -> None:
    """Convert ELPV's label file to a label table in which only LABELLED_FRACTION of the rows keep their label."""
    rng = random.Random(defaults.SEED)
    with output_path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("file", "label", "crystal"))
        for line in source_path.read_text().splitlines():
            image_path, defect_probability, crystal = line.split()
            label = CLASS_BY_DEFECT_PROBABILITY.get(float(defect_probability))
            writer.writerow((image_path, label if rng.random() < LABELLED_FRACTION else None, crystal))
