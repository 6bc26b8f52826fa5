"""Which column of a table holds the sizes. Files and datasets follow the same rule.

1. The column that the user named.
2. A column with a known name, the first in `_KNOWN` that the table has.
3. Any other column of whole numbers or lists, with a warning. If several differ, an error.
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

    NUMBERS = enum.auto()
    WHOLE_FLOATS = enum.auto()
    FRACTIONS = enum.auto()
    LISTS = enum.auto()
    RECORDS = enum.auto()  # lists of them, such as the turns of a chat
    OTHER = enum.auto()


AS_STORED = "as stored"
FRAMES = "10 ms frames"
UNNAMED = ""
_FRAMES_PER_SECOND = 100
_DURATIONS = ("duration", "duration_s", "duration_sec", "duration_seconds", "seconds")
_COUNTED = ("tokens", "atoms", "frames", "nodes", "edges", "pulses", "hits", "residues")
_COUNTS = [form.format(what) for what in _COUNTED for form in ("{}", "n_{}", "num_{}")]
_WHOLE = (Kind.NUMBERS, Kind.WHOLE_FLOATS)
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
_OF_TOKENS = ("tokens", "labels", "attention_mask")
_NO_SIZE = re.compile(
    r"(|.*[_ ])(id|idx|index|no|label|class|target)|unnamed: \d+|__index.*|#?", re.I
)


def is_number_name(name: str) -> bool:
    """Whether numbers of this name are known to be sizes or durations."""
    return any(_plain(name) in names and Kind.NUMBERS in kinds for names, kinds in _KNOWN)


def is_sequence_name(name: str) -> bool:
    """Whether a list of this name is known to be one sample's."""
    of_lists = any(_plain(name) in names and Kind.LISTS in kinds for names, kinds in _KNOWN)
    return of_lists and _plain(name) not in _COUNTS


def holds_tokens(name: str) -> bool:
    """Whether every entry of this column is a token, however its lists are nested.

    Multiple choice has several rows of tokens in a sample. A collator pads them to one width, so
    the sample's size is its rows × its longest row. Any other nested column, such as positions or
    frames, has one outer entry for each unit of size.
    """
    return _plain(name).endswith("_ids") or _plain(name) in _OF_TOKENS


def extent(nested: Any) -> int:
    """The entries of an array or of nested lists, once all inner lists are padded to one length."""
    if hasattr(nested, "shape"):
        return math.prod(nested.shape)
    first = nested[0] if len(nested) else None
    if not (isinstance(first, (list, tuple)) or getattr(first, "ndim", 0) > 0):
        return len(nested)
    return len(nested) * max(map(extent, nested))


def frames(seconds: Any) -> Any:
    """Return the frames in each duration, rounded up."""
    seconds = np.asarray(seconds)
    # Rounding first keeps 1.1 s from becoming 111.
    exact = np.round(seconds.astype(np.float64) * _FRAMES_PER_SECOND, 6)
    if seconds.dtype.kind != "f" or seconds.dtype.itemsize >= 8:
        return np.ceil(exact)
    # A narrower float is further off. It stands for a whole frame if that would be stored as it.
    nearest = np.round(exact)
    is_whole = (nearest / _FRAMES_PER_SECOND).astype(seconds.dtype) == seconds
    return np.where(is_whole, nearest, np.ceil(exact))


