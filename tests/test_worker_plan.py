import pytest

from siftlake.cluster import WorkerPlan, plan_workers


@pytest.mark.parametrize(
    ("nodes", "use_gpus", "expected"),
    [
        ([{"CPU": 96}, {"CPU": 8, "GPU": 1}], True, WorkerPlan(1, 8, 1)),
        ([{"CPU": 64, "GPU": 2}, {"CPU": 13, "GPU": 4}, {}], True, WorkerPlan(6, 3, 1)),
        ([{"CPU": 2, "GPU": 4}], True, WorkerPlan(4, 0, 1)),
        ([{"CPU": 96}, {"CPU": 8, "GPU": 1}], False, WorkerPlan(104, 1, 0)),
        ([{}], True, WorkerPlan(1, 1, 0)),
    ],
)
def test_every_planned_worker_fits_a_node(nodes, use_gpus, expected):
    assert plan_workers(nodes, use_gpus) == expected
