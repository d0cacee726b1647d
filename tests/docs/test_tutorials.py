"""Each tutorial's commands run in order. A tiny encoder and one epoch replace the default encoder and time budget."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from siftlake import defaults
from siftlake.cli.app import app
from tests.support.basics import query_value

ROOT = Path(__file__).parents[2]
QUICK_TRAINING = "--epochs 1 --size 64"


@pytest.fixture
def run_tutorial(tmp_path, monkeypatch, tiny_vit):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "tutorial").mkdir()
    monkeypatch.chdir(tmp_path / "tutorial")
    monkeypatch.setattr(defaults, "ENCODER", str(tiny_vit))

    def run_commands(page_name):
        page = (ROOT / "docs/tutorials" / page_name).read_text()
        for file_name, content in re.findall(r"`(\S+\.toml)`:\n\n```toml\n(.*?)```", page, re.DOTALL):
            Path(file_name).write_text(content)
        for line in re.findall(r"^\$ (.*)", page, re.MULTILINE):
            program, *arguments = shlex.split(re.sub(r"--minutes \d+", QUICK_TRAINING, line))
            if program == "python":
                runpy.run_path(arguments[0], run_name="__main__")
            elif program == "cp":
                shutil.copy(*arguments)
            else:
                assert program == "siftlake"
                result = CliRunner().invoke(app, arguments, catch_exceptions=False)
                assert result.exit_code == 0, f"{line}\n{result.output}"

    return run_commands


@pytest.mark.long
def test_classifying_unlabelled_photos(run_tutorial):
    run_tutorial("classify.md")
    assert query_value("lake", "SELECT count(*) FROM labels") == 190
    assert query_value("lake", "SELECT count(*) FROM predictions") == 600


@pytest.mark.long
def test_training_a_detector(run_tutorial):
    run_tutorial("detect.md")
    assert query_value("lake", "SELECT task FROM models WHERE current") == "detect"
    assert Path("predictions/predictions.csv").exists()
    assert Path("detector/model.onnx").exists()


@pytest.mark.long
def test_running_a_nightly_job(run_tutorial):
    run_tutorial("nightly-job.md")
    assert query_value("lake", "SELECT count(*) FROM runs WHERE verb = 'job' AND status = 'done'") == 2
    assert query_value("lake", "SELECT count(*) FROM models") == 1
