"""Text files as people save them: compressed, with a BOM, in UTF-16, with any line ends."""

import codecs
import contextlib
import io
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..support import PlanError
from ._format import Span

MAX_LINE = 64 << 20  # bytes
_BLOCK = 1 << 20
_HEAD = 4  # bytes, which tell the encoding


def blocks(path: Path, span: Span = None) -> Iterator[bytes]:
    """Yield the file, or a span of its bytes, in pieces of whole lines.

    Each line ends in LF, except perhaps the last.
    """
    pending: list[bytes] = []
    held = done = 0
    for block in _with_line_feeds(_decoded(path, span)):
        first, last = block.find(b"\n"), block.rfind(b"\n") + 1
        if held + (first if last else len(block)) > MAX_LINE:
            # Counting lines would slow every read, so they are counted only now.
            earlier = itertools.islice(blocks(path, span), done)
            raise PlanError(
                f"{path}, line {1 + sum(piece.count(10) for piece in earlier):,}: longer than the "
                f"limit of {MAX_LINE >> 20} MiB. Check that this is text of the expected format."
            )
        if last:
            yield b"".join([*pending, memoryview(block)[:last]])
            pending, held, done = [], 0, done + 1
        pending.append(block[last:])
        held += len(block) - last
    # DOS programs end a file with Ctrl-Z.
    if tail := b"".join(pending).rstrip(b"\x1a"):
        yield tail


def lines(path: Path, span: Span = None) -> Iterator[str]:
    """Yield each line with its end, from UTF-8 or else from Windows' western encoding."""
    for block in blocks(path, span):
        try:
            text = block.decode()
        except UnicodeDecodeError:
            text = block.decode("cp1252", "replace")
        yield from io.StringIO(text, newline="\n")


def is_plain(path: Path) -> bool:
    """Return whether a span of the file's bytes is a span of its text."""
    with path.open("rb") as raw, _opened(path) as (file, encoding):
        return encoding.startswith("utf-8") and raw.read(_HEAD) == file.read(_HEAD)


def _with_line_feeds(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Turn the lone CRs of old Mac files into LFs. The CR of a CRLF stays, as white space."""
    # Python's universal newlines would not do: they make two lines of the CR CR LF that its own csv
    # module writes on Windows.
    lone = None
    for piece in pieces:
        if lone is None and (b"\n" in piece or b"\r" in piece[:-1]):
            lone = b"\n" not in piece[:-1] and b"\r" in piece.rstrip(b"\r\n")
        yield piece.replace(b"\r", b"\n") if lone else piece


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, str]]:
    """Open a file that may be compressed, and give the encoding of its text."""
    from xopen import xopen  # it loads compiled libraries, which only text files need

    # Without a name, xopen goes by the content. A browser may unpack a file and leave it its ".gz".
    with open(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb") as raw:
        file: Any = xopen(raw, "rb", threads=0)
        try:
            yield file, json.detect_encoding(file.peek(_HEAD)[:_HEAD])
        except Exception as error:  # each decompressor has errors of its own
            raise PlanError(
                f"{path} is cut off or damaged near byte {raw.tell():,} ({error}). "
                "Copy or download it again."
            ) from error


def _decoded(path: Path, span: Span) -> Iterator[bytes]:
    """Yield the file's text, or that of a span, in blocks of UTF-8 without a BOM."""
    start, stop = span or (0, None)
    with _opened(path) as (file, encoding):
        if start:
            file.seek(start)
        elif encoding == "utf-8-sig":
            start = len(file.read(len(codecs.BOM_UTF8)))
        pieces = _pieces(file, None if stop is None else stop - start)
        if not encoding.startswith("utf-8"):
            pieces = (text.encode() for text in codecs.iterdecode(pieces, encoding))
        yield from pieces


def _pieces(file: Any, size: int | None) -> Iterator[bytes]:
    """Yield the next `size` bytes of a file, or all that is left of it, a block at a time."""
    while block := file.read(_BLOCK if size is None else min(_BLOCK, size)):
        size = None if size is None else size - len(block)
        yield block
