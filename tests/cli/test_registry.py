"""The registry agrees with the Python API, the command line, jobs and the summaries."""

import ast
import inspect
from dataclasses import MISSING, dataclass
from pathlib import Path

import pytest
from typer.main import get_command

import siftlake
from siftlake import SiftlakeError, devices
from siftlake.cli.app import app
from siftlake.cli.summaries import FORMATTERS, NEXT_COMMANDS
from siftlake.commands.definition import define_command
from siftlake.commands.registry import COMMANDS
from siftlake.commands.shared import DeviceOption
from siftlake.pipelines.jobs import config, step_execution

CLI_COMMANDS = [name for name, spec in COMMANDS.items() if spec.in_cli]


def test_the_package_exports_exactly_the_registered_commands():
    assert set(siftlake.__all__) == {"SiftlakeError", *COMMANDS}


def test_type_checkers_import_each_command_from_its_registered_module():
    syntax_tree = ast.parse(Path(siftlake.__file__).read_text())
    imports = [node for node in ast.walk(syntax_tree) if isinstance(node, ast.ImportFrom)]
    modules = {alias.name: node.module for node in imports for alias in node.names if alias.name in COMMANDS}
    assert modules == {name: f"siftlake.{spec.module}" for name, spec in COMMANDS.items()}


def test_every_cli_command_has_a_summary():
    assert list(get_command(app).commands) == [COMMANDS[name].cli_name for name in CLI_COMMANDS]
    assert set(FORMATTERS) == set(CLI_COMMANDS) - {"sql"}  # sql prints its rows
    assert {*NEXT_COMMANDS, *NEXT_COMMANDS.values()} <= set(CLI_COMMANDS)


def test_job_rules_name_only_commands_that_jobs_allow():
    assert set(config.JOB_COMMANDS) <= set(FORMATTERS)
    assert set(config.JOB_COMMANDS) >= {
        *config.REFERABLE_COMMANDS,
        *step_execution.INPUT_TABLES,
        *step_execution.UNRECORDED_COMMANDS,
        *step_execution.COMMANDS_WITHOUT_DATASET,
    }


@pytest.mark.parametrize("name", COMMANDS)
def test_a_function_takes_the_lake_and_its_registered_options(name):
    function = getattr(siftlake, name)
    options_class = COMMANDS[name].options_class
    assert list(inspect.signature(function).parameters) == ["lake", *inspect.signature(options_class).parameters]
    assert callable(function.validate)
    assert function.__doc__
    assert COMMANDS[name].summary.endswith(".")


@pytest.mark.parametrize("name", CLI_COMMANDS)
def test_the_cli_has_the_options_and_defaults_of_the_function(name):
    cli_only_names = {"lake", "json", "format"} if name == "sql" else {"lake", "json"}
    cli_defaults = {
        option.name: MISSING if option.required else option.default
        for option in get_command(app).commands[COMMANDS[name].cli_name].params
        if option.name not in cli_only_names
    }
    python_defaults = {
        parameter.name: MISSING if parameter.default is parameter.empty else parameter.default
        for parameter in inspect.signature(getattr(siftlake, name)).parameters.values()
        if parameter.name not in ("lake", "progress")
    }
    assert cli_defaults == python_defaults


def test_an_invalid_call_names_the_command(lake):
    with pytest.raises(TypeError, match=r"^audit\(\) got an unexpected keyword argument 'sed'"):
        siftlake.audit(lake, sed=1)
    with pytest.raises(TypeError, match=r"^undo\(\) missing 1 required positional argument: 'run'"):
        siftlake.undo(lake)


def test_bounds_are_checked_without_a_lake():
    with pytest.raises(SiftlakeError, match="seed must be from 0 to"):
        siftlake.audit.validate(seed=-1)


def test_a_nested_command_inherits_the_device_unless_it_names_one(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class ProbeOptions(DeviceOption):
        """Report whether FAISS may use a GPU."""

    @define_command(ProbeOptions)
    def probe_gpu(lake, options):
        return devices.can_faiss_use_gpu()

    @define_command(ProbeOptions)
    def probe_gpu_twice(lake, options):
        return probe_gpu(lake), probe_gpu(lake, device="auto")

    monkeypatch.setattr(devices, "_has_cuda_driver", lambda: True)
    monkeypatch.setattr(devices, "_probe_faiss_gpu", lambda: True)
    assert probe_gpu_twice(None, device="cpu") == (False, True)
