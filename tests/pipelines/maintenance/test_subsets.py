"""Saved subsets select the same samples as their conditions, in every command that has `where`."""

import inspect
import json
from functools import partial

import pytest
from typer.testing import CliRunner

import siftlake
from siftlake import SiftlakeError
from siftlake.cli.app import app
from siftlake.cli.summaries import format_summary
from siftlake.commands.registry import COMMANDS
from tests.support.basics import create_class_directories, query_rows, query_value, write_file

RED = "path LIKE 'red/%'"


def list_paths(lake, name, **options):
    query = f"SELECT path FROM subset('{name}') JOIN samples ON id = sample_id ORDER BY path"
    return [path for (path,) in query_rows(lake, query, **options)]


def test_a_live_subset_follows_the_lake_and_a_frozen_one_does_not(small_lake, photos):
    saved = siftlake.subset(small_lake, "save", "live", where=RED)
    siftlake.subset(small_lake, "save", "frozen", where=RED, frozen=True)
    original_paths = [f"red/00{number}.png" for number in range(4)]
    siftlake.ingest(small_lake, create_class_directories(photos, 1, start=4))
    assert list_paths(small_lake, "live") == [*original_paths, "red/004.png"]
    assert list_paths(small_lake, "frozen") == list_paths(small_lake, "live", as_of=saved.run) == original_paths

    (photos / "red/000.png").unlink()
    siftlake.ingest(small_lake, photos, prune=True)
    listed = siftlake.subset(small_lake)
    assert [(info.name, info.frozen, info.sample_count) for info in listed.subsets] == [
        ("frozen", True, 3),
        ("live", False, 4),
    ]
    assert RED in format_summary("subset", listed, {"lake": None})


def test_saving_replacing_and_removing_are_idempotent_and_can_be_undone(small_lake):
    siftlake.subset(small_lake, "save", "a", samples=["red/000.png", "blue/001.png"])
    assert siftlake.subset(small_lake, "save", "a", samples=["blue/001.png", "red/000.png"]).run is None
    replacement = siftlake.subset(small_lake, "save", "a", samples="green/000.png")
    assert (replacement.replaced.sample_count, list_paths(small_lake, "a")) == (2, ["green/000.png"])
    siftlake.undo(small_lake, replacement.run)
    removal = siftlake.subset(small_lake, "remove", "a")
    with pytest.raises(SiftlakeError, match="has no subset 'a'"):
        list_paths(small_lake, "a")
    siftlake.undo(small_lake, removal.run)
    assert list_paths(small_lake, "a") == ["blue/001.png", "red/000.png"]


def test_subsets_combine_but_cannot_use_themselves(small_lake):
    siftlake.subset(small_lake, "save", "red", where=f"{RED} -- a comment")
    siftlake.subset(small_lake, "save", "first", subset="red", where="path LIKE '%000%' OR path LIKE '%001%'")
    assert list_paths(small_lake, "first") == ["red/000.png", "red/001.png"]
    with pytest.raises(SiftlakeError, match="cannot use itself: 'red' -> 'first' -> 'red'"):
        siftlake.subset(small_lake, "save", "red", subset="first")
    with pytest.raises(SiftlakeError, match="'red' is used by 'first'"):
        siftlake.subset(small_lake, "remove", "red")
    siftlake.subset(small_lake, "save", "red", where="id NOT IN (FROM subset('first'))", subset="red", frozen=True)
    assert list_paths(small_lake, "red") == ["red/002.png", "red/003.png"]
    with pytest.raises(SiftlakeError, match="The subset 'first' has no samples"):
        siftlake.skip(small_lake, subset="first")


def test_each_data_set_evaluates_its_own_subset(small_lake, photos):
    siftlake.ingest(small_lake, photos, dataset="other")
    first_sample = "id IN (SELECT id FROM samples ORDER BY path, dataset LIMIT 1)"
    for dataset in ("photos", "other"):
        siftlake.subset(small_lake, "save", "first", where=first_sample, dataset=dataset)
    assert list_paths(small_lake, "first") == ["blue/000.png"] * 2
    assert list_paths(small_lake, "first", dataset="other") == ["blue/000.png"]
    assert [info.sample_count for info in siftlake.subset(small_lake, "list").subsets] == [1, 1]


