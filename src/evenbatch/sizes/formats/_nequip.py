"""NequIP's LMDB: pickled dicts of tensors under keys from 0, beside `__metadata__`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .._format import Structure
from ._lmdb import LmdbFormat, check_count, reading
from ._pickles import fields_in, length_of_tensor, tensor_in

if TYPE_CHECKING:
    from lmdb import Transaction

_METADATA = b"__metadata__"


class NequipLmdb(LmdbFormat):
    """The file of NequIP's `NequIPLMDBDataset`."""

    name = "nequip-lmdb"

    def claims(self, path: Path) -> bool:
        """Return whether the file has NequIP's entry of metadata."""
        with reading(path) as transaction:
            return transaction.get(_METADATA) is not None

    def keys(self, path: Path, transaction: "Transaction") -> Sequence[int]:
        """Return the keys from 0, as many as the metadata declares."""
        metadata = transaction.get(_METADATA)
        if metadata is None:  # as older versions wrote it
            return range(transaction.stat()["entries"])
        declared = fields_in(bytes(metadata)).get("num_frames")
        return range(check_count(path, declared, transaction))

    def atoms_in(self, value: bytes) -> int:
        """Return the number of positions in a pickled record."""
        return length_of_tensor(fields_in(value)["pos"])

    def structure_in(self, value: bytes) -> Structure:
        """Return the geometry in a pickled record. One without a cell is not periodic."""
        fields = fields_in(value)
        if "cell" not in fields:
            return Structure(tensor_in(fields["pos"]), np.zeros((3, 3)), False)
        return Structure(*(tensor_in(fields[name]) for name in ("pos", "cell", "pbc")))
