"""Reads a job file, and reports every error in it that can be found before a step runs."""

import difflib
import tomllib
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, replace
from datetime import datetime
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any, get_origin
from zoneinfo import ZoneInfo, available_timezones

import msgspec
from cronsim import CronSim, CronSimError

from siftlake.commands.base import PathArgument, list_value_types
from siftlake.commands.registry import COMMANDS
from siftlake.errors import SiftlakeError, format_names, get_first_line
from siftlake.lake.sql_guard import check_condition
from siftlake.s3 import is_url, validate_url

JOB_COMMANDS = [name for name, spec in COMMANDS.items() if spec.in_jobs]
JOB_LEVEL_OPTIONS = ("dataset", "label_set", "seed")  # set once at the top, for every step that accepts them
OUTPUT_DIRECTORY_OPTIONS = ("folder", "out")
ENCODER_OPTIONS = ("encoder", "backbone", "checkpoint")  # a path if it exists, else a model's name or a run id
LABELS_KEYWORDS = ("folders", "none")  # the values of `labels` that are not paths
REFERABLE_COMMANDS = ("pretrain", "train")  # `{train}` stands for the run of the nearest earlier `train` step


class JobDocument(msgspec.Struct):
    """The top-level keys of a job file."""

    step: list[dict[str, Any]]
    lake: str | None = None
    dataset: str | None = None
    label_set: str | None = None
    seed: int | None = None
    schedule: str | None = None
    timezone: str | None = None


@dataclass(frozen=True)
class Step:
    """One validated `[[step]]`. The field names are stored in the settings of the job's run."""

    verb: str  # the command's name
    options: dict[str, Any]  # its keyword arguments, with absolute paths
    always: bool  # whether it runs even after an earlier step has returned a failure

    def list_references(self) -> list[str]:
        """Return the commands whose runs the options refer to, as in `model = "{train}"`."""
        values = [item for value in self.options.values() for item in _wrap_in_list(value)]
        return [command for command in REFERABLE_COMMANDS if format_reference(command) in values]

    def resolve_references(self, run_ids: Mapping[str, str]) -> "Step":
        """Return a copy in which each `{command}`, alone or in a list, is replaced by `run_ids[command]`."""
        replacements = {format_reference(command): run_id for command, run_id in run_ids.items()}

        def resolve_value(value: Any) -> Any:
            if isinstance(value, list):
                return [resolve_value(item) for item in value]
            return replacements.get(value, value) if isinstance(value, str) else value

        return replace(self, options={name: resolve_value(value) for name, value in self.options.items()})


@dataclass(frozen=True)
class JobConfig:
    """A validated job file."""

    path: Path
    steps: list[Step]
    lake: str | None  # an absolute path or a URL
    dataset: str | None
    schedule: str | None  # a cron expression
    timezone: str | None


def format_reference(command: str) -> str:
    """Return the placeholder that stands for the run of an earlier step with this command."""
    return f"{{{command}}}"


