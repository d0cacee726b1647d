"""The request and the result of a dashboard write, which are also the JSON bodies of `POST /lake/write`."""

from typing import Annotated, Any, Literal

import msgspec

from siftlake.dashboards.services.sample_query import SampleQuery
from siftlake.media.mask import RunLengthMask

type Action = Literal[
    "annotate", "skip", "unusable", "restore", "queue", "accept", "dismiss", "add_class", "edit_class", "rename_class",
    "undo", "relabel_objects", "remove_objects", "add_tags", "remove_tags", "save_subset", "remove_subset",
]  # fmt: skip


class WriteRequest(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    request_id: Annotated[str, msgspec.Meta(min_length=1, max_length=100)]  # a repeated id returns the first result
    action: Action
    dataset: str
    label_set: str
    annotator: str
    samples: list[str] = []  # the ids of the samples to change
    objects: list[str] = []  # the ids of the boxes and mask regions to change
    version: Annotated[int, msgspec.Meta(ge=0)] | None = None  # the `DatasetView.version` that showed `samples`
    label: str | None = None  # the class to assign, or the class to add, edit or rename
    tags: list[str] | None = None  # all tags of the samples, or those to add or remove
    boxes: list[dict[str, Any]] | None = None
    mask: RunLengthMask | None = None
    proposal: str | None = None  # as in `annotate`
    review: bool = False  # whether the class label takes precedence over all others
    hand_picked: bool = False  # as in `annotate`
    count: int | None = None  # the maximum number of `samples` to queue
    kind: str = ""  # of the issues to accept or dismiss
    issues: list[str] = []  # the ids of the samples that have those issues, or the id of one object's issue
    task: str = ""  # of the class to add or edit
    key: str | None = None
    colour: str | None = None
    new_name: str = ""
    subset: str = ""  # the name of the subset to save or remove
    query: SampleQuery | None = None  # the conditions to save as a subset, instead of `samples`
    frozen: bool = False  # whether to save the samples that match `query`, rather than its conditions
    run: str = ""  # the run to undo


class WriteResult(msgspec.Struct, kw_only=True):
    """What a request changed. The four lists of sample, object or issue ids are disjoint."""

    request_id: str = ""
    run: str | None = None  # None if nothing was stored
    summary: str = ""  # a sentence about the change; empty if nothing was stored
    message: str = ""  # `summary`, followed by the reasons for which any sample was not changed
    changed: list[str] = []
    unchanged: list[str] = []  # already in the requested state
    conflicts: list[str] = []  # changed by someone else since the request's `version`, and left as they are
    outranked: list[str] = []  # a review or a majority keeps another label, so the label was not stored
    version: int = 0  # of the lake after the write


def format_count(count: int, noun: str = "sample", plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"
