"""What a job records of each step, and the values that its file accepts."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import siftlake
from siftlake import SiftlakeError
from siftlake.cli.summaries import format_summary
from siftlake.pipelines.jobs.config import read_job
from tests.support.basics import query_value, write_file


def write_job(directory, *steps):
    return write_file(directory / "job.toml", "".join(f"[[step]]\n{step}\n" for step in steps))


def test_a_concurrent_run_is_not_recorded_as_a_step(lake, photos, tmp_path):
    siftlake.ingest(lake, photos, dataset="other")
    concurrent_ids = []

    def annotate_once(*_):
        if not concurrent_ids:
            with ThreadPoolExecutor() as executor:
                future = executor.submit(siftlake.annotate, lake, "ann", labels={"red/000.png": "a"}, dataset="other")
                concurrent_ids.append(future.result().run)

    file = write_job(tmp_path, "verb = 'ingest'\nsource = 'photos'\ndataset = 'job_dataset'")
    result = siftlake.job(lake, "run", file, progress=annotate_once)
    (step,) = result.steps
    assert (len(concurrent_ids), step.runs) == (1, [step.result.run])
    with pytest.raises(SiftlakeError, match=f"its steps: '{step.result.run}'.$"):
        siftlake.undo(lake, result.run)


def test_each_step_returns_and_prints_its_result(labelled_lake, tmp_path):
    steps = ["verb = 'outlook'", "verb = 'clean'\ndry_run = true", "verb = 'classes'", "verb = 'compact'"]
    steps += ["verb = 'train'\nminutes = 0", "verb = 'evaluate'\nmodel = '{train}'", "verb = 'check'"]
    expected_outlook = siftlake.outlook(labelled_lake)
    result = siftlake.job(labelled_lake, "run", write_job(tmp_path, *steps))
    assert result.steps[0].result == expected_outlook
    assert [step.verb for step in result.steps if step.status != "done"] == ["classes"]
    assert result.steps[5].result.model == result.steps[4].result.model
    text = format_summary("job", result, {"lake": None})
    for step in result.steps:
        assert format_summary(step.verb, step.result, {"lake": result.lake}).splitlines()[0] in text
    assert expected_outlook.reason in text
    recorded = json.loads(query_value(labelled_lake, "SELECT outcome FROM runs WHERE verb = 'job'"))["steps"]
    assert recorded[0]["message"] == recorded[0]["result"]["reason"] == expected_outlook.reason
    assert recorded[4]["result"] is None


def test_the_first_run_with_an_empty_source_succeeds(lake, tmp_path):
    (tmp_path / "incoming").mkdir()
    file = write_job(tmp_path, "verb = 'ingest'\nsource = 'incoming'", "verb = 'embed'", "verb = 'report'")
    result = siftlake.job(lake, "run", file)
    assert (result.ok, [step.status for step in result.steps]) == (True, ["unchanged", "not possible", "not possible"])


@pytest.mark.parametrize(
    ("command", "option", "value", "required_options"),
    [
        ("select", "find", "ant", ""),
        ("validate", "classes", "ant", ""),
        ("train", "also", "parts", ""),
        ("classes", "rename", "ant=bee", ""),
        ("skip", "samples", "a.png", ""),
        ("simulate", "strategy", "all", ""),
        ("study", "rates", 0.2, "kind = 'noise'"),
    ],
)
def test_a_single_value_is_accepted_for_a_list_option(tmp_path, command, option, value, required_options):
    (step,) = read_job(write_job(tmp_path, f"verb = '{command}'\n{option} = {value!r}\n{required_options}")).steps
    assert step.options[option] in ([value], value)
    with pytest.raises(SiftlakeError, match=f"{option} cannot be True"):
        read_job(write_job(tmp_path, f"verb = '{command}'\n{option} = true\n{required_options}"))


def test_a_reference_in_a_list_is_resolved(tmp_path):
    study_step = "verb = 'study'\nkind = 'noise'\nencoder = ['{pretrain}', 'other']"
    step = read_job(write_job(tmp_path, "verb = 'pretrain'", study_step)).steps[1]
    assert step.resolve_references({"pretrain": "pretrain-1"}).options["encoder"] == ["pretrain-1", "other"]
    with pytest.raises(SiftlakeError, match="no pretrain step"):
        read_job(write_job(tmp_path, study_step))
