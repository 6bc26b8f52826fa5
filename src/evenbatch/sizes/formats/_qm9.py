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
_START = re.compile(r"\s*(\d{1,3})\s*\ngdb\s+\d+\s")


class Qm9Xyz(Format):
    name, suffixes, unit = "qm9-xyz", (".xyz",), "atoms"

    def claims(self, path: Path) -> bool:
        text = lines(path)
        if not (start := _START.match("".join(itertools.islice(text, 2)))):
            return False
        trailing = list(itertools.islice(text, int(start[1]), int(start[1]) + _TRAILING_LINES))
        return len(trailing) == _TRAILING_LINES and trailing[-1].startswith("InChI")

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        return [len(atoms) for atoms in _frames(path)]

    def structures(self, path: Path, span: Span) -> Iterator[Structure]:
        for atoms in _frames(path):
            # Mathematica wrote the files, with "*^" for an exponent.
            positions = [line.replace("*^", "e").split()[1:4] for line in atoms]
            yield Structure(np.array(positions, np.float64), np.zeros((3, 3)), False)


def _frames(path: Path) -> Iterator[list[str]]:
    """The atoms' lines of each molecule."""
    numbered = enumerate(lines(path), 1)
    for number, line in numbered:
        if not line.strip(BLANK):
            continue
        count = int(line) if line.strip().isdecimal() else 0
        frame = [text for _, text in itertools.islice(numbered, 1 + count + _TRAILING_LINES)]
        if len(frame) <= count + _TRAILING_LINES or not frame[-1].startswith("InChI"):
            raise PlanError(
                f"{path}, line {number:,}: this molecule does not end with QM9's line of InChI "
                "after its atoms. Correct the count, or copy the file again."
            )
        yield frame[1 : 1 + count]
