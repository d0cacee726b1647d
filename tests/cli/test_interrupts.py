"""Ctrl-C ends a command with exit code 130 and no traceback, at any point of its execution."""

import subprocess
import sys

import pytest

# Runs `history` through the entry point. `interrupt_on_import` calls a function while a module is being imported.
SCRIPT = """
import atexit, hashlib, os, signal, sys, threading, time
from siftlake.__main__ import main
from siftlake.cli import interrupts

interrupts.CLEANUP_TIMEOUT_SECONDS = 0.5

def send_interrupt(*_):
    signal.raise_signal(signal.SIGINT)

def interrupt_on_import(module, function):
    sys.addaudithook(lambda event, arguments: event == "import" and arguments[0] == module and function())

def suppress_interrupt(replacement=None):
    try:
        send_interrupt()
    except KeyboardInterrupt:
        if replacement:
            raise replacement from None

def interrupt_native_code():
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)

class Finalizer:
    __del__ = send_interrupt

{}
main()
"""
SCENARIOS = {
    "first_import": "interrupt_on_import('typer', send_interrupt)",
    "library_import": "interrupt_on_import('polars', send_interrupt)",
    "suppressed": "interrupt_on_import('polars', suppress_interrupt)",
    "suppressed_then_blocked": "interrupt_on_import('typer', lambda: suppress_interrupt() or time.sleep(600))",
    "converted": "interrupt_on_import('polars', lambda: suppress_interrupt(ImportError))",
    "converted_to_os_error": "interrupt_on_import('polars', lambda: suppress_interrupt(OSError))",
    "finalizer": "interrupt_on_import('typer', lambda: Finalizer() and None)",
    "native_code": "interrupt_on_import('typer', interrupt_native_code)",
    "exit_handler": "interrupt_on_import('typer', lambda: atexit.register(send_interrupt))",
}


def run_history(lake, scenario):
    command = [sys.executable, "-c", SCRIPT.format(scenario), "history", "--lake", lake]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_an_interrupt_exits_with_130(small_lake, scenario):
    process = run_history(small_lake, SCENARIOS[scenario])
    assert (process.returncode, process.stderr) == (130, "")


def test_other_exit_codes_and_output_are_preserved(small_lake):
    success, usage_error = run_history(small_lake, ""), run_history(small_lake / "missing", "")
    crash = run_history(small_lake, "interrupt_on_import('polars', lambda: 1 / 0)")
    assert (success.returncode, usage_error.returncode, crash.returncode) == (0, 2, 1)
    assert "ingest-" in success.stdout
    assert "ZeroDivisionError" in crash.stderr
