"""XYZ and extended XYZ: each frame has a count line, a comment line, then one line an atom.

This module finds the frames and their counts. `_xyz_frames` reads a frame's geometry.

Words used here:
- frame: one sample, which is a molecule or a crystal.
- span: a range of the file's bytes that one process reads, as (start, end). None is all of them.
- block: a piece of the text that ends with a whole line.
- doubt: the text of a warning.
- VEC line: a vector of the cell, which ASE may write below the atoms.
"""

import codecs
import itertools
import re
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...planning import Ints
from ...support import PlanError
from .._format import MAX_SPANS, Format, Note, Query, Reading, Span, Structure
from .._text import BLANK, blocks, is_plain, lines
from ._xyz_frames import structure_of

MAX_ATOMS = 100_000_000
_BLANK = BLANK.encode()
_SHORTEST_ATOM = len(b"H 0 0 0\n")
_MOST_SPAN_BYTES = 256 << 20  # since a span is read into memory
_SPAN_BYTES = 32 << 20
_EDGE_SPAN_BYTES = 512 << 10  # counting edges is far slower than counting atoms
_SEARCHED_BYTES = 128 << 10  # for a frame's start, from where a span should begin
_MOST_DIGITS = 19  # of a count
_LEAST_COLUMNS = 4  # of an atom's line: its element, x, y and z
# A line of one number after a line of several words. A comment that is a number follows a count.
_FRAME_START = re.compile(rb"\n[ \t]*\S+[ \t]+\S[^\n]*\n(?=[ \t]*\d+[ \t\r]*\n)")


