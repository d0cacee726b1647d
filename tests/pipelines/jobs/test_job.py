import signal
import subprocess
import time
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

import pytest

import siftlake
from siftlake import SiftlakeError
from siftlake.lake.store import Lake
from siftlake.pipelines.jobs.scheduler import StandardCronTrigger
from tests.support.basics import (
    build_cli_command,
    create_class_directories,
    create_image,
    query_rows,
    query_value,
    run_cli,
    write_file,
)

NIGHTLY_EXAMPLE = (Path(__file__).parents[3] / "examples/nightly.toml").read_text()
WAIT_TIMEOUT_SECONDS = 120


@pytest.fixture
def nightly_job(tmp_path, tiny_vit):
    """The shipped example, with a small encoder."""
    create_class_directories(tmp_path / "incoming", 10)
    return write_file(
        tmp_path / "nightly.toml", NIGHTLY_EXAMPLE.replace('verb = "embed"', f"verb = 'embed'\nencoder = '{tiny_vit}'")
    )


def get_step_statuses(result):
    return {step.verb: step.status for step in result.steps}


def list_job_statuses(lake):
    return [run.status for run in siftlake.history(lake).runs if run.verb == "job"]


def wait_until(condition):
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.mark.long
def test_the_nightly_example_trains_then_skips_then_stops_at_a_new_class(lake, nightly_job, tmp_path):
    first_result = siftlake.job(None, "run", nightly_job)
    assert first_result.ok
    assert get_step_statuses(first_result)["train"] == "done"
    assert query_value(lake, "SELECT count(*) FROM models") == 1
    assert "test: only 3 labelled samples" in first_result.steps[4].message
    assert first_result.steps[4].result.scores["test"].accuracy == 1
    assert Path(first_result.steps[6].message.removeprefix("Report: ")).is_file()
    assert set(get_step_statuses(siftlake.job(None, "run", nightly_job)).values()) == {"unchanged"}
    write_file(tmp_path / "incoming/bleu/0.png", create_image(77, "blue"))
    process = run_cli("job", "run", nightly_job)
    assert (process.returncode, query_value(lake, "SELECT count(*) FROM models")) == (1, 1)
    assert all(text in process.stdout for text in ("validate: failed", "(bleu)", "train: stopped", "report: done"))
    assert get_step_statuses(siftlake.job(None, "run", nightly_job))["train"] == "stopped"
    assert list_job_statuses(lake) == ["done", "done", "failed", "failed"]
    with pytest.raises(SiftlakeError, match="Undo the runs of its steps: 'ingest-"):
        siftlake.undo(lake, first_result.run)


