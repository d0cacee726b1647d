"""Each writing command is killed at seeded random times while other processes annotate and query the lake.

SIFTLAKE_KILLS is the total number of kills; 200 is the long form. With fewer than two kills per command, the later
commands are omitted.
"""

import math
import multiprocessing
import os
import random
import shutil
import signal
import time
from importlib.util import find_spec

import pytest

import siftlake
from siftlake.commands.registry import COMMANDS
from tests.lake import kill_targets
from tests.support.basics import create_class_directories, create_image, query_rows, write_file

TOTAL_KILLS = int(os.environ.get("SIFTLAKE_KILLS", "6"))
MAX_KILLS_PER_LAKE = 5
IN_DEFAULT_SET = "WHERE label_set = 'default'"
# Command -> its command line, and a query whose result it changes.
SCENARIOS = {
    "ingest": ("ingest {root}/more --dataset set --labels folders", "SELECT count(*) FROM samples"),
    "label": ("label {root}/wrong.csv", f"SELECT count(*) FROM label_history {IN_DEFAULT_SET}"),
    "compact": ("compact", None),
    "embed": ("embed --encoder {cnn}", "SELECT encoder, count(*) FROM embeddings GROUP BY 1"),
    "select": ("select -n 5 --top-up", "SELECT count(*) FROM queue"),
    "split": ("split --test 0.3", "SELECT count(*) FROM samples WHERE split = 'test'"),
    "audit": ("audit", "SELECT count(*) > 0 FROM issues"),
    "clean": ("clean", "SELECT count(*) > 0 FROM labels WHERE withheld"),
    "skip": ("skip red/001.png --unusable", "SELECT count(*) FROM skips"),
    "classes": ("classes --rename red=pink", "SELECT count(*) FROM labels WHERE label = 'pink'"),
    "undo": ("undo {model}", "SELECT count(*) FROM models"),
    "predict": ("predict", "SELECT count(*) FROM predictions"),
    "accept": ("accept --error 0.9", "SELECT count(*) > 0 FROM labels WHERE source = 'model'"),
    "train": ("train --also copy --epochs 1 --force",
              f"SELECT max(architecture = 'light') FROM models {IN_DEFAULT_SET}"),
    "pretrain": ("pretrain --backbone {cnn} --epochs 1 --size 32", "SELECT max(verb = 'pretrain') FROM runs"),
    "fill": ("fill --model {ddpm} --minutes 0.02 --per-class 24 --share 1", "SELECT count(*) > 0 FROM fills"),
    "study": ("study noise --rates 0.2 --seeds 2", "SELECT count(DISTINCT (arm, seed)) FROM studies"),
    "simulate": ("simulate --seeds 1 -n 8", "SELECT count(*) > 0 FROM runs WHERE verb = 'simulate'"),
    "validate": ("validate --max-noise 1", "SELECT count(*) > 0 FROM runs WHERE verb = 'validate'"),
    "job": ("job run {root}/job.toml", "SELECT count(*) FROM skips"),
}  # fmt: skip
TESTED_COMMANDS = list(SCENARIOS)[: math.ceil(TOTAL_KILLS / 2)]
KILLS_PER_COMMAND = math.ceil(TOTAL_KILLS / len(TESTED_COMMANDS))
# The commands after the first three import these lazily.
HEAVY_MODULES = [
    "siftlake.pipelines.training.fine_tuning",
    "siftlake.pipelines.synthetic.generation",
    "siftlake.pipelines.curation.label_quality",
    "siftlake.pipelines.active.batch_selection",
]


@pytest.fixture(scope="module")
def process_context():
    """Fork from a server that has already imported the commands, so that kills interrupt work rather than imports."""
    modules = [kill_targets.__name__, "siftlake.cli.summaries"]
    modules += [f"siftlake.{COMMANDS[name].module}" for name in (*TESTED_COMMANDS, "annotate", "sql")]
    # The fork server silently ignores a module that does not exist.
    assert [name for name in (*modules, *HEAVY_MODULES) if find_spec(name) is None] == []
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(modules + HEAVY_MODULES if len(TESTED_COMMANDS) > 3 else modules)
    return context


