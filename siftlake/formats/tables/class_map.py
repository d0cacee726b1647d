"""Class maps, which rename or merge classes."""

from collections.abc import Mapping
from pathlib import Path

from siftlake.errors import SiftlakeError, format_names
from siftlake.formats.paths.escaping import normalise_class_name
from siftlake.formats.tables.reader import find_column, normalise_header, pad_row, read_grids

# Normalised headers, in order of preference.
OLD_NAME_HEADERS = ("old", "from", "source", "original", "oldlabel", "oldclass", "oldname", "label", "class", "name")
NEW_NAME_HEADERS = ("new", "to", "target", "becomes", "newlabel", "newclass", "newname", "mapped")


def read_class_map(path: Path) -> list[tuple[str, str]]:
    """Return the (old name, new name) pairs of a table with a header such as `old,new`."""
    for grid in read_grids(path).values():
        for header_index, header_cells in enumerate(grid):
            header = [normalise_header(cell) for cell in header_cells]
            old_index = find_column(header, OLD_NAME_HEADERS)
            new_index = find_column(header, NEW_NAME_HEADERS)
            if old_index is None or new_index is None:
                continue
            rows = (pad_row(cells, len(header)) for cells in grid[header_index + 1 :] if cells != header_cells)
            if pairs := [(row[old_index], row[new_index]) for row in rows if row[old_index] or row[new_index]]:
                return pairs
    raise SiftlakeError(f"{path.name} needs a header row with the columns `old` and `new`, and a row for each class.")


def parse_rename(text: str) -> tuple[str, str]:
    """Parse `OLD=NEW`."""
    if text.count("=") != 1:
        raise SiftlakeError(f"Write {text!r} as OLD=NEW. For a class with = in its name, use --map with a table.")
    old_name, new_name = text.split("=")
    return old_name, new_name


def validate_renames(pairs: list[tuple[str, str]]) -> dict[str, str]:
    """Return `pairs` as a normalised mapping without identity entries.

    Raise SiftlakeError if a name is blank, or if an old name has two new names.
    """
    try:
        normalised_pairs = [(normalise_class_name(old), normalise_class_name(new)) for old, new in pairs]
    except ValueError as error:
        raise SiftlakeError(f"The class map cannot be used: {error}.") from error
    if unpaired_names := [old or new for old, new in normalised_pairs if not (old and new)]:
        raise SiftlakeError(
            f"The class map has a blank name beside {format_names(unpaired_names)}. Give both, or remove the row."
        )
    renames = dict(normalised_pairs)
    if conflicting_names := [old for old, new in normalised_pairs if renames[old] != new]:
        raise SiftlakeError(f"The class map gives {format_names(conflicting_names)} two new names. Keep one.")
    return {old: new for old, new in renames.items() if old != new}


def compose_renames(earlier_renames: Mapping[str, str], renames: Mapping[str, str]) -> dict[str, str]:
    """Return the mapping from stored names to the names after `earlier_renames` and then `renames`.

    Raise SiftlakeError if a name would be both an old and a new one: a later label with that name would be ambiguous.
    """
    composed = dict(renames) | {old: renames.get(new, new) for old, new in earlier_renames.items()}
    if chained_names := sorted({new for new in composed.values() if composed.get(new, new) != new}):
        raise SiftlakeError(
            f"{format_names(chained_names)} would be both an old and a new name, so a later label could mean either. "
            "Choose new names that no class map replaces."
        )
    return composed
