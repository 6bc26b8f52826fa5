"""QM9 as it was published: XYZ in which frequencies, SMILES and InChI follow the atoms."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...support import PlanError
from .._format import Format, Query, Span, Structure
from .._text import BLANK, lines

_TRAILING_LINES = 3
_START = re.compile(r"\s*(\d{1,3})\s*\ngdb\s+\d+\s")  # a count line, then "gdb" and an id


class Qm9Xyz(Format):
    """A file of one or more of QM9's molecules."""

    name = "qm9-xyz"
    suffixes = (".xyz",)
    unit = "atoms"

    def claims(self, path: Path) -> bool:
        """Return whether the first molecule has QM9's comment, and ends with a line of InChI."""
        text = lines(path)
        start = _START.match("".join(itertools.islice(text, 2)))
        if start is None:
            return False
        atoms = int(start[1])
        trailing = list(itertools.islice(text, atoms, atoms + _TRAILING_LINES))
        return len(trailing) == _TRAILING_LINES and trailing[-1].startswith("InChI")

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        """Return the atoms of each molecule."""
        return [len(atoms) for atoms in _frames(path)]

    def structures(self, path: Path, span: Span) -> Iterator[Structure]:
        """Yield the geometry of each molecule. None is periodic."""
        for atoms in _frames(path):
            # Mathematica wrote the files, with "*^" for an exponent.
            positions = [line.replace("*^", "e").split()[1:4] for line in atoms]
            yield Structure(np.array(positions, np.float64), np.zeros((3, 3)), False)


def _frames(path: Path) -> Iterator[list[str]]:
    """Yield the lines of each molecule's atoms.

    Raise `PlanError` if a molecule does not end in a line of InChI, a text that identifies it.
    """
    numbered = enumerate(lines(path), 1)
    for number, line in numbered:
        if not line.strip(BLANK):
            continue
        # A line that is no count is taken as 0 atoms, and left to the check below.
        count = int(line) if line.strip().isdecimal() else 0
        # The comment, the atoms and the trailing lines.
        frame = [text for _, text in itertools.islice(numbered, 1 + count + _TRAILING_LINES)]
        if len(frame) <= count + _TRAILING_LINES or not frame[-1].startswith("InChI"):
            raise PlanError(
                f"{path}, line {number:,}: this molecule does not end with QM9's line of InChI "
                "after its atoms. Correct the count, or copy the file again."
            )
        yield frame[1 : 1 + count]
