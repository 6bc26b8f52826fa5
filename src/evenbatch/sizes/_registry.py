"""The list of known file formats, and which of them a path has.

`_sources` asks here for each file or folder. Users add to the list with `register_format`.

A format "claims" a file or folder if it recognises the content as its own.
"""

import contextlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from ..support import PlanError
from ._format import Format, Query, Span
from .formats._arrow import Arrow, Parquet
from .formats._ase_db import AseDatabase
from .formats._ase_traj import AseTrajectory
from .formats._aselmdb import AseLmdb
from .formats._csv import Csv
from .formats._deepmd import DeepmdSystem
from .formats._fasta import Fasta
from .formats._graphnet import GraphnetParquet, GraphnetSqlite
from .formats._graphnet_lmdb import GraphnetLmdb
from .formats._json import Json
from .formats._kaldi import Kaldi
from .formats._lmdb import AlreadyOpen
from .formats._mace import MaceHdf5
from .formats._metatrain import MetatrainMemmap, MetatrainZip
from .formats._nequip import NequipLmdb
from .formats._numpy import FairchemMetadata, Npy, Npz
from .formats._ocp import OcpLmdb
from .formats._qm9 import Qm9Xyz
from .formats._xyz import Xyz

# Endings of compressed files. The last three cannot be read. They are listed so that such a file
# in a folder gives an error, and is not passed over.
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lzma", ".lz4", ".br")
# Where a suffix is shared, the first format that claims the content has it.
_FORMATS: list[Format] = [
    Qm9Xyz(),
    Xyz(),
    AseDatabase(),
    AseTrajectory(),
    AseLmdb(),
    NequipLmdb(),
    OcpLmdb(),
    MaceHdf5(),
    GraphnetLmdb(),
    MetatrainZip(),
    MetatrainMemmap(),
    GraphnetSqlite(),
    GraphnetParquet(),
    Fasta(),
    DeepmdSystem(),
    Kaldi(),
    Npy(),
    FairchemMetadata(),
    Npz(),
    Parquet(),
    Arrow(),
    Json(),
    Csv(),
]


def register_format(
    name: str,
    read: Callable[[Path], ArrayLike],
    *,
    suffixes: str | Sequence[str],
    claims: Callable[[Path], bool] | None = None,
    version: str | None = None,
) -> None:
    """Teach `read_sizes` a file format. It goes before the built-in ones.

    Args:
        name: for messages and `format=`. It replaces a format of the same name.
        read: returns one size for each sample of a file.
        suffixes: the endings of its files, such as ".pdb".
        claims: where a suffix is shared, says whether a file's content is of this format.
        version: lets later runs use this one's index. Change it whenever `read` changes.
    """
    endings = (suffixes,) if isinstance(suffixes, str) else tuple(suffixes)
    if not callable(read) or not endings or not all(end.startswith(".") for end in endings):
        raise PlanError("A format needs a function to read it, and suffixes such as '.pdb'.")
    custom = _Custom(name, read, endings, claims, version)
    _FORMATS[:] = [custom, *(known for known in _FORMATS if known.name != name)]


class _Custom(Format):
    """A format that a user has added with `register_format`, whose arguments it takes."""

    def __init__(
        self,
        name: str,
        read: Callable[[Path], ArrayLike],
        suffixes: tuple[str, ...],
        claims: Callable[[Path], bool] | None,
        version: str | None,
    ) -> None:
        self.name = name
        self._read = read
        self._claims = claims
        self.suffixes = tuple(map(str.lower, suffixes))
        # Nothing tells whether `read` has changed, so without a version no earlier index is
        # trusted.
        self.version = secrets.token_hex(16) if version is None else version

    def claims(self, path: Path) -> bool:
        """Return whether the user's `claims` accepts the file. Without one, every file counts."""
        return self._claims is None or bool(self._claims(path))

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        """Read the whole file with the user's function."""
        return self._read(path)


def named(name: str) -> Format:
    """Return the format of this name, or raise `PlanError`."""
    for known in _FORMATS:
        if known.name == name:
            return known
    raise PlanError(f"format={name!r} is unknown. Choose from {[f.name for f in _FORMATS]}.")


def by_suffix(path: Path) -> list[Format]:
    """Return the formats that a file's name allows, with or without an ending such as ".gz"."""
    name = path.name.lower()
    names = (name, *(name.removesuffix(ending) for ending in _COMPRESSED))
    return [known for known in _FORMATS if any(n.endswith(known.suffixes) for n in names)]


def of_folder(path: Path) -> Format | None:
    """Return the format of a folder that is one dataset, or None for any other folder."""
    with explained(path, "a dataset"):
        for known in _FORMATS:
            # A format without suffixes is one whose datasets are folders.
            if not known.suffixes and known.claims(path):
                return known
    return None


def of_file(path: Path) -> Format:
    """Return a file's format, going by its suffix and then its content, or raise `PlanError`."""
    candidates = by_suffix(path)
    with explained(path, " or ".join(known.name for known in candidates)):
        for known in candidates:
            if known.claims(path):
                return known
    if candidates:
        raise PlanError(
            f"{path} is not {' or '.join(known.name for known in candidates)}, going by its "
            "content. Name its format with format= (--format), or use register_format."
        )
    suffixes = " ".join(dict.fromkeys(end for known in _FORMATS for end in known.suffixes))
    raise PlanError(
        f"{path} has none of the known suffixes: {suffixes}. "
        "Name its format with format= (--format), or use register_format."
    )


@contextlib.contextmanager
def explained(path: object, expected: str) -> Iterator[None]:
    """Turn any error in this block into a `PlanError` that names the file and its format.

    `expected` names that format. A `PlanError` passes unchanged. So does `AlreadyOpen`, on which
    `read_sizes` tries again in a new process.
    """
    try:
        yield
    except (PlanError, AlreadyOpen):
        raise
    except Exception as error:
        raise PlanError(
            f"{path} cannot be read as {expected}: {str(error).strip() or type(error).__name__}. "
            "Check that its own library opens it; if it has another format, pass format=."
        ) from error
