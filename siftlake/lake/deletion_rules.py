"""What `delete` does to each stored table and to each entry of a lake's root. Every one of them needs a rule."""

from dataclasses import dataclass
from enum import Enum, auto

DELETE_VERB = "delete"


@dataclass(frozen=True, kw_only=True)
class TableRule:
    """The roles of a table's columns. `column.field` names a field of a list of structs.

    Besides the rows that `owners` selects, deleting a data set deletes the rows that its runs wrote.
    """

    owners: tuple[str, ...] = ()  # ids of samples or videos; the row is deleted with any of them
    shared_key: str | None = None  # a content hash or stored file; the row is deleted once nothing else has that key
    hashes: tuple[str, ...] = ()  # hashes of the owner's content
    identifiers: tuple[str, ...] = ()  # paths or JSON that describe the owner, and that other rows may quote
    labels: tuple[str, ...] = ()  # the owner's ground-truth classes
    classes: tuple[str, ...] = ()  # other class names, which are replaced if only deleted samples had them
    free_text: tuple[str, ...] = ()  # text or JSON in which quoted identifiers and class names are replaced
    conditions: tuple[str, ...] = ()  # the same for SQL
    configurations: tuple[str, ...] = ()  # JSON in which only the list `classes` can be private
    drops_redacted_rows: bool = False  # whether a row whose `free_text` quotes an identifier is deleted instead
    outlives_dataset: bool = False  # whether the rows stay for as long as the record of their run does


_BY_SAMPLE = ("sample_id",)
_LOCATION = ("source", "path", "origin")

TABLE_RULES = {
    "runs": TableRule(free_text=("settings", "outcome"), outlives_dataset=True),
    "deletions": TableRule(outlives_dataset=True),
    "samples": TableRule(owners=("id",), hashes=("content_hash",), identifiers=("dataset", "domain")),
    "locations": TableRule(owners=_BY_SAMPLE, identifiers=_LOCATION),
    "videos": TableRule(owners=("id",), hashes=("content_hash",), identifiers=_LOCATION),
    "contents": TableRule(owners=_BY_SAMPLE, hashes=("file_hash", "pixel_hash")),
    "revisions": TableRule(owners=_BY_SAMPLE, hashes=("content_hash",)),
    "scales": TableRule(),
    "preparations": TableRule(),
    "prepared": TableRule(owners=_BY_SAMPLE, hashes=("source_hash",)),
    "thumbnails": TableRule(shared_key="content_hash"),
    "rejects": TableRule(free_text=("uri", "reason"), drops_redacted_rows=True),
    "labels": TableRule(owners=_BY_SAMPLE, identifiers=("origin",), labels=("label",)),
    "imports": TableRule(free_text=("digest",)),
    "meta": TableRule(owners=_BY_SAMPLE, identifiers=("patch",)),
    "annotations": TableRule(
        owners=_BY_SAMPLE, identifiers=("origin", "objects.attributes"), labels=("objects.label", "legend.label")
    ),
    "proposals": TableRule(owners=("sample_id", "sources"), classes=("objects.label", "legend.label")),
    "object_tracks": TableRule(owners=_BY_SAMPLE),
    "class_lists": TableRule(classes=("label",), free_text=("native",)),
    "class_maps": TableRule(classes=("label", "becomes")),
    "class_styles": TableRule(classes=("label",)),
    "credits": TableRule(free_text=("native",)),
    "splits": TableRule(owners=_BY_SAMPLE),
    "groups": TableRule(owners=_BY_SAMPLE, free_text=("group_id",)),
    "split_plans": TableRule(),
    "hold_outs": TableRule(free_text=("value",)),
    "verdicts": TableRule(owners=_BY_SAMPLE, free_text=("label",)),
    "annotators": TableRule(),
    "consensus": TableRule(owners=_BY_SAMPLE, classes=("label",)),
    "encoders": TableRule(outlives_dataset=True),
    "vectors": TableRule(shared_key="content_hash"),
    "object_vectors": TableRule(shared_key="content_hash"),
    "regions": TableRule(shared_key="mask"),
    "issues": TableRule(owners=("sample_id", "other_id"), free_text=("suggestion",)),
    "object_issues": TableRule(owners=_BY_SAMPLE, classes=("label", "suggested_label")),
    "object_verdicts": TableRule(owners=_BY_SAMPLE, classes=("label", "suggested_label")),
    "picks": TableRule(owners=_BY_SAMPLE, free_text=("reason",)),
    "suggestions": TableRule(owners=_BY_SAMPLE, free_text=("label",)),
    "claims": TableRule(owners=_BY_SAMPLE),
    "skips": TableRule(owners=_BY_SAMPLE),
    "fills": TableRule(owners=("sample_id", "sources"), classes=("label",), free_text=("settings",)),
    "fill_verdicts": TableRule(owners=_BY_SAMPLE),
    "trials": TableRule(free_text=("arm", "metrics")),
    "models": TableRule(classes=("classes",), free_text=("metrics",), outlives_dataset=True),
    "model_cards": TableRule(classes=("commonest",), configurations=("card",), outlives_dataset=True),
    "model_samples": TableRule(owners=_BY_SAMPLE),
    "outputs": TableRule(owners=_BY_SAMPLE, classes=("said.label",)),
    "output_details": TableRule(owners=_BY_SAMPLE),
    "predictions": TableRule(owners=_BY_SAMPLE, classes=("label",)),
    "subsets": TableRule(free_text=("name",), conditions=("condition",)),
    "subset_members": TableRule(owners=_BY_SAMPLE),
}


class EntryRule(Enum):
    """What happens to the files under an entry of a lake's root."""

    KEEP = auto()  # they hold nothing about samples
    REWRITE_TABLES = auto()  # by TABLE_RULES
    DELETE_UNREFERENCED = auto()  # they stay if a remaining row has their path
    DELETE_ALL = auto()  # they are derived from the tables
    FILTER_SHEETS = auto()  # they lose the rows of deleted samples, because the others may have been filled in


ENTRY_RULES = {
    "siftlake.json": EntryRule.KEEP,
    "views.sql": EntryRule.KEEP,
    "locks": EntryRule.KEEP,
    "tables": EntryRule.REWRITE_TABLES,
    "originals": EntryRule.DELETE_UNREFERENCED,
    "frames": EntryRule.DELETE_UNREFERENCED,
    "masks": EntryRule.DELETE_UNREFERENCED,
    "models": EntryRule.DELETE_UNREFERENCED,
    "cache": EntryRule.DELETE_ALL,
    "reports": EntryRule.DELETE_ALL,
    "batches": EntryRule.FILTER_SHEETS,
}


def list_entries(*rules: EntryRule) -> list[str]:
    """Return the names of the root entries that have one of `rules`."""
    return [name for name, rule in ENTRY_RULES.items() if rule in rules]
