"""The part of a result list that the viewer and the editor can move through."""

from collections.abc import Sequence
from dataclasses import dataclass

MAX_RESULTS_PER_SIDE = 1000  # the ids are sent to the browser on every rerun


@dataclass(frozen=True)
class ResultWindow:
    ids: list[str]
    offset: int = 0  # the index of `ids[0]` in the whole list
    total_count: int = 1

    @classmethod
    def from_results(cls, result_ids: Sequence[str], sample_id: str) -> "ResultWindow":
        """Return the results around `sample_id`, or only `sample_id` if it is not among them."""
        if sample_id not in result_ids:
            return cls([sample_id])
        index = result_ids.index(sample_id)
        offset = max(0, index - MAX_RESULTS_PER_SIDE)
        return cls(list(result_ids[offset : index + MAX_RESULTS_PER_SIDE + 1]), offset, len(result_ids))
