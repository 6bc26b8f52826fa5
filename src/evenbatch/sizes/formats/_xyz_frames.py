"""Read the geometry in one frame of an XYZ file, as ASE does. `_xyz` calls this to count edges.

ASE's own reader converts every column and every entry of the comment, which takes five times as
long as the search for neighbours. Only the positions, the cell and its periodicity are read here.

In extended XYZ, the comment line holds entries such as `Lattice="..."`. "Lattice" is the cell's
three vectors, "pbc" says which axes are periodic, and "Properties" lists the columns of the atoms'
lines. The cell may instead follow the atoms, in lines that begin with VEC1 to VEC3.
"""

import functools
import re

import numpy as np

from .._format import Structure

# A word of the comment: any run of quoted or bracketed text, escapes and other characters.
_WORD = (
    r"""(?:[^\s="'{\[\\]+|"(?:[^"\\]+|\\.)*"?|'(?:[^'\\]+|\\.)*'?|\{[^}]*\}?|\[[^\]]*\]?|\\.)+"""
)
_ENTRY = re.compile(rf"({_WORD})((?:\s*=\s*{_WORD})*)")  # key=value, or a key alone
_ITEM = re.compile(r"""[^\s,="'{}\[\]]+""")  # of a value, which may be a list
_TRUE = ("T", "True", "true", "TRUE")
_FALSE = ("F", "False", "false", "FALSE")
_PLAIN_COLUMNS = "species:S:1:pos:R:3"


def structure_of(comment: str, rows: list[str], vectors: list[str]) -> Structure:
    """Read a frame from its comment line, its atoms' lines, and any lines that begin with VEC."""
    entries = {}
    # With VEC lines, the comment is taken as free text.
    if "=" in comment and not vectors:
        entries = {key.strip("\"'"): value for key, value in _ENTRY.findall(comment)}
    cell = np.zeros((3, 3))
    pbc = [False] * 3
    if "Lattice" in entries:
        cell = np.array(_ITEM.findall(entries["Lattice"]), float).reshape(3, 3)
        pbc = [True] * 3
    if "pbc" in entries:
        items = _ITEM.findall(entries["pbc"]) or ["T"]  # a key alone is true
        pbc = [_is_true(item) for item in items]
    for axis, line in enumerate(vectors):
        name, *vector = line.split()
        if name != f"VEC{axis + 1}" or axis > 2:
            raise ValueError(f"the cell's vectors must be VEC1 to VEC3 in order, not {name}")
        cell[axis] = np.array(vector, float)
        pbc[axis] = True
    x_column = _first_position_column(entries.get("Properties", _PLAIN_COLUMNS))
    positions = [row.split(None, x_column + 3)[x_column : x_column + 3] for row in rows]
    return Structure(np.array(positions, float).reshape(len(rows), 3), cell, pbc)


def _is_true(item: str) -> bool:
    """Parse a truth value, written as a word or a number."""
    if item in _TRUE:
        return True
    if item in _FALSE:
        return False
    return bool(float(item))


@functools.lru_cache
def _first_position_column(properties: str) -> int:
    """Return the column of x, from a value such as "species:S:1:pos:R:3"."""
    fields = properties.strip("=\"' \t").split(":")  # name, type and width take turns
    column = 0
    for name, width in zip(fields[::3], fields[2::3], strict=False):
        if name in ("pos", "positions"):
            return column
        column += int(width)
    raise ValueError(f"its Properties name no positions: {':'.join(fields)!r:.80}")
