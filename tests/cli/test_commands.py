"""The command line: each command's output, lake selection, exit codes and start-up cost."""

import io
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import polars as pl
import pytest
from typer.testing import CliRunner

import siftlake
from siftlake.cli import dispatch, summaries
from siftlake.cli.app import app
from siftlake.cli.summaries import format_summary
from siftlake.commands.registry import COMMANDS
from tests.support.basics import build_cli_command, create_class_directories, create_image, run_cli, write_file
from tests.support.text_model import save_text_model

# Command -> its arguments on `trained_lake`, and a text that its summary must contain.
SUMMARY_CASES = {
    "run": ("{images} -n 3", "Trained a linear probe"),
    "ingest": ("{images}", "Files already in the lake: 90"),
    "label": ("{directory}/labels.csv", "Added 1 label from column 'label'"),
    "classes": ("", "green"),
    "embed": ("", "Embedded 0 new images"),
    "search": ("{images}/red/000.png", "red/000.png"),
    "sql": ("'SELECT count(*) FROM samples'", "90"),
    "subset": ("save red --where \"label = 'red'\"", "Saved the live subset 'red', which has 25 samples"),
    "audit": ("", "Audited 90 samples"),
    "clean": ("--dry-run", "Dry run: nothing was written"),
    "split": ("", "groups"),
    "validate": ("", "Validation passed"),
    "report": ("", "images.html"),
    "propose": (
        "--from classes red,green,blue --text-model {directory}/siglip --prompt {{label}}",
        "Predicted 90 samples",
    ),
    "select": ("-n 2", "Queued 2 samples"),
    "skip": ("red/000.png", "Skipped 1 sample."),
    "outlook": ("", "Learning curve on"),
    "accept": ("--error 0.5", "The 95% upper bound on the error rate"),
    "simulate": ("-n 12 --seeds 2", "labels random needs"),
    "pretrain": ("--backbone {backbone} --epochs 1 --size 32", "Pretrained with nnclr"),
    "fill": ("--dry-run --per-class 50", "needed"),
    "train": ("--minutes 0 --seed 1", "val: accuracy 100.0% on"),
    "import_predictions": ("{directory}/predictions.csv --model other", "Imported predictions for 1 sample"),
    "evaluate": ("--by split", "true \\ predicted"),
    "predict": ("{images}/red", "Predicted 30 images"),
    "study": ("noise --rates 0.2 --seeds 2", "noise rate"),
    "export": ("{directory}/output --format csv", "Exported 90 samples with 75 labels"),
    "job": ("run {directory}/job.toml", "The job succeeded."),
    "history": ("", "90 samples"),
    "undo": ("{last_run}", "Reverted train-"),
    "diff": ("{first_run}", "165 changes to 90 samples"),
    "delete": ("--where \"path = 'red/000.png'\" --yes", "Permanently deleted 1 sample"),
    "check": ("", "90 original files"),
    "compact": ("", "Merged"),
}
SERVER_COMMANDS = ["ui"]  # they run until interrupted, so they need a process
SEPARATELY_TESTED_COMMANDS = [*SERVER_COMMANDS, "demo"]


