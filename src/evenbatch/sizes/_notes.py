"""Tell the user what was read: one line of text, and a warning for each doubt."""

import warnings
from collections.abc import Iterable

from ._format import Note


def describe(source: object, notes: Iterable[Note]) -> str:
    """Such as "train.csv, column 'length' (as stored)"."""
    return " and ".join(dict.fromkeys(f"{source}{_choice(note)}" for note in notes)) or str(source)


def warn_of_doubts(notes: Iterable[tuple[object, Note]]) -> None:
    """Once for each doubt, however many of the files or parts share it."""
    doubts: dict[str, list[object]] = {}
    choices: dict[str, object] = {}
    for source, note in notes:
        choices.setdefault(_choice(note), source)
        for doubt in note.doubts:
            doubts.setdefault(doubt, []).append(source)
    for doubt, (first, *others) in doubts.items():
        more = f" and {len(others):,} more" if others else ""
        warnings.warn(f"{first}{more}: {doubt}", stacklevel=4)
    choices.pop("", None)
    if len(choices) > 1:
        some = "; ".join(f"{source}{choice}" for choice, source in choices.items())
        warnings.warn(
            f"The sizes are not read alike everywhere, so their units may differ: {some}. "
            "Give every part the same column, or read them one by one and join the sizes.",
            stacklevel=4,
        )


def _choice(note: Note) -> str:
    return f", column {note.column!r}" * bool(note.column) + f" ({note.unit})" * bool(note.unit)