def test_invalid_input_stores_nothing(small_lake):
    invalid_calls = [
        (("rename", "a"), {}, "Unknown action"),
        (("save",), {"where": RED}, "needs the name"),
        (("save", " a"), {"where": RED}, "printable characters"),
        (("save", "a"), {"frozen": True, "samples": []}, "either --where or --sample"),
        (("save", "a"), {"where": "colour = 1"}, "Bad SQL"),
        (("save", "a"), {"where": "id IN (FROM read_csv('a.csv'))"}, "reads only the lake"),
        (("save", "a"), {"where": "id IN (FROM subset(path))"}, "one name in single quotes"),
        (("save", "a"), {"where": "false", "frozen": True}, "No sample matches"),
        (("save", "a"), {"subset": ""}, "has no subset ''"),
        (("remove", "a"), {}, "has no subset 'a'"),
        (("remove", "a"), {"where": RED}, "go only with `subset save`"),
    ]
    for arguments, options, message in invalid_calls:
        with pytest.raises(SiftlakeError, match=message):
            siftlake.subset(small_lake, *arguments, **options)
    assert query_value(small_lake, "SELECT count(*) FROM runs") == 1


def test_every_command_with_where_has_subset():
    for spec in COMMANDS.values():
        parameters = inspect.signature(spec.options_class).parameters
        assert ("where" in parameters) == ("subset" in parameters), spec.name


def test_a_name_stays_text_on_the_command_line(small_lake):
    name = "it's') OR (true"
    invoke = partial(CliRunner().invoke, app, env={"SIFTLAKE_LAKE": str(small_lake)})
    assert "Saved the frozen subset" in invoke(["subset", "save", name, "--sample", "red/001.png"]).stdout
    assert json.loads(invoke(["skip", "--subset", name, "--json"]).stdout)["changed"] == 1


def test_a_result_is_reused_only_for_the_same_selection(labelled_lake):
    # Only the `runs` table decides this condition, as the date would decide another.
    condition = "path < if((SELECT count(*) FROM runs WHERE verb = 'subset') = 1, '120', '180')"
    siftlake.subset(labelled_lake, "save", "part", where=condition)
    first = siftlake.train(labelled_lake, subset="part", minutes=0)
    repeated = siftlake.train(labelled_lake, subset="part", minutes=0)
    assert (repeated.run, repeated.model) == (None, first.model)
    siftlake.subset(labelled_lake, "save", "unrelated", where="true")
    assert siftlake.train(labelled_lake, subset="part", minutes=0).trained_on > first.trained_on

    assert siftlake.audit(labelled_lake, subset="part").samples == 180
    siftlake.subset(labelled_lake, "save", "part", where="path < '060'")
    assert siftlake.audit(labelled_lake, subset="part").samples == 60


def test_a_job_repeats_a_step_when_its_subset_changes(small_lake, tmp_path):
    steps = """
        [[step]]
        verb = "subset"
        action = "save"
        name = "chosen"
        subset = "base"
        [[step]]
        verb = "export"
        folder = "out"
        format = "parquet"
        subset = "chosen"
    """
    file = write_file(tmp_path / "job.toml", steps)
    siftlake.subset(small_lake, "save", "base", where=RED)
    assert siftlake.job(small_lake, "run", file).steps[1].result.samples == 4
    assert [step.status for step in siftlake.job(small_lake, "run", file).steps] == ["unchanged"] * 2
    (tmp_path / "out").rename(tmp_path / "earlier")
    siftlake.subset(small_lake, "save", "base", where=f"NOT {RED}")
    assert siftlake.job(small_lake, "run", file).steps[1].result.samples == 8
