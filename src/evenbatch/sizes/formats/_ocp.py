"""Open Catalyst LMDB: pickled graphs under keys from 0."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .._format import Structure
from ._lmdb import LmdbFormat, check_count
from ._pickles import Inert, Unpickler, fields_in, length_of_tensor, tensor_in

if TYPE_CHECKING:
    from lmdb import Transaction


class OcpLmdb(LmdbFormat):
    """A file of Open Catalyst graphs. It takes any LMDB file that no other format claims."""

    name = "ocp-lmdb"

    def keys(self, path: Path, transaction: "Transaction") -> Sequence[int]:
        """Return the keys from 0: as many as the entry "length" says, or one for each graph."""
        length = transaction.get(b"length")
        if length is not None:
            return range(check_count(path, Unpickler(io.BytesIO(length)).load(), transaction))
        count = transaction.stat()["entries"]
        if transaction.get(b"metadata") is not None:  # an entry that is no graph
            count -= 1
        return range(count)

    def atoms_in(self, value: bytes) -> int:
        """Return a pickled graph's `natoms`, or else the number of its positions."""
        fields = fields_in(value)
        atoms = fields.get("natoms")
        if isinstance(atoms, int):
            return atoms
        return length_of_tensor(fields["pos"])

    def structure_in(self, value: bytes) -> Structure:
        """Return the geometry of a pickled graph, which is periodic unless it says otherwise."""
        fields = fields_in(value)
        pbc = fields.get("pbc", True)
        if isinstance(pbc, Inert):
            pbc = tensor_in(pbc)
        return Structure(tensor_in(fields["pos"]), tensor_in(fields["cell"]), pbc)
