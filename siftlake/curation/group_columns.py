"""Recognises the names of metadata columns that identify a subject, a lot or a recording."""

import re
from dataclasses import dataclass

# Per entity kind, in order of precedence: nouns that name an identifier, and nouns that can also name a category.
_ENTITY_NOUNS = (
    (
        "patient patientin paciente paziente pat pt pid mrn subject subj sujet proband participant volunteer donor",
        "person individual user speaker writer driver animal mouse rat plant case lesion tumor tumour",
    ),
    ("lot lote batch wafer serial specimen slide", "charge coil reel roll panel board part unit plate plot block"),
    (
        "video vid clip recording session sequence seq accession burst",
        "study series exam visit scan acquisition scene track flight dive drive trip survey experiment trial run",
    ),
)
_IDENTIFIER_SUFFIX = (
    "(?:id|uid|uuid|guid|identifier|no|nr|num|number|nummer|code|barcode|key|ref|index|idx|name|file|path|instance)"
)
# A name with one of these words describes a count, a flag or a category: `num_patients`, `has_lesion`, `edge_case`.
_NON_IDENTIFIER_WORDS = re.compile("is|has|n|count|total|per|of|use|edge|corner|upper|lower|parking")
# `<word>_id` identifies a category, a labeller, a device or a position for these words, and not an entity in the image.
_NON_ENTITY_WORDS = """
    class label category species breed type kind diagnosis defect grade target tag attribute status colour color weather
    annotator labeller labeler rater reader reviewer worker operator camera cam device sensor scanner machine station
    site hospital centre center country city location region domain dataset source license licence split fold
    frame slice view channel row column position
"""


@dataclass(frozen=True)
class GroupColumnRule:
    key: str  # equal for spellings of one column, such as `PatientID` and `patient`
    precedence: int  # the lower one wins where two columns cannot both group
    min_value_count: int
    is_ambiguous: bool = False  # the values decide: `case` holds `17` and `18`, or `upper` and `lower`


def match_group_column(name: str) -> GroupColumnRule | None:
    """Return the rule for a column `name` that may identify a subject, lot or recording, and otherwise None."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name).replace("#", " no ")
    words = re.findall(r"[^\W_]+", re.sub(r"(?i)\b(id|no) of ", r"\1 ", spaced.replace("_", " ")).lower())
    if len(words) > 1 and words[0] in ("id", "no"):
        words = [*words[1:], words[0]]
    if any(map(_NON_IDENTIFIER_WORDS.fullmatch, words)):
        return None
    key = "".join(words).removesuffix("id")
    endings = ["".join(words[start:]) for start in range(len(words))]
    for precedence, noun_lists in enumerate(_ENTITY_NOUNS):
        for is_ambiguous, nouns in enumerate(noun_lists):
            pattern = f"(?:{nouns.replace(' ', '|')})({_IDENTIFIER_SUFFIX}*)"
            if match := next(filter(None, (re.fullmatch(pattern, ending) for ending in endings)), None):
                is_category_name = bool(is_ambiguous) and match[1] in ("", "name", "code")
                return GroupColumnRule(key, precedence, 3 if is_category_name else 2, is_category_name)
    if len(words) > 1 and words[-1] in ("id", "uid", "uuid") and words[-2] not in _NON_ENTITY_WORDS.split():
        return GroupColumnRule(key, len(_ENTITY_NOUNS), min_value_count=10)
    return None
