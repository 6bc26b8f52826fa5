"""FASTA: the residues after each header line."""

from array import array
from pathlib import Path
from typing import Any

from ...support import PlanError
from .._format import Format, Query, Span
from .._text import BLANK, blocks

_RESIDUES = bytes([*range(65, 91), *range(97, 123), *b"*-."])
_BLANK = BLANK.encode()
_BETWEEN = b" \t\x0b\x0c:"  # a colon separates the chains of a complex


class Fasta(Format):
    name, unit = "fasta", "residues"
    suffixes = (".fasta", ".fa", ".faa", ".fna", ".ffn", ".fas")

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        sizes, header = array("q"), 0
        every_line = (line for block in blocks(path) for line in block.encode().splitlines())
        for number, line in enumerate(every_line, 1):
            line = line.strip(_BLANK)
            if line.startswith(b">"):
                sizes.append(0)
                header = number
            elif line and not line.startswith((b";", b"#")):
                other = line.translate(None, _RESIDUES)
                if not sizes or other.translate(None, _BETWEEN):
                    raise PlanError(
                        f"{path}, line {number:,}: expected {'residues or ' * bool(sizes)}a '>' "
                        f"header, but found {line[:60].decode(errors='replace')!r}. Correct it."
                    )
                sizes[-1] += len(line) - len(other)
        if sizes and not sizes[-1]:
            raise PlanError(
                f"{path}, line {header:,}: the last header has no sequence, so the file seems to "
                "be cut off. Copy it again, or remove that line."
            )
        return sizes