def invoke_cli(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def check_json_output(monkeypatch):
    """Check that every result that is printed as text also converts to one JSON object."""

    def check_and_format(command, result, arguments):
        assert isinstance(json.loads(dispatch.format_json(result)), dict)
        return format_summary(command, result, arguments)

    monkeypatch.setattr(summaries, "format_summary", check_and_format)


@pytest.fixture(scope="module")
def trained_lake(tmp_path_factory, tiny_vit):
    """90 images in three classes, of which 75 are labelled, with a linear probe."""
    root = tmp_path_factory.mktemp("trained")
    lake = root / "lake"
    siftlake.ingest(lake, create_class_directories(root / "images", 30))
    labels = {f"{label}/{index:03}.png": label for label in ("red", "green", "blue") for index in range(25)}
    siftlake.annotate(lake, "annotator", labels=labels)
    siftlake.embed(lake, encoder=tiny_vit)
    siftlake.split(lake, val=0.2, test=0.2)
    siftlake.train(lake, minutes=0)
    return lake


@pytest.mark.usefixtures("check_json_output")
@pytest.mark.parametrize(
    "name", [name for name, spec in COMMANDS.items() if spec.in_cli and name not in SEPARATELY_TESTED_COMMANDS]
)
def test_every_command_prints_a_summary_or_json(name, trained_lake, lake, tmp_path, tiny_cnn):
    if name == "propose":
        save_text_model(tmp_path / "siglip", ["red", "green", "blue"])
    shutil.copytree(trained_lake, lake)
    write_file(tmp_path / "labels.csv", "file,label\nred/029.png,red\n")
    write_file(tmp_path / "predictions.csv", "file,red,green,blue\nred/029.png,0.8,0.1,0.1\n")
    write_file(tmp_path / "job.toml", "[[step]]\nverb = 'check'")
    placeholders = {
        "images": trained_lake.parent / "images",
        "directory": tmp_path,
        "backbone": tiny_cnn,
        "first_run": siftlake.history(lake).runs[0].id,
        "last_run": siftlake.history(lake).runs[-1].id,
    }
    argument_template, expected_text = SUMMARY_CASES[name]
    arguments = [argument.format(**placeholders) for argument in shlex.split(argument_template)]
    result = invoke_cli(name.replace("_", "-"), *arguments, "--lake", lake)
    assert result.exit_code == 0, result.stdout
    assert expected_text in result.stdout, result.stdout


@pytest.mark.parametrize("name", SERVER_COMMANDS)
@pytest.mark.parametrize(("options", "expected_text"), [([], "has stopped"), (["--json"], '{"url": "http://')])
def test_a_server_prints_its_result_when_interrupted(small_lake, name, options, expected_text):
    command = build_cli_command(name, "--lake", small_lake, "--port", 0, *options)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("http://" in line for line in server.stderr)
            server.send_signal(signal.SIGINT)
            output, _ = server.communicate(timeout=60)
        finally:
            server.kill()
    assert server.returncode == 0
    assert expected_text in output


@pytest.mark.long
@pytest.mark.usefixtures("check_json_output")
def test_summaries_of_a_workflow_with_few_labels(lake, photos, tmp_path, tiny_vit):
    label_table = write_file(
        tmp_path / "labels.csv",
        "file,label\nred/000.png,a\nred/001.png,a\nblue/000.png,b\nblue/001.png,b\nx.png,b\n",
    )
    for arguments, expected_text in [
        (("ingest", photos), "Ingested 12 new images"),
        (("label", label_table), "row 6, 'x.png': matches no sample"),
        (("embed", "--encoder", tiny_vit), "Embedded 12"),
        (("audit",), "The label check could not run"),
        (("select", "-n", 2), "Queued 2 samples"),
        (("train",), "linear probe on 4 labels"),
        (("fill", "--dry-run", "--per-class", 3), "needed"),
        (("outlook",), "To label more val samples"),
        (("accept",), "No predictions were accepted"),
        (("skip", "red/000.png"), "Skipped 1"),
        (("run", photos, "-n", 3), "Fill in the label column"),
        (("export", tmp_path / "output", "--format", "cvat", "--queue"), "Exported 3 samples with 3 suggestions"),
        (("label", tmp_path / "output/annotations.xml"), "unedited suggestions not imported: 3"),
        (("classes", "--rename", "a=c"), "classify  0         c      2        a"),
        (("sql", "SELECT 1 + 1 AS two"), "two\n---\n2"),
        (("clean", "--dismiss", "outlier"), "Nothing changed"),
        (("validate", "--min-per-class", 1), "Validation passed"),
        (("job", "run", write_file(tmp_path / "job.toml", "[[step]]\nverb = 'check'")), "1. check: done"),
    ]:
        result = invoke_cli(*arguments, "--lake", lake)
        assert result.exit_code == (1 if arguments[0] == "accept" else 0), arguments
        assert expected_text in result.stdout, result.stdout
    assert isinstance(json.loads(invoke_cli("sql", "SELECT 1", "--lake", lake, "--json").stdout), dict)


@pytest.mark.long
def test_a_score_from_too_few_labels_is_not_displayed(lake, tmp_path, tiny_vit):
    result = siftlake.run(lake, create_class_directories(tmp_path / "images", 10), labels="folders", encoder=tiny_vit)
    assert (result.train.scores["test"].samples, result.train.scores["test"].accuracy) == (3, 1)
    job_result = siftlake.job(lake, "run", write_file(tmp_path / "job.toml", "[[step]]\nverb = 'evaluate'"))
    for text in (
        format_summary("run", result, {"lake": None}),
        invoke_cli("evaluate", "--by", "split", "--lake", lake).stdout,
        job_result.steps[0].message,
        (lake / "reports/images.html").read_text().partition("<h2>Models</h2>")[2].partition("</section>")[0],
    ):
        assert "only 3 labelled samples" in text
        assert "100.0%" not in text


def test_a_suggested_command_can_be_pasted(photos, tmp_path):
    lake = tmp_path / "my lake"
    run_id = json.loads(invoke_cli("ingest", photos, "--lake", lake, "--json").stdout)["run"]
    first_line = invoke_cli("undo", run_id, "--lake", lake).stdout.splitlines()[0]
    _, *suggested_arguments = shlex.split(first_line.split(": ")[1])
    assert invoke_cli(*suggested_arguments).exit_code == 0
    assert len(siftlake.sql(lake, "FROM samples")) == 12


def test_sql_output_formats(small_lake):
    def run_query(format_name):
        query = "SELECT '=1+1' AS a, sum(-2) AS b, [1] AS c"
        return invoke_cli("sql", query, "--format", format_name, "--lake", small_lake)

    assert json.loads(run_query("json").stdout) == [{"a": "=1+1", "b": -2, "c": [1]}]
    assert run_query("csv").stdout == "a,b,c\n'=1+1,-2,[1]\n"
    assert pl.read_parquet(io.BytesIO(run_query("parquet").stdout_bytes)).rows() == [("=1+1", -2, [1])]


def test_the_lake_option_overrides_the_environment_which_overrides_the_default(small_lake, tmp_path):
    environment = os.environ | {"SIFTLAKE_LAKE": "missing"}
    assert run_cli("history", cwd=tmp_path).returncode == 0
    assert run_cli("history", cwd=tmp_path, env=environment).returncode == 2
    assert run_cli("history", "--lake", small_lake, env=environment).returncode == 0
    assert run_cli("--lake", small_lake, "history", env=environment).returncode == 0


def test_exit_codes(small_lake, photos):
    rejected_query = run_cli("sql", "DROP VIEW samples", "--lake", small_lake, "--json")
    assert (rejected_query.returncode, len(rejected_query.stderr.splitlines())) == (2, 1)
    assert "read-only" in json.loads(rejected_query.stdout)["error"]
    assert run_cli("ingest").returncode == 2
    assert "must look like s3://" in run_cli("ingest", photos, "--lake", "gs://bucket/lake", cwd=photos.parent).stderr
    (photos / "red/000.png").unlink()
    failed_check = run_cli("check", "--lake", small_lake)
    assert failed_check.returncode == 1
    assert "red/000.png: missing" in failed_check.stdout


def test_control_characters_in_names_are_escaped(lake, tmp_path):
    write_file(tmp_path / "photos/\x1b[2J.png", create_image(0))
    siftlake.ingest(lake, tmp_path / "photos")
    assert "\\x1b[2J.png" in invoke_cli("sql", "SELECT path FROM samples", "--lake", lake).stdout


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [("siftlake tr", ["train"]), ("siftlake select --str", ["--strategy"]), ("siftlake export --no-", ["--no-images"])],
)
def test_shell_completion(command_line, expected):
    request = {
        "_SIFTLAKE_COMPLETE": "complete_bash",
        "COMP_WORDS": command_line,
        "COMP_CWORD": str(len(command_line.split()) - 1),
    }
    process = run_cli(env=os.environ | request)
    assert (process.returncode, process.stdout.split()) == (0, expected)


@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [
        (["--help"], {"numpy", "polars", "duckdb", "rich", "torch", "siftlake.pipelines"}),
        (["train", "--help"], {"numpy", "polars", "duckdb", "rich", "torch", "siftlake.pipelines"}),
        (["sql", "FROM samples"], {"faiss", "cv2", "sklearn", "pandas"}),
    ],
)
def test_commands_import_only_what_they_need(small_lake, arguments, forbidden_modules):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "siftlake", *arguments],
        cwd=small_lake.parent,
        capture_output=True,
        text=True,
        check=True,
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & forbidden_modules
