"""Prompt release of the resources that a command leaves in reference cycles.

An idle process, such as a notebook, may never run the garbage collector, and other processes wait for its leases.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakSet

_resources = ContextVar[WeakSet[object] | None]("resources", default=None)


def track_resource(resource: object) -> None:
    """Register `resource`, which is released when it is garbage-collected, with the running command."""
    if (resources := _resources.get()) is not None:
        resources.add(resource)


@contextmanager
def collect_resources() -> Iterator[None]:
    """Run the garbage collector after the block if a resource that was tracked in it still exists."""
    resources = WeakSet[object]()
    token = _resources.set(resources)
    try:
        yield
    finally:
        _resources.reset(token)
    if resources:
        gc.collect()