@pytest.fixture(scope="module")
def template(tmp_path_factory, tiny_vit, tiny_cnn):
    """A lake on which every scenario can run, and the values for the placeholders in their command lines."""
    root = tmp_path_factory.mktemp("kills")
    lake = root / "lake"
    placeholders = {"root": root, "cnn": tiny_cnn}
    create_class_directories(root / "more", 12, start=100)
    write_file(root / "wrong.csv", "file,label\nred/002.png,blue\n")
    write_file(root / "job.toml", "[[step]]\nverb = 'report'\n[[step]]\nverb = 'skip'\nsamples = ['red/003.png']\n")
    write_file(create_class_directories(root / "set", 24) / "red/odd.png", create_image(77, "blue"))
    for index, colour in enumerate(("red", "green", "blue") * 3):
        write_file(root / f"set/unlabelled/{index}.png", create_image(500 + index, colour))
    siftlake.ingest(lake, root / "set", labels="folders")
    siftlake.ingest(lake, root / "set", labels="folders", label_set="copy")
    siftlake.embed(lake, encoder=tiny_vit)
    siftlake.split(lake, val=0.3)
    placeholders["model"] = siftlake.train(lake, minutes=0, where="path <> 'red/004.png'").model
    if "fill" in TESTED_COMMANDS:
        from tests.support.diffusion_models import save_pixel_model

        placeholders["ddpm"] = save_pixel_model(root / "ddpm")
    return lake, placeholders


def start_process(context, target, *arguments):
    process = context.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def drain_pipe(receiver):
    while receiver.poll():
        yield receiver.recv()


@pytest.mark.parametrize("command", TESTED_COMMANDS)
def test_a_killed_command_loses_no_data_and_succeeds_on_retry(command, process_context, template, tmp_path):
    template_lake, placeholders = template
    command_line, change_query = SCENARIOS[command]
    state_query = change_query or "SELECT count(*) FROM samples"
    sample_ids = siftlake.sql(template_lake, "SELECT id FROM samples")["id"].to_list()
    rng = random.Random(command)
    log_path = tmp_path / "log"

    def start_command(lake):
        arguments = [*command_line.format(**placeholders).split(), "--lake", str(lake)]
        return start_process(process_context, kill_targets.run_command, arguments, log_path)

    reference_lake = shutil.copytree(template_lake, tmp_path / "reference")
    reference_process = start_command(reference_lake)
    started_at = time.monotonic()
    reference_process.join()
    duration_seconds = time.monotonic() - started_at
    initial_state = query_rows(template_lake, state_query)
    final_state = query_rows(reference_lake, state_query)
    assert reference_process.exitcode == 0, log_path.read_text()
    assert initial_state != final_state or not change_query, log_path.read_text()

    kill_count = lake_count = 0
    while kill_count < KILLS_PER_COMMAND:
        lake = shutil.copytree(template_lake, tmp_path / str(lake_count))
        lake_count += 1
        label_receiver, label_sender = process_context.Pipe(duplex=False)
        state_receiver, state_sender = process_context.Pipe(duplex=False)
        concurrent_processes = [
            start_process(process_context, kill_targets.annotate_forever, lake, sample_ids, label_sender),
            start_process(process_context, kill_targets.query_forever, lake, state_query, state_sender),
        ]
        for _ in range(min(MAX_KILLS_PER_LAKE, KILLS_PER_COMMAND - kill_count)):
            process = start_command(lake)
            process.join(rng.uniform(0.1, 1) * duration_seconds)
            if not process.is_alive():
                break
            os.kill(process.pid, rng.choice([signal.SIGKILL] * 3 + [signal.SIGINT]))
            process.join()
            kill_count += 1
            assert "Traceback" not in log_path.read_text()
        retry_process = start_command(lake)
        retry_process.join()
        assert retry_process.exitcode == 0 or "already undone" in log_path.read_text(), log_path.read_text()
        assert label_receiver.poll(60)
        assert all(process.is_alive() for process in concurrent_processes)
        for process in concurrent_processes:
            process.kill()
            process.join()
        label_query = f"SELECT label FROM label_history WHERE label_set = '{kill_targets.CONCURRENT_LABEL_SET}'"
        stored_labels = siftlake.sql(lake, label_query)["label"]
        assert set(drain_pipe(label_receiver)) <= set(stored_labels)
        assert stored_labels.is_unique().all()
        assert all(state in (initial_state, final_state) for state in drain_pipe(state_receiver))
        assert query_rows(lake, state_query) == final_state
        assert siftlake.check(lake).faults == []
