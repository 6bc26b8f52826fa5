"""Read text files as people save them: compressed, with a BOM, in UTF-16, with any line ends.

Every reader of a text format gets its text from `lines` or, for speed, from `blocks`.

Words used here:
- span: a range of the file's bytes, as (start, end). None is the whole file.
- BOM: the byte order mark with which some editors begin a file.
"""

import contextlib
import io
import itertools
import json
import os
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ..support import PlanError
from ._format import Span

MAX_LINE = 64 << 20  # characters
BLANK = string.whitespace + "\x1a"
"""What an empty line may hold. The last is the Ctrl-Z with which DOS programs end a file."""

_BLOCK = 1 << 20  # characters that are read at a time
_HEAD = 4  # bytes, which tell the encoding


def blocks(path: Path, span: Span = None) -> Iterator[str]:
    """Yield the file, or a span of its bytes, in pieces of whole lines.

    Each line ends in LF, except perhaps the last.

    Raise `PlanError` at a line that is longer than `MAX_LINE`.
    """
    with _opened(path, span) as text:
        for blocks_done in itertools.count():
            block = text.read(_BLOCK)
            if not block:
                return
            # Complete the block's last line. The 2 leaves room for a CR and an LF.
            rest_of_line = text.readline(MAX_LINE + 2)
            # The block ends within a line, of which it holds this much.
            length_so_far = len(block) - max(block.rfind("\n"), block.rfind("\r")) - 1
            if length_so_far + len(rest_of_line.rstrip("\r\n")) > MAX_LINE:
                # Counting lines would slow every read, so they are counted only now.
                earlier = [
                    *itertools.islice(blocks(path, span), blocks_done),
                    _with_line_feeds(block),
                ]
                raise _too_long(path, 1 + sum(piece.count("\n") for piece in earlier))
            if rest_of_line.endswith("\r"):  # it may be the first half of the line's end
                rest_of_line += text.readline(MAX_LINE)
            yield _with_line_feeds(block + rest_of_line)


def _with_line_feeds(text: str) -> str:
    """End each line in LF. Python's own rule lacks the CR CR LF that it writes on Windows."""
    if "\r" not in text:
        return text
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _too_long(path: Path, line: int) -> PlanError:
    """Return the error for a line that is longer than `MAX_LINE`."""
    return PlanError(
        f"{path}, line {line:,}: longer than the limit of {MAX_LINE >> 20} MiB. Check that this is "
        "text of the expected format."
    )


def lines(path: Path, span: Span = None) -> Iterator[str]:
    """Yield each line with its end."""
    return itertools.chain.from_iterable(map(io.StringIO, blocks(path, span)))


def is_plain(path: Path) -> bool:
    """Return whether a file is uncompressed UTF-8, so that it can be read from any line on."""
    with path.open("rb") as raw, _decompressed(path) as file:
        head = file.read(_HEAD)
        # The file is uncompressed if its raw bytes begin as the decompressed ones do.
        return json.detect_encoding(head).startswith("utf-8") and raw.read(_HEAD) == head


@contextlib.contextmanager
def _opened(path: Path, span: Span) -> Iterator[TextIO]:
    """Open the text of a file, or of a span of its bytes. Spans need a file that `is_plain`."""
    with _decompressed(path) as file:
        # This tells UTF-8, UTF-16 and UTF-32 apart by the first bytes, also for other text.
        encoding = json.detect_encoding(file.peek(_HEAD)[:_HEAD])
        if span:
            start, end = span
            file.seek(start)
            file = io.BytesIO(file.read(end - start))
        # Sizes are written in ASCII, so a name in another encoding does no harm.
        yield io.TextIOWrapper(file, encoding, errors="replace", newline="")


@contextlib.contextmanager
def _decompressed(path: Path) -> Iterator[Any]:
    """Open the bytes of a file that may be compressed.

    Any error while the caller reads them becomes a `PlanError` that calls the file damaged.
    """
    from xopen import xopen  # it loads compiled libraries, which only text files need

    # Open it by descriptor: without a name, xopen tells the compression from the content. The
    # suffix may be wrong, since a browser may unpack a file and leave it its ".gz".
    with open(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb") as raw:
        try:
            file: Any = xopen(raw, "rb", threads=0)
        except ImportError as error:
            raise PlanError(f"{path} is compressed with zstd: pip install 'xopen[zstd]'") from error
        # Python's xz and bzip2 take damage after a first stream for the end of the file: their
        # `DecompressReader` swallows the errors that `_trailing_error` lists. So let it list none.
        buffer = getattr(file, "_buffer", None)
        reader = getattr(buffer, "raw", None)
        if hasattr(reader, "_trailing_error"):
            vars(reader)["_trailing_error"] = ()
        try:
            yield file
        except PlanError:
            raise
        except Exception as error:  # each decompressor has errors of its own
            raise PlanError(
                f"{path} is cut off or damaged near byte {raw.tell():,} ({error}). Copy or "
                "download it again. If its own tool can unpack it, give the unpacked file."
            ) from error
