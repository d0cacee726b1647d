"""`python solar_cells.py`: writes the tutorials' classification data to the working directory.

The images and labels are the ELPV data set by Buerhop-Lutz, Deitsch and others (CC BY-NC-SA 4.0), which the `demo`
extra installs. The script writes:

- `cells/`, unlabelled images, and `answers.csv`, their labels;
- `incoming/`, the same images in a directory for each crystal type, with every twentieth in the wrong one.
"""

import csv
import random
import shutil
from importlib.resources import files
from pathlib import Path

IMAGE_COUNT = 600
WRONG_LABEL_INTERVAL = 20
CLASS_BY_DEFECT_PROBABILITY = {0.0: "functional", 1.0: "defective"}
OTHER_CRYSTAL_TYPE = {"mono": "poly", "poly": "mono"}


def main() -> None:
    data_directory = Path(str(files("elpv_dataset") / "data"))
    labels, crystal_types = {}, {}
    for line in (data_directory / "labels.csv").read_text().splitlines():
        path, defect_probability, crystal_type = line.split()
        crystal_types[data_directory / path] = crystal_type
        if label := CLASS_BY_DEFECT_PROBABILITY.get(float(defect_probability)):
            labels[data_directory / path] = label
    sources = random.Random(0).sample(sorted(labels), IMAGE_COUNT)

    for index, source in enumerate(sources):
        crystal_type = crystal_types[source]
        if index % WRONG_LABEL_INTERVAL == 0:
            crystal_type = OTHER_CRYSTAL_TYPE[crystal_type]
        for directory in (Path("cells"), Path("incoming", crystal_type)):
            directory.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, directory)
    with open("answers.csv", "w", newline="") as file:
        csv.writer(file).writerows([("file", "label"), *((source.name, labels[source]) for source in sources)])
    print(f"Wrote {IMAGE_COUNT} images to cells/ and incoming/, and their labels to answers.csv.")


if __name__ == "__main__":
    main()