class Xyz(Format):
    """A file of XYZ frames. A span is a range of its bytes."""

    name = "xyz"
    suffixes = (".xyz", ".extxyz")
    unit = "atoms"
    guesses_spans = True

    def split(self, path: Path, query: Query) -> list[Span]:
        """Split the file's bytes where frames seem to start.

        After a wrong guess a span fails, and the scan reads the file as a whole.
        """
        # A compressed or UTF-16 file cannot be read from the middle.
        if not is_plain(path):
            return [None]
        size = path.stat().st_size
        stride = max(_EDGE_SPAN_BYTES if query.edges else _SPAN_BYTES, size // MAX_SPANS)
        stride = min(stride, _MOST_SPAN_BYTES)
        starts = [0]
        with path.open("rb") as file:
            for near in range(stride, size, stride):
                file.seek(near)
                if match := _FRAME_START.search(file.read(min(stride, _SEARCHED_BYTES))):
                    starts.append(near + match.end())
        return list(itertools.pairwise([*starts, size])) if len(starts) > 1 else [None]

    def sizes(self, path: Path, query: Query, span: Span) -> Reading:
        """Return the atoms of each frame in a span."""
        return _atoms(path, span)

    def doubts(self, path: Path, span: Span) -> tuple[str, ...]:
        """Return the warnings about a span's frames."""
        return _atoms(path, span).note.doubts

    def structures(self, path: Path, span: Span) -> Iterator[Structure]:
        """Yield the geometry of each frame in a span."""
        rest = lines(path, span)
        next_line = next(rest, "")
        for atoms in _atoms(path, span).sizes.tolist():
            while not next_line.strip():
                next_line = next(rest)
            # `next_line` is now the count line, which `_atoms` has read already.
            comment, *atom_lines = itertools.islice(rest, atoms + 1)
            vectors = []
            next_line = next(rest, "")
            while next_line.lstrip().startswith("VEC"):  # ASE's way to give a cell
                vectors.append(next_line)
                next_line = next(rest, "")
            yield structure_of(comment, atom_lines, vectors)


class _BlankLine(NamedTuple):
    """A blank line where a frame should start."""

    number: int  # from 1
    frames_above: int


def _atoms(path: Path, span: Span) -> Reading:
    """Read the number of atoms in each frame, and check that the frames are whole.

    Only count lines are parsed. Each count says how many lines to skip to reach the next.
    """
    sizes = array("q")
    lines_before = 0  # in earlier blocks
    frame_line = 0  # the count line of the latest frame. Lines are numbered from 0.
    atoms = 0  # in that frame
    next_line = 0  # where the next frame should start
    last_lines = [b"", b""]  # the last two lines so far, to see if the file is cut within a line
    first_blank: _BlankLine | None = None
    for block in map(str.encode, blocks(path, span)):
        starts = _line_starts(block)
        start_of = starts.data  # a memoryview is far quicker to index than an array
        line_count = len(starts) - 1
        # A count that is too high swallows the next frame's count line, which is too short to be
        # an atom. So look at each short line that is skipped.
        short = np.flatnonzero(np.diff(starts) < _SHORTEST_ATOM) + lines_before
        short_lines = iter(short.tolist())
        short_line = next(short_lines, None)
        while True:
            while short_line is not None and short_line < next_line:
                if short_line > frame_line + 1:  # neither the count nor the comment
                    raise _cut_short(path, frame_line, atoms, f"line {short_line + 1:,} is no atom")
                short_line = next(short_lines, None)
            in_block = next_line - lines_before
            # The next frame starts in a later block.
            if in_block >= line_count:
                break
            frame_line = next_line
            text = block[start_of[in_block] : start_of[in_block + 1]].strip(_BLANK)
            if text.isdigit() and len(text) <= _MOST_DIGITS:
                atoms = int(text)
            elif not text or (sizes and text.startswith(b"VEC")):  # a blank or a cell vector
                if not text and first_blank is None:
                    first_blank = _BlankLine(next_line + 1, len(sizes))
                next_line += 1
                continue
            else:
                atoms = _unusual_count(path, next_line, text, sizes)
            if atoms > MAX_ATOMS:
                raise PlanError(
                    f"{path}, line {frame_line + 1:,}: {atoms:,} atoms is past the limit of "
                    f"{MAX_ATOMS:,} in a frame. Check that this is an XYZ file."
                )
            sizes.append(atoms)
            next_line += atoms + 2  # the count, the comment and the atoms
        lines_before += line_count
        for in_block in range(max(line_count - 2, 0), line_count):
            last_lines = [last_lines[-1], block[start_of[in_block] : start_of[in_block + 1]]]

    if next_line > lines_before:
        raise _cut_short(path, frame_line, atoms, f"the file ends after line {lines_before:,}")
    # After a blank or a VEC line, `next_line` is only one past `frame_line`.
    ends_with_atom = atoms > 0 and next_line - frame_line > 1
    if ends_with_atom and _lacks_columns(last_lines, atoms):
        raise _cut_short(path, frame_line, atoms, f"line {lines_before:,} is cut off")
    doubts = _blank_line_doubts(path, span, first_blank, len(sizes))
    return Reading(np.frombuffer(sizes, np.int64), Note(doubts=doubts))


def _line_starts(block: bytes) -> Ints:
    """Return the offset of each line in a block, and that at which one more would start."""
    line_feeds = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
    # If the last line has no line feed, count it as if it had.
    missing_end = [] if block.endswith(b"\n") else [len(block) + 1]
    starts: Ints = np.concatenate([[0], line_feeds + 1, missing_end]).astype(np.int64)
    return starts


def _lacks_columns(last_lines: list[bytes], atoms: int) -> bool:
    """Return whether the last of a frame's `atoms` has fewer columns than it should."""
    previous, last = last_lines
    columns = _LEAST_COLUMNS
    if atoms > 1:  # then the line before it is an atom too
        columns = max(len(previous.split()), columns)
    return len(last.split()) < columns


def _blank_line_doubts(
    path: Path, span: Span, blank: _BlankLine | None, frames: int
) -> tuple[str, ...]:
    """Return a warning if a blank line lies between frames, since ASE stops reading there.

    In a span, raise `PlanError` instead, which makes the scan read the whole file.
    """
    if blank is None or blank.frames_above == frames:
        return ()
    if span:  # only a read from the start can count the frames above it
        raise PlanError(f"{path} has a blank line between frames.")
    return (
        f"it has {frames:,} frames, but ASE stops at the blank line {blank.number:,}, after "
        f"{blank.frames_above:,}. Remove the blank lines between frames, so that every reader sees "
        "them all.",
    )


def _unusual_count(path: Path, line: int, text: bytes, sizes: "array[int]") -> int:
    """Parse a count line with a sign, a BOM or words after the number, or raise `PlanError`.

    `line` counts from 0. `sizes` are the counts of the earlier frames, for the message.
    """
    words = text.removeprefix(codecs.BOM_UTF8).split()
    first = words[0] if words else b""
    # More numbers make it an atom's line, with its element given as a number.
    has_more_numbers = any(word.lstrip(b"+-.")[:1].isdigit() for word in words[1:3])
    if first.removeprefix(b"+").isdigit() and len(first) <= _MOST_DIGITS and not has_more_numbers:
        return int(first)
    hint = f"Check the previous frame's count, {sizes[-1]:,}." if sizes else "Is it an XYZ file?"
    raise PlanError(
        f"{path}, line {line + 1:,}: expected the number of atoms, but found "
        f"{text[:60].decode(errors='replace')!r}. {hint}"
    )


def _cut_short(path: Path, frame_line: int, atoms: int, problem: str) -> PlanError:
    """Return the error for a frame that has fewer atoms than its count line says."""
    return PlanError(
        f"{path}, line {frame_line + 1:,}: the frame declares {atoms:,} atoms, but {problem}. "
        "Correct the count, or restore or remove this frame."
    )
