"""Reversible escaping of user-supplied names for use in paths, and normalisation of class names."""

import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile
from urllib.parse import unquote

# Characters that Windows forbids, a leading dot or dash, a trailing dot or space, and a % that looks like an escape.
UNSAFE_CHARACTER = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|\ufffe\uffff]|^[.-]|[. ]$|%(?=[0-9A-F]{2})')
ESCAPE_SEQUENCES = re.compile(r"(?:%[0-9A-F]{2})+")  # upper case only: `%2a` is never written, so it is literal text
WINDOWS_DEVICE_NAME = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\.|$)")
UNPRINTABLE_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]+")
MAX_CLASS_NAME_LENGTH = 1000


def escape_path_part(name: str, *, escape_first: bool = False) -> str:
    """Return `name` as one path component, with unsafe characters percent-encoded.

    `escape_first` also encodes the first character, so that the result is not a reserved name.
    """
    if name and (escape_first or WINDOWS_DEVICE_NAME.match(name)):
        # The placeholder stops the second character from being treated as a leading one.
        return _percent_encode(name[0]) + _escape_unsafe_characters("x" + name[1:])[1:]
    return _escape_unsafe_characters(name)


def escape_case(escaped_part: str) -> str:
    """Percent-encode each letter that case folding would change, in a result of `escape_path_part`."""
    return re.sub(r"%[0-9A-F]{2}|.", lambda match: _escape_cased_letter(match[0]), escaped_part)


def unescape_path_part(part: str) -> str:
    """Invert `escape_path_part` and `escape_case`.

    A name that they would not have produced, such as `100%25` or `a%20b`, is returned unchanged.
    """
    name = ESCAPE_SEQUENCES.sub(lambda match: unquote(match[0]), part)
    escaped_forms = escape_path_part(name), escape_path_part(name, escape_first=True)
    return name if part in (*escaped_forms, *map(escape_case, escaped_forms)) else part


def is_case_sensitive(directory: Path) -> bool:
    """Return whether names that differ only in case are different files in `directory`, which must be writable."""
    with NamedTemporaryFile(prefix=".case-", dir=directory) as file:
        return not (directory / Path(file.name).name.upper()).exists()


def normalise_class_name(name: str) -> str:
    """Replace unprintable characters with spaces and strip. Case is preserved: `A` and `a` can be two classes."""
    if len(name) > MAX_CLASS_NAME_LENGTH:
        raise ValueError(f"a class's name is longer than {MAX_CLASS_NAME_LENGTH:,} characters")
    return UNPRINTABLE_CHARACTERS.sub(" ", name).strip()


def disambiguate_class_names(names: Sequence[str], class_ids: Sequence[object]) -> list[str]:
    """Return a distinct name for each entry of a class list.

    A blank name becomes its id. Every occurrence of a repeated name, except the last, gets its id appended.
    """
    normalised_names = [
        normalise_class_name(name) or normalise_class_name(str(class_id))
        for name, class_id in zip(names, class_ids, strict=True)
    ]
    last_indices = {name: index for index, name in enumerate(normalised_names)}
    return [
        name if last_indices[name] == index else normalise_class_name(f"{name} ({class_ids[index]})")
        for index, name in enumerate(normalised_names)
    ]


def _escape_unsafe_characters(text: str) -> str:
    return UNSAFE_CHARACTER.sub(lambda match: _percent_encode(match[0]), text)


def _escape_cased_letter(token: str) -> str:
    return _percent_encode(token) if len(token) == 1 and token != token.casefold() else token


def _percent_encode(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in character.encode())
