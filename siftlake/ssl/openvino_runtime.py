"""Imports OpenVINO's runtime without its model converter, which sends telemetry when it is imported."""

import sys

CONVERTER_MODULE = "openvino.tools.ovc"

_is_blocked = sys.modules.setdefault(CONVERTER_MODULE, None) is None  # type: ignore[arg-type]
try:
    import openvino as runtime
    import openvino.opset13 as ops
finally:
    if _is_blocked:
        del sys.modules[CONVERTER_MODULE]

__all__ = ["ops", "runtime"]