class Choice:
    """The columns of `source` to read, and what to make of them.

    Attributes:
        names: the columns to read, all of which must give the same sizes.
        in_seconds: they hold durations, which become frames.
    """

    def __init__(self, source: object, kinds: Mapping[str, Kind], asked: str | None) -> None:
        self._source, self._kinds, self._asked = source, kinds, asked
        known = [] if asked is not None else self._known()
        self.names = [self._named(asked)] if asked is not None else known or self._guessed()
        self._is_guess = asked is None and not known and list(kinds) != [UNNAMED]
        self._kind = kinds[self.names[0]]
        # Whole numbers that the user points to may be in any unit, so they stay as they are.
        floats = self._kind in (Kind.FRACTIONS, Kind.WHOLE_FLOATS)
        timed = floats or (self._kind is Kind.NUMBERS and asked is None)
        self.in_seconds = timed and _plain(self.names[0]) in _DURATIONS

    def reading(
        self, read: Callable[[str], Any], extents: Callable[[str], Any] | None = None
    ) -> Reading:
        """The chosen column's sizes, with a note of their unit and of any doubts.

        `read` gives a column's numbers or its lists' lengths, and `extents` the `extent` of some
        of its records.
        """
        name, sizes = self.names[0], read(self.names[0])
        if not all(np.array_equal(sizes, read(other)) for other in self.names[1:]):
            raise PlanError(
                f"{self._source} needs one column of sizes, and has several: {self.names}. "
                f"Choose with column={name!r} (--column), or give a list to plan on each."
            )
        unit = "entries" if self._kind in (Kind.LISTS, Kind.RECORDS) else AS_STORED
        unit = FRAMES if self.in_seconds else _UNITS.get(_plain(name), unit)
        if _plain(name) in _COUNTS:
            unit = _plain(name).rpartition("_")[2]
        doubts = self._doubts()
        all_equal = self._kind is Kind.LISTS and len(sizes) > 1 and not np.ptp(sizes)
        if all_equal and extents and np.ptp(extents(name)):
            doubts += (
                f"every record has {int(sizes[0]):,} lists in {name!r}, which is taken as its "
                "size, though those lists differ in length. Store each record's true size in a "
                "column 'length', or pass a measure.",
            )
        note = Note(name or None, unit, doubts)
        return Reading(frames(sizes) if self.in_seconds else sizes, note)

    def _named(self, asked: str) -> str:
        loose = [name for name in self._kinds if _plain(name) == _plain(str(asked))]
        # In a file that is not UTF-8, each accented letter has become a replacement character.
        unaccented = re.sub("[^\\x00-\\x7f]", "\ufffd", _plain(str(asked)))
        loose = loose or [name for name in self._kinds if _plain(name) == unaccented]
        if asked not in self._kinds and len(loose) != 1:
            raise PlanError(
                f"{self._source} has no column {asked!r}. Choose one of {list(self._kinds)}."
            )
        return asked if asked in self._kinds else loose[0]

    def _known(self) -> list[str]:
        for names, kinds in _KNOWN:
            if found := [
                n for n, kind in self._kinds.items() if _plain(n) in names and kind in kinds
            ]:
                return found
        return []

    def _guessed(self) -> list[str]:
        kinds = self._kinds
        if list(kinds) == [UNNAMED] and kinds[UNNAMED] is not Kind.RECORDS:
            return [UNNAMED]
        fit = [name for name, kind in kinds.items() if kind in (Kind.NUMBERS, Kind.LISTS)]
        # pandas stores whole numbers as floats once one was missing.
        floats = [name for name, kind in kinds.items() if kind is Kind.WHOLE_FLOATS]
        for names in (fit, floats):
            if found := [name for name in names if not _NO_SIZE.fullmatch(name)]:
                return found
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
        name = self.names[0]
        if self.in_seconds and self._kind is Kind.NUMBERS:
            return (
                f"column {name!r} has only whole numbers, which are taken as seconds and turned "
                f"into {FRAMES}. Pass column={name!r} (--column) to use them as they are.",
            )
        if not self._is_guess:
            return ()
        others = [other for other in self._kinds if other not in (name, UNNAMED)]
        return (
            f"no column has a known name such as 'length', so the sizes are guessed to be "
            f"{'the lengths in ' * (self._kind is Kind.LISTS)}column {name!r}"
            + (f", and not {others}" if others else "")
            + f". Pass column={name!r} (--column) if that is right, or else name or add another.",
        )


class NoColumn(PlanError):
    """No column of a table can be its sizes."""


def _plain(name: str) -> str:
    return name.strip().lower()
