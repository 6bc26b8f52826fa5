"""Text files as people save them: compressed, with a BOM, in UTF-16, with any line ends."""

import bz2
import codecs
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._errors import PlanError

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


def blocks(path: Path) -> Iterator[bytes]:
    """The file in pieces of whole lines. Each line ends in LF, except perhaps the file's last."""
    pending: list[bytes] = []
    held = 0
    for block in _with_line_feeds(_decoded(path)):
        first, last = block.find(b"\n"), block.rfind(b"\n") + 1
        if held + (first if last else len(block)) > MAX_LINE:
            raise PlanError(
                f"{path}, line {_count_lines_before_long(path):,}: longer than the limit of "
                f"{MAX_LINE >> 20} MiB. Check that this is a text file of the expected format."
            )
        if last:
            yield b"".join([*pending, memoryview(block)[:last]])
            pending, held = [], 0
        pending.append(block[last:])
        held += len(block) - last
    # DOS programs end a file with Ctrl-Z.
    if tail := b"".join(pending).rstrip(b"\x1a"):
        yield tail


def _count_lines_before_long(path: Path) -> int:
    lines, held = 1, 0
    for block in _with_line_feeds(_decoded(path)):
        if held + len(block.partition(b"\n")[0]) > MAX_LINE:
            break
        lines += block.count(b"\n")
        held = held * (b"\n" not in block) + len(block.rpartition(b"\n")[2])
    return lines


def _with_line_feeds(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Turn the lone CRs of old Mac files into LFs. The CR of a CRLF stays, as white space."""
    lone = None
    for piece in pieces:
        if lone is None and (b"\n" in piece or b"\r" in piece[:-1]):
            lone = b"\n" not in piece[:-1] and b"\r" in piece.rstrip(b"\r\n")
        yield piece.replace(b"\r", b"\n") if lone else piece


def _decoded(path: Path) -> Iterator[bytes]:
    with path.open("rb") as raw:
        magic = raw.read(6)
    opener = next((opener for key, opener in _COMPRESSED.items() if magic.startswith(key)), open)
    done = 0
    try:
        with opener(path, "rb") as file:
            block = file.read(_BLOCK)
            wide = next((name for bom, name in _WIDE.items() if block.startswith(bom)), None)
            decoder = codecs.getincrementaldecoder(wide)() if wide else None
            block = block.removeprefix(codecs.BOM_UTF8)
            while block:
                done += len(block)
                yield decoder.decode(block).encode() if decoder else block
                block = file.read(_BLOCK)
            if decoder:
                decoder.decode(b"", final=True)
    except (EOFError, OSError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise PlanError(
            f"{path} is cut off or damaged past byte {done:,} of its text ({error}). "
            "Copy or download it again."
        ) from error
