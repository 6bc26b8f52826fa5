"""Text files as people save them: compressed, with a BOM, in UTF-16, with any line ends."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..support import PlanError
from ._format import Span

MAX_LINE = 64 << 20  # bytes
_BLOCK = 1 << 20
_COMPRESSED: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
_WIDE = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def blocks(path: Path, span: Span = None) -> Iterator[bytes]:
    """The file, or a span of its bytes, in pieces of whole lines.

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
    """Each line with its end, from UTF-8 or else from Windows' western encoding."""
    for block in blocks(path, span):
        try:
            text = block.decode()
        except UnicodeDecodeError:
            text = block.decode("cp1252", "replace")
        yield from io.StringIO(text, newline="\n")


def is_plain(path: Path) -> bool:
    """Whether a span of the file's bytes is a span of its text."""
    with path.open("rb") as file:
        return not file.read(6).startswith((*_COMPRESSED, *_WIDE))


def _with_line_feeds(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Turn the lone CRs of old Mac files into LFs. The CR of a CRLF stays, as white space."""
    lone = None
    for piece in pieces:
        if lone is None and (b"\n" in piece or b"\r" in piece[:-1]):
            lone = b"\n" not in piece[:-1] and b"\r" in piece.rstrip(b"\r\n")
        yield piece.replace(b"\r", b"\n") if lone else piece


def _decoded(path: Path, span: Span) -> Iterator[bytes]:
    with path.open("rb") as raw:
        magic = raw.read(6)
    opener = next((opener for key, opener in _COMPRESSED.items() if magic.startswith(key)), open)
    done, stop = span or (0, 1 << 62)
    try:
        with opener(path, "rb") as file:
            file.seek(done)
            block = file.read(min(_BLOCK, stop - done))
            wide = next((name for bom, name in _WIDE.items() if block.startswith(bom)), None)
            decoder = codecs.getincrementaldecoder(wide)() if wide else None
            first = True
            while block:
                done += len(block)
                block = decoder.decode(block).encode() if decoder else block
                yield block.removeprefix(codecs.BOM_UTF8) if first else block
                block, first = file.read(min(_BLOCK, stop - done)), False
            if decoder:
                decoder.decode(b"", final=True)
    except (EOFError, OSError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise PlanError(
            f"{path} is cut off or damaged past byte {done:,} of its text ({error}). "
            "Copy or download it again."
        ) from error
