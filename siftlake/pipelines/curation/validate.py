"""`validate`: check a data set against the built-in Great Expectations suite and the user's own."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Literal

import msgspec
import polars as pl

from siftlake.commands.curation import AuditOptions, ValidateOptions
from siftlake.commands.definition import define_command
from siftlake.errors import SiftlakeError, check_minimum
from siftlake.formats.expectation_suite import Suite, read_suite
from siftlake.lake.runs import filter_completed_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import LakeLike
from siftlake.lake.writing import DatasetOutcome
from siftlake.pipelines.curation.audit import audit
from siftlake.pipelines.curation.builtin_expectations import (
    TableExpectation,
    ValidationLimits,
    build_builtin_expectations,
    list_used_classes,
)
from siftlake.pipelines.datasets.annotation_loading import load_class_map
from siftlake.pipelines.datasets.dataset_scope import begin_selection_run, build_selection_filter, open_dataset
from siftlake.pipelines.datasets.user_sql import execute_user_sql

STORED_SETTINGS = ("where", "classes", "min_per_class", "max_noise", "label_set", "model", "exhaustive")


@dataclass(frozen=True)
class Check:
    name: str  # what is expected
    status: Literal["passed", "failed", "warned", "not run"]  # only `failed` fails the validation
    detail: str  # what was observed, or why the check did not run
    remedy: str | None = None  # how to fix a failed built-in check


@dataclass(frozen=True, kw_only=True)
class ValidateResult(DatasetOutcome):
    ok: bool  # whether no check failed
    checks: list[Check]  # the built-in checks, then those of each suite
    classes: list[str]  # if `ok`, the classes that the next validation allows by default


def validate_check_options(options: ValidateOptions) -> None:
    check_minimum("--min-per-class", options.min_per_class, 0)
    if not 0 <= options.max_noise <= 1:
        raise SiftlakeError(f"--max-noise must be a fraction from 0 to 1, not {options.max_noise:g}.")
    for suite in _read_suites(options).values():
        from siftlake.curation.expectations import build_expectation

        for entry in suite.expectations:
            build_expectation(entry.type, entry.kwargs)


@define_command(ValidateOptions, validate_check_options)
def validate(lake: LakeLike, options: ValidateOptions) -> ValidateResult:
    """Bring the audit up to date, then run the built-in checks and those of each `suite` file.

    `classes` are the allowed classes; by default, those of the last validation that passed.
    """
    where, label_set, seed, progress = options.where, options.label_set, options.seed, options.progress
    suites = _read_suites(options)
    lake, dataset = open_dataset(lake, options.dataset, where)
    audit_arguments = options.get_arguments(AuditOptions)
    audit_arguments.update(dataset=dataset, where=None)
    audit_result = audit(lake, **audit_arguments)
    settings = {name: getattr(options, name) for name in STORED_SETTINGS} | {"suites": msgspec.to_builtins(suites)}
    with begin_selection_run(
        lake, "validate", dataset, settings, ("issues", "object_issues"), progress, seed=seed
    ) as run:
        # A suite's query may read any view, so a result with suites is never reused.
        if not suites and (previous_result := run.find_reusable_outcome(ValidateResult)):
            return previous_result
        progress("Validating", 0, 0)
        snapshot = run.get_snapshot()
        selected = snapshot.query_frame("SELECT id FROM _present").filter(build_selection_filter(snapshot, where))
        used_classes = list_used_classes(snapshot, label_set)
        allowed_classes = (
            _parse_class_names(options.classes, used_classes)
            if options.classes
            else _load_validated_classes(snapshot, label_set)
        )
        limits = ValidationLimits(allowed_classes, options.min_per_class, options.max_noise)
        expectations = [
            *build_builtin_expectations(snapshot, selected, label_set, limits, audit_result),
            *_build_suite_expectations(snapshot, selected, suites, label_set),
        ]
        checks = list(_run_expectations(expectations))
        result = ValidateResult(
            dataset=dataset,
            ok=all(check.status != "failed" for check in checks),
            checks=checks,
            classes=sorted({*used_classes, *(allowed_classes or ())}),
        )
        return run.finish(result, even_if_empty=True)


def _read_suites(options: ValidateOptions) -> dict[str, Suite]:
    """Return the suites by absolute path."""
    arguments = [options.suite] if isinstance(options.suite, str | PathLike) else options.suite or ()
    paths = [Path(argument).expanduser().resolve() for argument in arguments]
    return {str(path): read_suite(path) for path in paths}


def _parse_class_names(classes: Sequence[str], used_classes: list[str]) -> list[str]:
    """Split each value of `classes` at its commas, unless it is the name of one of `used_classes`."""
    values = [classes] if isinstance(classes, str) else classes
    return [name.strip() for value in values for name in ([value] if value in used_classes else value.split(","))]


def _load_validated_classes(snapshot: Snapshot, label_set: str) -> list[str] | None:
    """Return the classes of the last passed validation of the whole data set, under their current names."""
    for run in reversed(filter_completed_runs(snapshot.runs, "validate", snapshot.dataset)):
        if run.settings["label_set"] == label_set and run.outcome["ok"] and not run.settings["where"]:
            renames = load_class_map(snapshot, label_set)
            return [renames.get(name, name) for name in run.outcome["classes"]]
    return None


def _build_suite_expectations(
    snapshot: Snapshot, selected: pl.DataFrame, suites: dict[str, Suite], label_set: str
) -> Iterator[TableExpectation]:
    tables: dict[str | None, pl.DataFrame] = {}
    for path, suite in suites.items():
        for entry in suite.expectations:
            query = next((meta.query for meta in (entry.meta, suite.meta) if meta and meta.query), None)
            if query not in tables:
                tables[query] = (
                    execute_user_sql(snapshot, query) if query else _load_sample_table(snapshot, selected, label_set)
                )
            arguments = ", ".join(f"{key}={value}" for key, value in entry.kwargs.items())
            description = entry.description or f"{entry.type}({arguments[:120]})"
            yield TableExpectation(
                f"{Path(path).name}: {description}",
                tables[query],
                entry.type,
                entry.kwargs,
                fails_if_empty=True,
                only_warns=entry.severity != "critical",
            )


def _load_sample_table(snapshot: Snapshot, selected: pl.DataFrame, label_set: str) -> pl.DataFrame:
    """Return `samples` with its label and a column per key of `meta`, which is numeric if all its values are."""
    rows = snapshot.query_frame(
        """
        SELECT s.*, label, source, annotator, withheld FROM samples s SEMI JOIN selected USING (id)
        LEFT JOIN (FROM _class_labels WHERE label_set = ?) ON id = sample_id ORDER BY path""",
        label_set,
        selected=selected,
    )
    metadata = [json.loads(text) for text in rows["meta"]]
    for key in sorted({key for entry in metadata for key in entry} - set(rows.columns)):
        column = pl.Series(key, [entry.get(key) for entry in metadata], pl.String, strict=False)
        is_numeric = column.str.contains(r"^-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?$").all()
        rows = rows.with_columns(column.cast(pl.Float64) if is_numeric else column)
    return rows


def _run_expectations(expectations: list[TableExpectation]) -> Iterator[Check]:
    from siftlake.curation.expectations import ExpectationRunner, build_expectation

    runner = ExpectationRunner()
    for expectation in expectations:
        if expectation.skip_reason:
            yield Check(expectation.name, "not run", expectation.skip_reason)
            continue
        table = expectation.table.to_pandas()
        if index_column := next((name for name in ("path", "sample_id", "label") if name in table), None):
            table = table.set_index(table[index_column].rename(None))
        result = runner.run_expectation(table, build_expectation(expectation.type, expectation.kwargs))
        if result.status == "passed":
            yield Check(expectation.name, "passed", result.detail)
        elif result.status == "empty" and not expectation.fails_if_empty:
            yield Check(expectation.name, "not run", result.detail)
        else:
            yield Check(
                expectation.name, "warned" if expectation.only_warns else "failed", result.detail, expectation.remedy
            )
