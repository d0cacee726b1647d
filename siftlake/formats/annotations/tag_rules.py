"""Decides whether the class names of an import are class labels or tags."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from siftlake.errors import SiftlakeError, get_choice
from siftlake.formats.annotations.schema import AnnotationProblem, ImageAnnotation, ParsedAnnotations
from siftlake.tasks import CLASSIFY, TAG

MAX_MISTAKE_FRACTION = 0.1  # of the images with several choices, in a project whose choices are known class labels


@dataclass(frozen=True)
class TagRules:
    """What the options of an import, and the classes that its label set already has, say about tags."""

    task: str | None = None  # classify or tag; None to infer it
    separator: str | None = None  # of the tags in a cell; None to infer it
    blank_is_empty: bool = False  # a blank cell confirms that the sample has no tags
    known_tags: frozenset[str] = frozenset()  # casefolded
    known_labels: frozenset[str] = frozenset()  # the casefolded names of class labels

    @classmethod
    def from_options(cls, task: str | None, separator: str | None, blank_is_empty: bool) -> "TagRules":
        """Return the rules for the options of `label` or `ingest`. Raise SiftlakeError if they are invalid."""
        if task is not None:
            get_choice("task of imported labels", task, dict.fromkeys((CLASSIFY, TAG)))
        if separator == "":
            raise SiftlakeError("--separator must not be empty. For a space, pass --separator ' '.")
        if separator is None and not blank_is_empty:
            return cls(task)
        if task == CLASSIFY:
            raise SiftlakeError("--separator and --blank-is-empty apply to tags, not to --task classify.")
        return cls(TAG, separator, blank_is_empty)

    def are_tags(self, names: Iterable[str]) -> bool:
        """Return whether `names`, of which no sample has more than one, are tags."""
        if self.task or not self.known_tags:
            return self.task == TAG
        folded_names = {name.casefold() for name in names}
        tags, labels = folded_names & self.known_tags, folded_names & self.known_labels
        return tags > labels


def assign_choice_task(parsed: ParsedAnnotations, rules: TagRules) -> None:
    """Convert the class labels of a labelling tool's export to tags, or the reverse, where `rules` call for that.

    A reader cannot tell a batch of tags in which no image has several from class labels. A label set for which it
    found both kinds is left as it is.
    """
    items_by_label_set = defaultdict[str | None, list[ImageAnnotation]](list)
    for item in parsed.items:
        if item.label or item.tags is not None:
            items_by_label_set[item.label_set].append(item)
    for items in items_by_label_set.values():
        if all(item.tags is None for item in items):
            if rules.are_tags(str(item.label) for item in items):
                for item in items:
                    item.label, item.tags = None, [str(item.label)]
        elif not any(item.label for item in items) and _are_class_labels([item.tags or () for item in items], rules):
            _convert_to_class_labels(parsed, items)


def _convert_to_class_labels(parsed: ParsedAnnotations, items: list[ImageAnnotation]) -> None:
    parsed.classes = [entry for entry in parsed.classes if entry.task != TAG]
    for item in items:
        if len(item.tags or ()) > 1:
            reason = "it has several classes; pass --task tag if they are tags"
            parsed.problems.append(AnnotationProblem(item.file, item.name, reason))
        elif item.tags:
            item.label = item.tags[0]
        item.tags = None


def _are_class_labels(tag_sets: list[Collection[str]], rules: TagRules) -> bool:
    if rules.task:
        return rules.task == CLASSIFY
    names = {name.casefold() for tags in tag_sets for name in tags}
    mistake_count = sum(len(tags) > 1 for tags in tag_sets)
    is_known = names <= rules.known_labels and not names & rules.known_tags
    return is_known and 0 < mistake_count <= MAX_MISTAKE_FRACTION * len(tag_sets)