def read_job(file: PathArgument) -> JobConfig:
    """Parse and validate the job file `file`. Relative paths in it are resolved against its directory."""
    path = Path(file).expanduser().resolve()
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        _check_names("key", content, JobDocument.__struct_fields__)
        document = msgspec.convert(content, JobDocument)
        _check_schedule(document)
        steps = _parse_steps(document, path.parent)
    except (SiftlakeError, OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        cause = getattr(error, "strerror", None) or get_first_line(error)
        raise SiftlakeError(f"{path.name} cannot be run. {cause}{'' if cause.endswith('?') else '.'}") from error
    lake = document.lake
    if lake and not is_url(lake):
        lake = str(path.parent / Path(lake).expanduser())
    return JobConfig(path, steps, lake, document.dataset, document.schedule, document.timezone)


def _check_names(description: str, names: Iterable[str], valid_names: Collection[str]) -> None:
    """Raise SiftlakeError, with the closest valid name, for the first of `names` that is not in `valid_names`."""
    for name in names:
        if name not in valid_names:
            matches = difflib.get_close_matches(name, valid_names, 1)
            hint = f"Did you mean {matches[0]!r}?" if matches else f"Choose one of {format_names(valid_names, 20)}"
            raise SiftlakeError(f"Unknown {description} {name!r}. {hint}")


def _check_schedule(document: JobDocument) -> None:
    if document.timezone is not None:
        _check_names("time zone", [document.timezone], sorted(available_timezones()))
    if document.schedule is not None:
        try:
            next(CronSim(document.schedule, datetime.now(ZoneInfo(document.timezone or "UTC"))))
        except (CronSimError, StopIteration) as error:
            raise SiftlakeError(
                f"The schedule {document.schedule!r} is not a cron expression that matches any date: {error}"
            ) from error


def _parse_steps(document: JobDocument, base_directory: Path) -> list[Step]:
    if not document.step:
        raise SiftlakeError("It has no [[step]].")
    steps: list[Step] = []
    for number, table in enumerate(document.step, 1):
        try:
            step = _parse_step(table, document, base_directory)
        except (SiftlakeError, msgspec.ValidationError) as error:
            raise SiftlakeError(f"Step {number}: {error}") from error
        for command in step.list_references():
            if all(earlier_step.verb != command for earlier_step in steps):
                raise SiftlakeError(
                    f"Step {number} refers to {format_reference(command)}, but no {command} step comes before it."
                )
        steps.append(step)
    return steps


def _parse_step(table: dict[str, Any], document: JobDocument, base_directory: Path) -> Step:
    """Check one `[[step]]` table against its command's options class and validator."""
    values = {key.replace("-", "_"): value for key, value in table.items()}
    command = str(values.pop("verb", "")).replace("-", "_")
    always = msgspec.convert(values.pop("always", False), bool)
    _check_names("verb", [command], JOB_COMMANDS)
    spec = COMMANDS[command]
    fields = {field.name: field for field, _ in spec.options_class.list_options()}
    _check_names(f"option of {command}", values, [*fields, "always"])

    job_level_values = {name: getattr(document, name) for name in JOB_LEVEL_OPTIONS if name in fields}
    values = {name: value for name, value in job_level_values.items() if value is not None} | values
    if missing_names := [name for name, field in fields.items() if field.default is MISSING and name not in values]:
        raise SiftlakeError(f"{command} needs {format_names(missing_names)}")

    options = {
        name: _convert_value(name, value, list_value_types(fields[name]), base_directory)
        for name, value in values.items()
    }
    if options.get("where"):
        check_condition(options["where"])
    spec.load_function().validate(**options)
    return Step(command, options, always)


def _convert_value(name: str, value: Any, value_types: Sequence[Any], base_directory: Path) -> Any:
    """Convert `value` to one of `value_types`, and make paths absolute. A single value may stand for a list."""
    is_path = any(get_origin(value_type) is PathLike for value_type in value_types)
    if is_path:  # TOML has no path type
        accepts_list = any(get_origin(value_type) is Sequence for value_type in value_types)
        value_types = [str, list[str]] if accepts_list else [str]
    for candidate, value_type in product((value, _wrap_in_list(value)), value_types):
        with suppress(msgspec.ValidationError):
            converted = msgspec.convert(candidate, value_type)
            if not is_path:
                return converted
            if isinstance(converted, list):
                return [_resolve_path(name, text, base_directory) for text in converted]
            return _resolve_path(name, converted, base_directory)
    raise SiftlakeError(f"{name} cannot be {value!r}")


def _wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _resolve_path(option_name: str, text: str, base_directory: Path) -> str:
    if is_url(text):
        return validate_url(text)
    if option_name == "labels" and text in LABELS_KEYWORDS:
        return text
    path = base_directory / Path(text).expanduser()
    if option_name == "classes" and not path.is_file():  # a class name
        return text
    if option_name in OUTPUT_DIRECTORY_OPTIONS or path.exists():
        return str(path)
    if option_name in ENCODER_OPTIONS:
        return text
    raise SiftlakeError(f"{option_name} is {path}, which does not exist")
