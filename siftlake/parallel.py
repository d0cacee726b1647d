"""An ordered, multithreaded `map` with bounded memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import batched

THREAD_COUNT_VARIABLE = "SIFTLAKE_THREADS"  # set in a cluster's workers, which share their node's cores
PREFETCHED_CHUNKS_PER_THREAD = 4
NEGLIGIBLE_BUDGET_FRACTION = 1 / 256

_current_task = threading.local()  # `reservations`: the amount of each TaskBudget that this thread's item holds


class TaskBudget:
    """A quantity, such as bytes of memory, that the concurrent items of every `map_in_threads` share."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._reserved_amount = 0
        self._condition = threading.Condition()

    def reserve(self, amount: int, *, is_outermost: bool = False) -> None:
        """Wait until `amount` is free, and hold it until the current item is done. Elsewhere, do nothing.

        To rule out deadlocks, an item that already holds this budget does not wait, nor does one that holds any
        budget if `is_outermost`.
        """
        reservations = getattr(_current_task, "reservations", None)
        if reservations is None or amount < NEGLIGIBLE_BUDGET_FRACTION * self._capacity:
            return
        amount = min(amount, self._capacity)
        with self._condition:
            if not (reservations if is_outermost else self in reservations):
                self._condition.wait_for(lambda: self._reserved_amount + amount <= self._capacity)
            increase = max(0, amount - reservations.get(self, 0))
            reservations[self] = reservations.get(self, 0) + increase
            self._reserved_amount += increase

    def release(self, amount: int) -> None:
        with self._condition:
            self._reserved_amount -= amount
            self._condition.notify_all()


def get_core_count() -> int:
    """Return the number of cores that this process may use."""
    if THREAD_COUNT_VARIABLE in os.environ:
        return int(os.environ[THREAD_COUNT_VARIABLE])
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], chunk_size: int = 1, max_threads: int | None = None
) -> Iterator[R]:
    """Yield `function(item)` for each of `items`, in order, on `max_threads` threads (by default one per core).

    Each task covers `chunk_size` items. Only a few tasks per thread run ahead of the consumer, so `items` may be
    infinite. `ThreadPoolExecutor.map` ignores its `chunksize`, and before Python 3.14 it consumes all items at once.
    """
    thread_count = max_threads or get_core_count()
    pending: deque[Future[list[R]]] = deque()
    executor = ThreadPoolExecutor(thread_count)
    try:
        for batch in batched(items, chunk_size):
            pending.append(executor.submit(list, map(partial(_process_item, function), batch)))
            if len(pending) > PREFETCHED_CHUNKS_PER_THREAD * thread_count:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


def _process_item[T, R](function: Callable[[T], R], item: T) -> R:
    reservations: dict[TaskBudget, int] = {}
    _current_task.reservations = reservations
    try:
        return function(item)
    finally:
        for budget, amount in reservations.items():
            budget.release(amount)
