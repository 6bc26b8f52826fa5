"""`.aselmdb`: compressed JSON rows under ids from 1, less the deleted ones."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._format import Structure
from ._lmdb import LmdbFormat, check_count, reading


class AseLmdb(LmdbFormat):
    name, sorts_lists = "aselmdb", True

    def claims(self, path: Path) -> bool:
        if path.suffix.lower() == ".aselmdb":
            return True
        with reading(path) as transaction:
            return transaction.get(b"nextid") is not None

    def keys(self, path: Path, transaction: Any) -> Sequence[int]:
        def stored(key: bytes, default: Any) -> Any:
            value = transaction.get(key)
            return default if value is None else _decode(value)

        end, deleted = stored(b"nextid", 1), set(stored(b"deleted_ids", []))
        if end == 1 and transaction.stat()["entries"] > 1:
            raise ValueError("it has records but no 'nextid'")
        check_count(path, end - 1 - len(deleted), transaction)
        return [key for key in range(1, end) if key not in deleted] if deleted else range(1, end)

    def atoms_in(self, value: bytes) -> int:
        return len(json_array(_decode(value)["numbers"]))

    def structure_in(self, value: bytes) -> Structure:
        row = _decode(value)
        return Structure(*(json_array(row[key]) for key in ("positions", "cell", "pbc")))


def _decode(value: bytes) -> Any:
    return json.loads(zlib.decompress(value))


def json_array(stored: Any) -> Any:
    """The numbers in an array as ASE's JSON has it: a plain list, tagged, or inside a cell."""
    if isinstance(stored, dict):
        return json_array(stored["array"]) if "array" in stored else stored["__ndarray__"][2]
    return stored
