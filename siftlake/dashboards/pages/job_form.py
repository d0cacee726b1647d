"""The form that starts a background job. Descriptions, choices and defaults come from the command registry."""

from typing import Any

import streamlit as st

from siftlake import defaults
from siftlake.commands.base import Option
from siftlake.commands.registry import COMMANDS
from siftlake.dashboards.pages.job_status import launch_job
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.widgets import escape_markdown

# command -> the options that get an input
FORM_OPTIONS = {
    "train": ("minutes", "task"),
    "pretrain": ("minutes", "method"),
    "fill": ("minutes", "method"),
    "predict": (),
    "accept": ("error",),
    "clean": ("policy",),
    "validate": (),
    "simulate": (),
}
# What a command uses when the option is None, its declared default.
IMPLICIT_DEFAULTS = {"minutes": defaults.MINUTES}


def render_job_form(view: DatasetView) -> None:
    command = st.selectbox("Job", FORM_OPTIONS)
    options_class = COMMANDS[command].options_class
    st.caption(escape_markdown(COMMANDS[command].summary))
    declarations = {field.name: (option, field.default) for field, option in options_class.list_options()}
    values = {name: _render_option_input(name, *declarations[name]) for name in FORM_OPTIONS[command]}
    if "subset" in declarations and (names := view.list_subsets()):
        values["subset"] = st.selectbox("Subset", names, None, placeholder="All samples")
    if st.button("Start", type="primary"):
        launch_job(view.reader.lake, command, **values, **view.get_job_options(command))


def _render_option_input(name: str, option: Option, default: Any) -> Any:
    """Render a select box if the option's metavar lists choices, as in `a|b`, and otherwise a number input."""
    if default is None:
        default = IMPLICIT_DEFAULTS.get(name)
    if "|" not in (option.metavar or ""):
        return st.number_input(name.capitalize(), 0.0, value=default, format="%g")
    choices = list(dict.fromkeys([default, *str(option.metavar).split("|")]))
    return st.selectbox(name.capitalize(), choices, format_func=lambda choice: choice or "inferred from the labels")
