"""FASTA: the residues after each header line.

A residue is one letter of a sequence: an amino acid or a nucleotide.
"""

import string
from array import array
from pathlib import Path
from typing import Any

from ...support import PlanError
from .._format import Format, Query, Span
from .._text import BLANK, blocks

_RESIDUES = string.ascii_letters.encode() + b"*-."  # also a stop, and the gaps of an alignment
_BLANK = BLANK.encode()
_BETWEEN = b" \t\x0b\x0c:"  # a colon separates the chains of a complex


class Fasta(Format):
    """A file of protein or nucleotide sequences, each under a line that begins with ">"."""

    name = "fasta"
    unit = "residues"
    suffixes = (".fasta", ".fa", ".faa", ".fna", ".ffn", ".fas")

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        """Count the residues of each sequence. Lines that begin with ";" or "#" are comments."""
        sizes = array("q")
        header_line = 0
        every_line = (line for block in blocks(path) for line in block.encode().splitlines())
        for number, line in enumerate(every_line, 1):
            line = line.strip(_BLANK)
            if line.startswith(b">"):
                sizes.append(0)
                header_line = number
            elif line and not line.startswith((b";", b"#")):
                # Delete the residues from the line. Only separators may remain.
                non_residues = line.translate(None, _RESIDUES)
                if not sizes or non_residues.translate(None, _BETWEEN):
                    expected = "residues or a '>' header" if sizes else "a '>' header"
                    raise PlanError(
                        f"{path}, line {number:,}: expected {expected}, "
                        f"but found {line[:60].decode(errors='replace')!r}. Correct it."
                    )
                sizes[-1] += len(line) - len(non_residues)
        if sizes and not sizes[-1]:
            raise PlanError(
                f"{path}, line {header_line:,}: the last header has no sequence, so the file "
                "seems to be cut off. Copy it again, or remove that line."
            )
        return sizes
