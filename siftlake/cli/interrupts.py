"""Makes Ctrl-C end a command with exit code 130 at any point of its execution. Imports only the standard library."""

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

EXIT_CODE = 128 + signal.SIGINT
CLEANUP_TIMEOUT_SECONDS = 5
SHOW_CURSOR = b"\x1b[?25h"

_interrupted = False
_watchdog_enabled = True


def raise_if_interrupted() -> None:
    """Raise KeyboardInterrupt if a SIGINT has arrived, in case a library suppressed the first one."""
    if _interrupted:
        raise KeyboardInterrupt


@contextmanager
def handle_interrupts() -> Iterator[None]:
    """End the block with SystemExit(130) after a SIGINT, even if a library suppressed or replaced the exception."""
    signal.signal(signal.SIGINT, _raise_interrupt)
    try:
        yield
    except BaseException as error:
        if not (_interrupted or isinstance(error, KeyboardInterrupt)):
            raise
        sys.exit(EXIT_CODE)
    if _interrupted:
        sys.exit(EXIT_CODE)


@contextmanager
def allow_graceful_stop() -> Iterator[None]:
    """Treat Ctrl-C as the normal way to stop a server: its shutdown has no timeout, and it exits with code 0."""
    global _interrupted, _watchdog_enabled
    _watchdog_enabled = False
    yield
    _interrupted = False


@contextmanager
def control_process_exit() -> Iterator[None]:
    """Extend `handle_interrupts` to native code, `atexit` handlers and finalization.

    The process ends in its last `atexit` handler, since finalization restores the default SIGINT action.
    """
    exit_code = 1  # of an unhandled exception
    try:
        with handle_interrupts():
            atexit.register(lambda: _exit_process(exit_code))
            sys.unraisablehook = _report_unraisable
            _start_watchdog()
            yield
        exit_code = 0
    except SystemExit as error:
        exit_code = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise
    finally:
        signal.signal(signal.SIGINT, _record_interrupt)


def _record_interrupt(*_: object) -> None:
    global _interrupted
    _interrupted = True


def _raise_interrupt(*_: object) -> None:
    _record_interrupt()
    raise KeyboardInterrupt


def _report_unraisable(arguments: "sys.UnraisableHookArgs") -> None:
    if not _interrupted:
        sys.__unraisablehook__(arguments)


def _start_watchdog() -> None:
    """Start a thread that ends the process CLEANUP_TIMEOUT_SECONDS after a SIGINT, even during native code.

    Python runs a signal handler only between bytecodes, but writes to the wakeup descriptor immediately.
    """

    def exit_after_timeout() -> None:
        while os.read(read_descriptor, 1)[0] != signal.SIGINT or not _watchdog_enabled:
            pass
        _record_interrupt()
        time.sleep(CLEANUP_TIMEOUT_SECONDS)
        if os.isatty(2):
            os.write(2, SHOW_CURSOR + b"\n")  # the progress bar hides it
        os._exit(EXIT_CODE)

    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    signal.set_wakeup_fd(write_descriptor, warn_on_full_buffer=False)
    threading.Thread(target=exit_after_timeout, name="interrupt-watchdog", daemon=True).start()


def _exit_process(exit_code: int) -> NoReturn:
    try:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(ValueError):  # the stream is closed
                stream.flush()
    except OSError as error:
        exit_code = exit_code or 2
        if not isinstance(error, BrokenPipeError):
            os.write(2, f"siftlake: could not write the output: {error}\n".encode())
    finally:
        os._exit(EXIT_CODE if _interrupted else exit_code)
