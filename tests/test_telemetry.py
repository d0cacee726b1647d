"""Third-party telemetry is disabled on import, unless the user has set its variable."""

import os
import subprocess
import sys

import pytest

from siftlake.telemetry import OPT_OUT_VARIABLES


def read_hub_constant(imports, **variables):
    cleared_names = {*OPT_OUT_VARIABLES, "DO_NOT_TRACK", "DISABLE_TELEMETRY"}
    environment = {name: value for name, value in os.environ.items() if name not in cleared_names} | variables
    program = f"import {imports}; print(huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY)"
    return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).strip()


@pytest.mark.parametrize(
    ("imports", "expected"),
    [
        ("huggingface_hub.constants", "False"),
        ("siftlake, huggingface_hub.constants", "True"),
        ("huggingface_hub.constants, siftlake", "True"),
    ],
)
def test_hub_telemetry_is_disabled_in_either_import_order(imports, expected):
    assert read_hub_constant(imports) == expected


def test_an_explicit_opt_in_is_respected():
    assert read_hub_constant("huggingface_hub.constants, siftlake", HF_HUB_DISABLE_TELEMETRY="0") == "False"
