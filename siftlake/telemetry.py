"""Turns off the usage reports of third-party libraries."""

import os
import sys

OPT_OUT_VARIABLES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
HUB_VARIABLE = "HF_HUB_DISABLE_TELEMETRY"
# Each of these modules copies HUB_VARIABLE into a constant of the same name when it is imported.
HUB_MODULES = ("huggingface_hub.constants", "diffusers.utils.hub_utils")


def disable_telemetry() -> None:
    """Set each opt-out variable that the user has not set, and apply it to libraries that are already imported."""
    if HUB_VARIABLE not in os.environ:
        for module_name in sys.modules.keys() & HUB_MODULES:
            setattr(sys.modules[module_name], HUB_VARIABLE, True)
    for name, value in OPT_OUT_VARIABLES.items():
        os.environ.setdefault(name, value)
