"""Which column of a table holds the sizes. Files and datasets follow the same rule.

1. The column that the user named.
2. A column with a known name, the first in `_KNOWN` that the table has.
3. Any other column of whole numbers or lists, with a warning. If several differ, an error.

Each reader of tables finds the `Kind` of its columns, and lets a `ColumnChoice` apply the rule.

Words used here:
- note: how sizes were found: their column, their unit, and "doubts", the texts of warnings.
- reading: the sizes together with their note.
- extent: the number of entries in a nested list, with its inner lists padded to the longest.
- frames: the unit for audio, 10 ms each. Durations in seconds are converted to it.
"""

import enum
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..support import PlanError
from ._format import Note, Reading


class Kind(enum.Enum):
    """What a column holds."""

    NUMBERS = enum.auto()  # integers
    WHOLE_FLOATS = enum.auto()  # such as 12.0
    FRACTIONS = enum.auto()
    LISTS = enum.auto()
    RECORDS = enum.auto()  # lists of records, such as the turns of a chat
    OTHER = enum.auto()


AS_STORED = "as stored"
FRAMES = "10 ms frames"
UNNAMED = ""  # the name of the only column of a plain list
_FRAMES_PER_SECOND = 100
_DURATIONS = ("duration", "duration_s", "duration_sec", "duration_seconds", "seconds")
_COUNTED = ("tokens", "atoms", "frames", "nodes", "edges", "pulses", "hits", "residues")
_COUNTS = [form.format(what) for what in _COUNTED for form in ("{}", "n_{}", "num_{}")]
_WHOLE = (Kind.NUMBERS, Kind.WHOLE_FLOATS)
# Groups of column names, the best first, each with the kinds that such a column must hold.
_KNOWN: list[tuple[tuple[str, ...], tuple[Kind, ...]]] = [
    (("length", "lengths"), _WHOLE),
    (("input_ids",), (Kind.LISTS,)),
    (("natoms",), _WHOLE),
    ((*_COUNTS, "len", "seq_len", "seq_length", "input_length", "token_count"), _WHOLE),
    (_DURATIONS, (Kind.FRACTIONS, *_WHOLE)),
    (("token_ids", "tokens", "input_values"), (Kind.LISTS,)),
    (("atomic_numbers", "numbers", "z", "positions", "pos"), (Kind.LISTS,)),
    (("size", "sizes"), _WHOLE),
]
_UNITS = {"input_ids": "tokens", "token_ids": "tokens", "natoms": "atoms"}
_TOKEN_COLUMNS = ("tokens", "labels", "attention_mask")
# Columns of whole numbers that are never guessed to be sizes: ids, labels and row numbers.
_NO_SIZE = re.compile(
    r"(|.*[_ ])(id|idx|index|no|label|class|target)|unnamed: \d+|__index.*|#?", re.I
)


def is_number_name(name: str) -> bool:
    """Return whether a column of numbers with this name is known to hold sizes or durations."""
    return any(_plain(name) in names and Kind.NUMBERS in kinds for names, kinds in _KNOWN)


def is_sequence_name(name: str) -> bool:
    """Return whether a list with this name, such as "input_ids", is known to be one sample's."""
    of_lists = any(_plain(name) in names and Kind.LISTS in kinds for names, kinds in _KNOWN)
    # "tokens" is left out: a list of that name may also hold a count for each sample.
    return of_lists and _plain(name) not in _COUNTS


def holds_tokens(name: str) -> bool:
    """Return whether every entry of this column is a token, however its lists are nested.

    Multiple choice has several rows of tokens in a sample. A collator pads them to one width, so
    the sample's size is its rows × its longest row. Any other nested column, such as positions or
    frames, has one outer entry for each unit of size.
    """
    return _plain(name).endswith("_ids") or _plain(name) in _TOKEN_COLUMNS


def extent(nested: Any) -> int:
    """Count the entries of an array or of nested lists, as if inner lists were padded alike."""
    if hasattr(nested, "shape"):
        return math.prod(nested.shape)
    if len(nested) == 0:
        return 0
    first = nested[0]
    has_inner_lists = isinstance(first, (list, tuple)) or getattr(first, "ndim", 0) > 0
    if not has_inner_lists:
        return len(nested)
    return len(nested) * max(map(extent, nested))


def frames(seconds: Any) -> Any:
    """Convert durations in seconds to numbers of 10 ms frames, rounded up."""
    seconds = np.asarray(seconds)
    # Rounding first keeps 1.1 s from becoming 111.
    exact = np.round(seconds.astype(np.float64) * _FRAMES_PER_SECOND, 6)
    if seconds.dtype.kind != "f" or seconds.dtype.itemsize >= 8:
        return np.ceil(exact)
    # Floats under 64 bits are too coarse for that. Such a duration counts as a whole number of
    # frames if that number, stored as seconds in the same type, gives the very same float.
    nearest = np.round(exact)
    is_whole = (nearest / _FRAMES_PER_SECOND).astype(seconds.dtype) == seconds
    return np.where(is_whole, nearest, np.ceil(exact))


