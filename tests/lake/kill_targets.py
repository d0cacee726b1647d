"""The entry points of the child processes in `test_kills`."""

import itertools
import os
import sys
import time

import siftlake
from siftlake.cli.app import main
from siftlake.pipelines.datasets import embedding_store, write_buffer

CONCURRENT_LABEL_SET = "live"  # written by `annotate_forever`


def run_command(arguments, log_path):
    """Run the CLI with small commits, redirecting its output to `log_path`."""
    write_buffer.COMMIT_ROWS = 8
    embedding_store.COMMIT_VECTORS = 16
    descriptor = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.argv = ["siftlake", *arguments]
    main()


def annotate_forever(lake, sample_ids, sender):
    """Write unique labels, and send each through `sender` once its write has returned."""
    for index, sample_id in enumerate(itertools.cycle(sample_ids)):
        label = f"label {index}"
        siftlake.annotate(lake, "ann", labels={sample_id: label}, label_set=CONCURRENT_LABEL_SET)
        sender.send(label)
        time.sleep(0.1)


def query_forever(lake, query, sender):
    while True:
        sender.send(siftlake.sql(lake, query).rows())
        time.sleep(0.3)
