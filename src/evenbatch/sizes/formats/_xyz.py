"""XYZ and extended XYZ: a count line, a comment line, then one line an atom."""

import itertools
import re
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...support import PlanError
from .._format import MAX_SPANS, Format, Note, Query, Reading, Span, Structure
from .._text import BLANK, blocks, is_plain, lines
from ._xyz_frames import structure_of

MAX_ATOMS = 100_000_000
_BLANK = BLANK.encode()
_SHORTEST_ATOM = len(b"H 0 0 0\n")
_MOST_SPAN_BYTES = 256 << 20  # since a span is read into memory
_SPAN_BYTES, _EDGE_SPAN_BYTES = 32 << 20, 512 << 10
# A line of one number after a line of several words. A comment that is a number follows a count.
_FRAME_START = re.compile(rb"\n[ \t]*\S+[ \t]+\S[^\n]*\n(?=[ \t]*\d+[ \t\r]*\n)")


class Xyz(Format):
    name, suffixes, unit = "xyz", (".xyz", ".extxyz"), "atoms"
    guesses_spans = True

    def split(self, path: Path, query: Query) -> list[Span]:
        """At likely frame starts. After a wrong guess a span fails, and the whole is read."""
        size, starts = path.stat().st_size, [0]
        stride = max(_EDGE_SPAN_BYTES if query.edges else _SPAN_BYTES, size // MAX_SPANS)
        stride = min(stride, _MOST_SPAN_BYTES)
        with path.open("rb") as file:
            for near in range(stride, size * is_plain(path), stride):
                file.seek(near)
                if found := _FRAME_START.search(file.read(min(stride, 1 << 17))):
                    starts.append(near + found.end())
        return list(itertools.pairwise([*starts, size])) if len(starts) > 1 else [None]

    def sizes(self, path: Path, query: Query, span: Span) -> Reading:
        return _atoms(path, span)

    def doubts(self, path: Path, span: Span) -> tuple[str, ...]:
        return _atoms(path, span).note.doubts

    def structures(self, path: Path, span: Span) -> Iterator[Structure]:
        rest = lines(path, span)
        following = next(rest, "")
        for atoms in _atoms(path, span).sizes.tolist():
            while not following.strip():
                following = next(rest)
            comment, *rows = itertools.islice(rest, atoms + 1)
            vectors = []
            while (following := next(rest, "")).lstrip().startswith("VEC"):
                vectors.append(following)
            yield structure_of(comment, rows, vectors)


def _atoms(path: Path, span: Span) -> Reading:
    """Atoms in each frame. Only count lines are parsed: the rest is skipped by its line ends."""
    sizes = array("q")
    before = 0  # lines in earlier blocks
    header = atoms = following = 0  # the line numbers, from 0, of the latest frame and the next
    tail = [b"", b""]
    blank: tuple[int, int] | None = None  # the first blank line, and the frames above it
    for block in map(str.encode, blocks(path, span)):
        ends = np.flatnonzero(np.frombuffer(block, np.uint8) == 10)
        starts = np.concatenate([[0], ends + 1, [len(block) + 1] * (not block.endswith(b"\n"))])
        starts = starts.astype(np.int64)
        at, count = starts.data, len(starts) - 1
        # A count that is too high swallows the next frame's count line, which is short.
        short = iter((np.flatnonzero(np.diff(starts) < _SHORTEST_ATOM) + before).tolist())
        suspect = next(short, None)
        while True:
            while suspect is not None and suspect < following:
                if suspect > header + 1:
                    raise _cut_short(path, header, atoms, f"line {suspect + 1:,} is no atom")
                suspect = next(short, None)
            if following >= before + count:
                break
            line = block[at[following - before] : at[following - before + 1]]
            header, text = following, line.strip(_BLANK)
            if text.isdigit() and len(text) < 20:
                atoms = int(text)
            elif not text or (sizes and text.startswith(b"VEC")):  # ASE's way to give a cell
                if not text and blank is None:
                    blank = following + 1, len(sizes)
                following += 1
                continue
            else:
                atoms = _count(path, following, text, sizes)
            if atoms > MAX_ATOMS:
                raise PlanError(
                    f"{path}, line {header + 1:,}: {atoms:,} atoms is past the limit of "
                    f"{MAX_ATOMS:,} in a frame. Check that this is an XYZ file."
                )
            sizes.append(atoms)
            following += atoms + 2
        before += count
        tail = [*tail, *(block[at[i] : at[i + 1]] for i in range(max(count - 2, 0), count))][-2:]
    if following > before:
        raise _cut_short(path, header, atoms, f"the file ends after line {before:,}")
    columns = max(len(tail[0].split()), 4) if atoms > 1 else 4
    if atoms and following - header > 1 and len(tail[1].split()) < columns:
        raise _cut_short(path, header, atoms, f"line {before:,} is cut off")
    if blank is None or blank[1] == len(sizes):
        return Reading(np.frombuffer(sizes, np.int64))
    if span:  # only a read from the start can count the frames above it
        raise PlanError(f"{path} has a blank line between frames.")
    doubt = (
        f"it has {len(sizes):,} frames, but ASE stops at the blank line {blank[0]:,}, after "
        f"{blank[1]:,}. Remove the blank lines between frames, so that every reader sees them all."
    )
    return Reading(np.frombuffer(sizes, np.int64), Note(doubts=(doubt,)))


def _count(path: Path, line: int, text: bytes, sizes: "array[int]") -> int:
    """A count line as rarer programs write it: with a sign, a BOM, or words after the number."""
    first, *rest = text.removeprefix(b"\xef\xbb\xbf").split()[:3] or [b""]
    numeric = any(word.lstrip(b"+-.")[:1].isdigit() for word in rest)
    if first.removeprefix(b"+").isdigit() and len(first) < 20 and not numeric:
        return int(first)
    hint = f"Check the previous frame's count, {sizes[-1]:,}." if sizes else "Is it an XYZ file?"
    raise PlanError(
        f"{path}, line {line + 1:,}: expected the number of atoms, but found "
        f"{text[:60].decode(errors='replace')!r}. {hint}"
    )


def _cut_short(path: Path, header: int, atoms: int, fact: str) -> PlanError:
    return PlanError(
        f"{path}, line {header + 1:,}: the frame declares {atoms:,} atoms, but {fact}. "
        "Correct the count, or restore or remove this frame."
    )