class ColumnChoice:
    """Chooses a table's column of sizes, and then turns its values into sizes.

    Args:
        source: what messages call the table, such as its path.
        kinds: what each column holds, by name.
        asked: the column that the user named, if any.

    Attributes:
        names: the columns that fit equally well. All are read, and must give the same sizes.
        in_seconds: they hold durations, which become frames.
    """

    def __init__(self, source: object, kinds: Mapping[str, Kind], asked: str | None) -> None:
        self._source = source
        self._kinds = kinds
        self._is_guess = False
        if asked is not None:
            self.names = [self._matching_name(asked)]
        elif known_names := self._known_names():
            self.names = known_names
        else:
            self.names = self._guessed_names()
            # A plain list has no other column, so taking it is no guess.
            self._is_guess = list(kinds) != [UNNAMED]
        self._kind = kinds[self.names[0]]
        # Whole numbers that the user points to may be in any unit, so they stay as they are.
        holds_floats = self._kind in (Kind.FRACTIONS, Kind.WHOLE_FLOATS)
        may_be_seconds = holds_floats or (self._kind is Kind.NUMBERS and asked is None)
        self.in_seconds = may_be_seconds and _plain(self.names[0]) in _DURATIONS

    def reading(
        self, read: Callable[[str], Any], extents: Callable[[str], Any] | None = None
    ) -> Reading:
        """Read the chosen column's sizes, and note their unit and any doubts.

        Args:
            read: takes a column's name, and gives its numbers or the lengths of its lists.
            extents: takes a column's name, and gives the `extent` of its first few values.
        """
        name = self.names[0]
        sizes = read(name)
        # Columns that fit equally well may stand for each other only if they agree.
        if not all(np.array_equal(sizes, read(other)) for other in self.names[1:]):
            raise PlanError(
                f"{self._source} needs one column of sizes, and has several: {self.names}. "
                f"Choose with column={name!r} (--column), or give a list to plan on each."
            )
        doubts = self._doubts()
        # Equal lengths (`np.ptp` is the largest minus the smallest) may hide the true size on an
        # inner axis, as in audio of shape [channels, time].
        lists_equally_long = self._kind is Kind.LISTS and len(sizes) > 1 and not np.ptp(sizes)
        if lists_equally_long and extents and np.ptp(extents(name)):
            doubts += (
                f"every record has {int(sizes[0]):,} lists in {name!r}, which is taken as its "
                "size, though those lists differ in length. Store each record's true size in a "
                "column 'length', or pass a measure.",
            )
        if self.in_seconds:
            sizes = frames(sizes)
        return Reading(sizes, Note(name or None, self._unit(), doubts))

    def _unit(self) -> str:
        """Return the words for what the chosen column's sizes count."""
        name = _plain(self.names[0])
        if name in _COUNTS:
            return name.rpartition("_")[2]  # "num_tokens" counts tokens
        if self.in_seconds:
            return FRAMES
        if name in _UNITS:
            return _UNITS[name]
        return "entries" if self._kind in (Kind.LISTS, Kind.RECORDS) else AS_STORED

    def _matching_name(self, asked: str) -> str:
        """Return the table's own spelling of the column that the user named.

        Case and surrounding spaces may differ. Raise `PlanError` unless exactly one column matches.
        """
        if asked in self._kinds:
            return asked
        wanted = _plain(str(asked))
        matches = [name for name in self._kinds if _plain(name) == wanted]
        if not matches:
            # In a file that is not UTF-8, each accented letter has become a replacement character.
            garbled = re.sub("[^\\x00-\\x7f]", "\ufffd", wanted)
            matches = [name for name in self._kinds if _plain(name) == garbled]
        if len(matches) != 1:
            raise PlanError(
                f"{self._source} has no column {asked!r}. Choose one of {list(self._kinds)}."
            )
        return matches[0]

    def _known_names(self) -> list[str]:
        """Return the table's columns from the first group of `_KNOWN` of which it has any."""
        for names, kinds in _KNOWN:
            matches = [
                name
                for name, kind in self._kinds.items()
                if _plain(name) in names and kind in kinds
            ]
            if matches:
                return matches
        return []

    def _guessed_names(self) -> list[str]:
        """Return the columns that could hold sizes, going by their values. Or raise `NoColumn`."""
        kinds = self._kinds
        if list(kinds) == [UNNAMED] and kinds[UNNAMED] is not Kind.RECORDS:
            return [UNNAMED]
        # Whole floats are the second choice. pandas turns integers into those if one is missing.
        for fitting_kinds in ([Kind.NUMBERS, Kind.LISTS], [Kind.WHOLE_FLOATS]):
            candidates = [
                name
                for name, kind in kinds.items()
                if kind in fitting_kinds and not _NO_SIZE.fullmatch(name)
            ]
            if candidates:
                return candidates
        if Kind.RECORDS in kinds.values():
            raise NoColumn(
                f"{self._source} has no column of sizes among {list(kinds)}. A list of records, "
                "such as the turns of a chat, does not say how large a sample is. Tokenise the "
                "samples and store their 'input_ids' or 'length'."
            )
        raise NoColumn(
            f"{self._source} has no column of sizes among {list(kinds)}: lists, or whole numbers "
            "without thousands separators. Add one named 'length', or choose with column=NAME "
            "(--column)."
        )

    def _doubts(self) -> tuple[str, ...]:
        """Return a warning if the chosen column, or its unit, is only a guess."""
        name = self.names[0]
        if self.in_seconds and self._kind is Kind.NUMBERS:
            return (
                f"column {name!r} has only whole numbers, which are taken as seconds and turned "
                f"into {FRAMES}. Pass column={name!r} (--column) to use them as they are.",
            )
        if not self._is_guess:
            return ()
        others = [other for other in self._kinds if other not in (name, UNNAMED)]
        guess = f"column {name!r}"
        if self._kind is Kind.LISTS:
            guess = f"the lengths in {guess}"
        if others:
            guess += f", and not {others}"
        return (
            f"no column has a known name such as 'length', so the sizes are guessed to be {guess}. "
            f"Pass column={name!r} (--column) if that is right, or else name or add another.",
        )


class NoColumn(PlanError):
    """No column of a table can be its sizes."""


def _plain(name: str) -> str:
    """Return a column's name as it is compared: in lower case, without spaces around it."""
    return name.strip().lower()
