"""Runs Great Expectations on in-memory tables, with its analytics turned off."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import great_expectations as gx
from great_expectations.data_context.types import base
from great_expectations.exceptions import GreatExpectationsError
from great_expectations.expectations.expectation_configuration import ExpectationConfiguration

from siftlake.errors import SiftlakeError

MAX_EXAMPLES = 5
type Table = Any  # a pandas DataFrame whose index names its rows


@dataclass(frozen=True)
class ExpectationResult:
    status: Literal["passed", "failed", "empty"]  # Great Expectations itself passes a column that has no values
    detail: str


def build_expectation(expectation_type: str, arguments: Mapping[str, Any]) -> Any:
    """Return the expectation, or raise SiftlakeError. A Great Expectations suite would silently drop an invalid one."""
    try:
        return ExpectationConfiguration(expectation_type, dict(arguments)).to_domain_obj()
    except (GreatExpectationsError, ValueError, TypeError) as error:
        message = " ".join(str(error).split())
        raise SiftlakeError(f"The expectation {expectation_type!r} cannot be used: {message}") from error


class ExpectationRunner:
    """An ephemeral Great Expectations context."""

    def __init__(self) -> None:
        config = base.DataContextConfig(
            analytics_enabled=False,
            progress_bars=base.ProgressBarsConfig(globally=False),
            store_backend_defaults=base.InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
        )
        source = gx.get_context(mode="ephemeral", project_config=config).data_sources.add_pandas("lake")
        self._batch_definition = source.add_dataframe_asset("table").add_batch_definition_whole_dataframe("whole")

    def run_expectation(self, table: Table, expectation: Any) -> ExpectationResult:
        """Validate `table` against `expectation`, a result of `build_expectation`."""
        outcome = self._batch_definition.get_batch({"dataframe": table}).validate(expectation, result_format="SUMMARY")
        if message := _find_exception_message(outcome.exception_info or {}):
            return ExpectationResult("failed", f"it could not be evaluated: {' '.join(str(message).split())}")
        if "element_count" in outcome.result:
            return _summarise_row_results(outcome.result, outcome.success)
        if table.empty and "row_count" not in expectation.expectation_type:
            return ExpectationResult("empty" if outcome.success else "failed", "there are no rows")
        has_value = "observed_value" in outcome.result
        detail = f"found {_format_value(outcome.result['observed_value'])}" if has_value else ""
        return ExpectationResult("passed" if outcome.success else "failed", detail)


def _find_exception_message(exception_info: Mapping[str, Any]) -> str | None:
    """The message is either at the top level or in the entry of one metric."""
    entries = [exception_info, *(entry for entry in exception_info.values() if hasattr(entry, "get"))]
    return next((entry["exception_message"] for entry in entries if entry.get("exception_message")), None)


def _summarise_row_results(result: Mapping[str, Any], is_success: bool) -> ExpectationResult:
    checked_count = result["element_count"] - (result.get("missing_count") or 0)
    if not checked_count:
        return ExpectationResult("empty", "there are no values to check")
    rows = zip(result.get("partial_unexpected_index_list", ()), result["partial_unexpected_list"], strict=False)
    examples = ", ".join(f"{name} ({_format_value(value)})" for name, value in list(rows)[:MAX_EXAMPLES])
    failed_count = result["unexpected_count"]
    detail = f"{failed_count:,} of {checked_count:,} are not: {examples}" if failed_count else f"all {checked_count:,}"
    return ExpectationResult("passed" if is_success else "failed", detail)


def _format_value(value: object) -> str:
    if value is None or value != value:  # NaN and NaT differ from themselves
        return "none"
    return f"{value:.4g}" if isinstance(value, float) else str(value)[:200]
