"""`python answers.py DIRECTORY`: write truth.csv from class directories, and answers.csv with 10% wrong labels."""

import sys
from pathlib import Path

import numpy as np
import polars as pl

from siftlake.curation.corruption import add_uniform_noise

ERROR_RATE = 0.1

root = Path(sys.argv[1])
files = sorted(file.relative_to(root) for file in root.glob("*/[!.]*"))
classes, true_labels = np.unique([file.parts[0] for file in files], return_inverse=True)
noisy_labels = add_uniform_noise(true_labels, ERROR_RATE, len(classes), np.random.default_rng(0))
for output_path, labels in (("truth.csv", true_labels), ("answers.csv", noisy_labels)):
    pl.DataFrame({"file": [file.as_posix() for file in files], "label": classes[labels]}).write_csv(output_path)
