"""Mapping a function over a stream of items, either in this process or in batches on a Ray cluster."""

import logging
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from typing import Any, NamedTuple

from siftlake.errors import SiftlakeError, get_first_line
from siftlake.parallel import THREAD_COUNT_VARIABLE
from siftlake.version import VERSION

type BatchFunction[T, R] = Callable[[Iterable[T]], Iterable[R]]

MIN_BATCHES_PER_WORKER = 8  # so that the workers finish together, and little work is repeated if one dies
MAX_SUBMITTED_BATCHES_PER_WORKER = 1024  # bounds the number of items in memory
CONNECT_TIMEOUT_SECONDS = 5
SCHEDULING_TIMEOUT_SECONDS = 300  # long enough for an autoscaler to start a node


class WorkerPlan(NamedTuple):
    """The number of Ray actors, and the resources that each reserves."""

    worker_count: int
    cpus: float
    gpus: int


def plan_workers(node_resources: Sequence[Mapping[str, float]], use_gpus: bool) -> WorkerPlan:
    """Return one worker per GPU, with a CPU share that every GPU node can give, or else one worker per CPU."""
    gpu_nodes = [node for node in node_resources if use_gpus and node.get("GPU", 0) >= 1]
    if not gpu_nodes:
        return WorkerPlan(max(1, sum(int(node.get("CPU", 0)) for node in node_resources)), 1, 0)
    cpus = min(node.get("CPU", 0) // node["GPU"] for node in gpu_nodes)
    return WorkerPlan(sum(int(node["GPU"]) for node in gpu_nodes), cpus, 1)


@dataclass(frozen=True)
class Cluster:
    """Where batches are processed."""

    address: str | None = None  # of a Ray cluster; None means this process
    shared_paths: Sequence[str] = ()  # paths that every node must be able to access
    use_gpus: bool = False  # whether each worker reserves a GPU, if the cluster has any

    def map_batches[T, R](
        self, function: BatchFunction[T, R], items: Iterable[T], item_count: int, max_batch_size: int
    ) -> Iterable[R]:
        """Return, in order, the results of `function` for `items`, of which there are about `item_count`.

        Each worker keeps its copy of `function`, including any model that it has loaded. A batch may be processed
        twice, so `function` must write only content-addressed files.
        """
        if self.address is None:
            return function(items)
        return self._map_on_ray(function, items, item_count, max_batch_size)

    def _map_on_ray[T, R](
        self, function: BatchFunction[T, R], items: Iterable[T], item_count: int, max_batch_size: int
    ) -> Iterator[R]:
        if not item_count:
            return
        with _connect_to_ray(str(self.address)) as ray:
            from ray import cloudpickle

            plan = plan_workers([node["Resources"] for node in ray.nodes() if node["Alive"]], self.use_gpus)
            _wait_for_resources(ray, plan)
            thread_count = max(1, int(plan.cpus))
            batch_size = max(1, min(max_batch_size, item_count // (MIN_BATCHES_PER_WORKER * plan.worker_count)))
            shared_paths = [path for path in self.shared_paths if os.path.exists(path)]
            pickled_batches = map(cloudpickle.dumps, batched(items, batch_size))
            for submission in batched(pickled_batches, MAX_SUBMITTED_BATCHES_PER_WORKER * plan.worker_count):
                rows = [{"data": pickled_batch} for pickled_batch in submission]
                outputs = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
                    _Worker,
                    fn_constructor_args=(cloudpickle.dumps(function), shared_paths, thread_count, VERSION),
                    compute=ray.data.ActorPoolStrategy(min_size=1, max_size=plan.worker_count),
                    num_cpus=plan.cpus,
                    num_gpus=plan.gpus,
                )
                for row in outputs.iter_rows():
                    results = cloudpickle.loads(row["data"])
                    if isinstance(results, str):
                        raise SiftlakeError(results)
                    yield from results


class _Worker:
    """A Ray actor that maps a pickled batch to its pickled list of results, or to the message of a SiftlakeError."""

    def __init__(self, pickled_function: bytes, shared_paths: list[str], thread_count: int, version: str) -> None:
        os.environ[THREAD_COUNT_VARIABLE] = str(thread_count)
        self._pickled_function = pickled_function
        self._function: Any = None
        self._shared_paths = shared_paths
        self._driver_version = version

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        from ray import cloudpickle

        try:
            self._check_node()
            if self._function is None:
                self._function = cloudpickle.loads(self._pickled_function)
            results = list(self._function(cloudpickle.loads(row["data"])))
        except SiftlakeError as error:
            return {"data": cloudpickle.dumps(str(error))}
        return {"data": cloudpickle.dumps(results)}

    def _check_node(self) -> None:
        if self._driver_version != VERSION:
            raise SiftlakeError(f"A Ray node has Siftlake {VERSION}. Install {self._driver_version} on every node.")
        for path in self._shared_paths:
            if not os.path.exists(path):
                raise SiftlakeError(f"A Ray node cannot access {path}. Mount it there at the same path, or use S3.")


@contextmanager
def _connect_to_ray(address: str) -> Iterator[Any]:
    """Yield the `ray` module, connected to `address`. An existing connection is reused, and left open."""
    try:
        import ray
        import ray.data
    except ImportError as error:
        raise SiftlakeError("--ray needs Ray. Install Siftlake with its `ray` extra, on every node.") from error
    owns_connection = not ray.is_initialized()
    try:
        if owns_connection:
            _check_address(address)
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        context.execution_options.preserve_order = True
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        yield ray
    except (ConnectionError, TimeoutError, ray.exceptions.RayError) as error:
        raise SiftlakeError(
            f"The Ray cluster at {address} failed: {get_first_line(getattr(error, 'cause', None) or error)}. "
            "Check it with `ray status`, and run the same command again."
        ) from error
    finally:
        if owns_connection:
            ray.shutdown()


def _wait_for_resources(ray: Any, plan: WorkerPlan) -> None:
    """Raise TimeoutError unless a node can run one worker, because Ray Data itself would wait indefinitely."""
    reservation = ray.util.placement_group([{"CPU": plan.cpus, "GPU": plan.gpus}])
    try:
        if not reservation.wait(SCHEDULING_TIMEOUT_SECONDS):
            raise TimeoutError(
                f"no node had {plan.cpus:g} CPUs and {plan.gpus} GPUs free within {SCHEDULING_TIMEOUT_SECONDS} seconds"
            )
    finally:
        ray.util.remove_placement_group(reservation)


def _check_address(address: str) -> None:
    """Fail fast if `address` is malformed or unreachable, because Ray itself retries for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not port.isdigit() or int(port) > 65535:
        raise SiftlakeError("--ray takes the head node's HOST:PORT, or auto. Run the command on a node of the cluster.")
    try:
        socket.create_connection((host, int(port)), CONNECT_TIMEOUT_SECONDS).close()
    except OSError as error:
        raise ConnectionError(error.strerror or "no response") from error
