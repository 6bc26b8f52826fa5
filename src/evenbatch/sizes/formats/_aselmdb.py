"""`.aselmdb`: compressed JSON rows under ids from 1, less the deleted ones."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._format import Structure
from ._lmdb import LmdbFormat, check_count, reading

if TYPE_CHECKING:
    from lmdb import Transaction


class AseLmdb(LmdbFormat):
    """ASE's database in LMDB, as fairchem's datasets have it."""

    name = "aselmdb"
    sorts_lists = True

    def claims(self, path: Path) -> bool:
        """Return whether the file has the suffix .aselmdb, or ASE's entry "nextid"."""
        if path.suffix.lower() == ".aselmdb":
            return True
        with reading(path) as transaction:
            return transaction.get(b"nextid") is not None

    def keys(self, path: Path, transaction: "Transaction") -> Sequence[int]:
        """Return the ids of the rows that have not been deleted.

        The entry "nextid" is one past the highest id, and "deleted_ids" lists the gaps. Raise an
        error if the file has fewer entries than those imply.
        """

        def stored(key: bytes, default: Any) -> Any:
            """Return the decoded entry under `key`, or `default` if there is none."""
            value = transaction.get(key)
            return default if value is None else _decode(bytes(value))

        end = stored(b"nextid", 1)
        deleted = set(stored(b"deleted_ids", []))
        if end == 1 and transaction.stat()["entries"] > 1:
            raise ValueError("it has records but no 'nextid'")
        check_count(path, end - 1 - len(deleted), transaction)
        return [key for key in range(1, end) if key not in deleted] if deleted else range(1, end)

    def atoms_in(self, value: bytes) -> int:
        """Return how many atomic numbers a compressed row has."""
        return len(json_array(_decode(value)["numbers"]))

    def structure_in(self, value: bytes) -> Structure:
        """Return the geometry in a compressed row."""
        row = _decode(value)
        return Structure(*(json_array(row[key]) for key in ("positions", "cell", "pbc")))


def _decode(value: bytes) -> Any:
    """Decompress and parse one entry."""
    return json.loads(zlib.decompress(value))


def json_array(stored: Any) -> Any:
    """Return the numbers of an array in ASE's JSON: a plain list, a tagged one, or a cell."""
    if not isinstance(stored, dict):
        return stored
    if "array" in stored:  # a `Cell`
        return json_array(stored["array"])
    _shape, _dtype, values = stored["__ndarray__"]
    return values
