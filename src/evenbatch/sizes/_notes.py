"""Tell the user what was read: one line of text, and a warning for each doubt.

Both are made from the `Note` that comes with each file's or dataset's sizes. It has their column,
their unit, and "doubts": the texts of warnings about what was only guessed.
"""

import warnings
from collections.abc import Iterable

from ._format import Note


def describe(source: object, notes: Iterable[Note]) -> str:
    """Return a line that says what was read, such as "train.csv, column 'length' (as stored)"."""
    distinct = dict.fromkeys(f"{source}{_choice(note)}" for note in notes)
    return " and ".join(distinct) or str(source)


def warn_of_doubts(notes: Iterable[tuple[object, Note]]) -> None:
    """Warn once of each doubt in these pairs of a source and its note.

    Also warn if the sources were read from different columns, or in different units.
    """
    sources_by_doubt: dict[str, list[object]] = {}
    source_by_column_and_unit: dict[str, object] = {}
    for source, note in notes:
        source_by_column_and_unit.setdefault(_choice(note), source)
        for doubt in note.doubts:
            sources_by_doubt.setdefault(doubt, []).append(source)
    for doubt, (first, *others) in sources_by_doubt.items():
        more = f" and {len(others):,} more" if others else ""
        warnings.warn(f"{first}{more}: {doubt}", stacklevel=4)
    # A note with neither a column nor a unit contradicts no other.
    source_by_column_and_unit.pop("", None)
    if len(source_by_column_and_unit) > 1:
        examples = "; ".join(
            f"{source}{choice}" for choice, source in source_by_column_and_unit.items()
        )
        warnings.warn(
            f"The sizes are not read alike everywhere, so their units may differ: {examples}. "
            "Give every part the same column, or read them one by one and join the sizes.",
            stacklevel=4,
        )


def _choice(note: Note) -> str:
    """Return the words for a note's column and unit, to follow the name of its source."""
    column = f", column {note.column!r}" if note.column else ""
    unit = f" ({note.unit})" if note.unit else ""
    return column + unit