@pytest.mark.long
def test_a_real_scheduler_runs_the_example_and_stops_on_sigterm(lake, nightly_job):
    write_file(nightly_job, nightly_job.read_text().replace("0 2 * * *", "* * * * * *"))
    scheduler = subprocess.Popen(
        build_cli_command("job", "schedule", nightly_job), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    try:
        wait_until(lambda: (lake / "siftlake.json").exists() and list_job_statuses(lake).count("done") >= 2)
    finally:
        scheduler.terminate()
        output, log = scheduler.communicate(timeout=60)
    assert (scheduler.returncode, output, set(list_job_statuses(lake))) == (0, "The schedule was stopped.\n", {"done"})
    assert all(text in log for text in ("The next run is due at", "train: done", "train: unchanged"))
    assert "maximum number" not in log
    run_intervals = query_rows(lake, "SELECT started_at, finished_at FROM runs WHERE verb = 'job'")
    assert all(earlier[1] < later[0] for earlier, later in pairwise(run_intervals))


def test_runs_never_overlap_and_a_killed_one_is_recorded_as_such(small_lake, tmp_path):
    job_file = write_file(tmp_path / "job.toml", "[[step]]\nverb = 'classes'")
    with Lake.open(small_lake).lock("classes of photos"):  # so that the first run has to wait
        first_process = subprocess.Popen(build_cli_command("job", "run", job_file, "--lake", small_lake))
        wait_until(lambda: list_job_statuses(small_lake) == ["unfinished"])
        second_result = siftlake.job(small_lake, "run", job_file)
        first_process.send_signal(signal.SIGKILL)
        first_process.wait()
    assert (second_result.ok, second_result.status, list_job_statuses(small_lake)) == (False, "busy", ["killed"])
    assert siftlake.job(small_lake, "run", job_file).ok
    assert query_rows(small_lake, "SELECT status, finished_at IS NULL FROM runs WHERE verb = 'job'") == [
        ("killed", False),
        ("done", False),
    ]
    assert siftlake.check(small_lake).ok


def test_an_error_ends_the_job_and_an_export_runs_only_after_a_change(small_lake, photos, tmp_path):
    job_file = write_file(
        tmp_path / "job.toml", "[[step]]\nverb='train'\n[[step]]\nverb='export'\nfolder='out/{now}'\nformat='csv'"
    )
    assert get_step_statuses(siftlake.job(small_lake, "run", job_file)) == {"train": "not possible", "export": "done"}
    assert get_step_statuses(siftlake.job(small_lake, "run", job_file))["export"] == "unchanged"
    assert len(list((tmp_path / "out").iterdir())) == 1
    write_file(job_file, "[[step]]\nverb='select'\n[[step]]\nverb='report'\nalways=true")
    with pytest.raises(SiftlakeError, match=r"Step 1 \(select\) of job.toml failed. .* no vectors"):
        siftlake.job(small_lake, "run", job_file)
    assert (list_job_statuses(small_lake)[-1], (small_lake / "reports").exists()) == ("failed", False)


def test_a_failed_run_does_not_reset_change_detection(small_lake, photos, tmp_path):
    job_file = write_file(
        tmp_path / "job.toml", "[[step]]\nverb='check'\n[[step]]\nverb='export'\nfolder='{now}'\nformat='csv'"
    )
    export_statuses = [get_step_statuses(siftlake.job(small_lake, "run", job_file))["export"]]
    for source, destination in ((photos, tmp_path / "moved"), (tmp_path / "moved", photos)):
        source.rename(destination)
        export_statuses.append(get_step_statuses(siftlake.job(small_lake, "run", job_file))["export"])
    assert export_statuses == ["done", "stopped", "unchanged"]


def test_a_step_runs_again_if_a_later_step_changed_its_inputs(lake, labelled_lake, tmp_path):
    write_file(tmp_path / "t.csv", "file,label\n000.png,bee")
    job_file = write_file(tmp_path / "job.toml", "[[step]]\nverb='clean'\n[[step]]\nverb='label'\nfile='t.csv'")
    clean_statuses = [get_step_statuses(siftlake.job(lake, "run", job_file))["clean"] for _ in range(3)]
    assert clean_statuses == ["done", "done", "unchanged"]


@pytest.mark.parametrize(
    ("original_text", "replacement", "message"),
    [
        ('"train"', '"trian"', "Step 5: Unknown verb 'trian'. Did you mean 'train'"),
        ("max_noise", "max_nose", "Did you mean 'max_noise'"),
        ("max_noise = 0.2", "max_noise = 20", "fraction from 0 to 1"),
        ("n = 50", 'n = "50"', "n cannot be '50'"),
        ("n = 50", "seed = -1", "seed must be from 0"),
        ("n = 50", "progress = 1", "Unknown option of select 'progress'"),
        ('"train"', '"undo"', "Unknown verb 'undo'"),
        ("n = 50", "n = true", "n cannot be True"),
        ("top_up = true", 'strategy = "hearding"', "Unknown strategy"),
        ('"clean"', '"clean"\npolicy = "drop"', "Unknown policy"),
        ('"train"', '"train"\nwhere = "label = = 1"', "Bad SQL"),
        ('"validate"', '"validate"\nsuite = ["gone.json"]', "does not exist"),
        ('source = "incoming"', "", "ingest needs 'source'"),
        ("0 2 * * *", "0 25 * * *", "not a cron expression"),
        ("0 2 * * *", "0 0 30 2 *", "not a cron expression"),
        ("schedule =", "shedule =", "Did you mean 'schedule'"),
        ("[[step]]", "[[steps]]", "Did you mean 'step'"),
        ('lake = "lake"', 'timezone = "Europe/Berlim"', "Europe/Berlin"),
        ('lake = "lake"', "lake = lake", "line 4"),
    ],
)
def test_an_invalid_job_file_is_rejected_before_any_step_runs(lake, tmp_path, original_text, replacement, message):
    write_file(tmp_path / "incoming/a/0.png", create_image(0))
    with pytest.raises(SiftlakeError, match=message):
        siftlake.job(
            lake, "run", write_file(tmp_path / "nightly.toml", NIGHTLY_EXAMPLE.replace(original_text, replacement))
        )
    assert not lake.exists()


def test_weekday_0_is_sunday():
    fire_time = StandardCronTrigger("0 2 * * 0", UTC).get_next_fire_time(None, datetime(2027, 1, 1, tzinfo=UTC))
    assert f"{fire_time:%A %H:%M}" == "Sunday 02:00"
