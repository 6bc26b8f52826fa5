"""Write fairchem's `metadata.npz`, where its datasets look for their samples' sizes.

`evenbatch index --fairchem` calls this.
"""

import zipfile
from pathlib import Path

import numpy as np

from ..planning import Ints
from ..support import PlanError, writing
from ._registry import explained


def export_fairchem(path: Path, columns: dict[str, Ints]) -> None:
    """Write `columns` as the arrays of a .npz file. An existing file's other arrays are kept."""
    writing.check_folder(path)
    with (
        writing.replacing(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name, values in columns.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values.astype(np.int64, copy=False))
        if path.exists():
            with explained(path, "an existing metadata.npz"):
                _copy_others(path, archive, len(columns["natoms"]))


def _copy_others(path: Path, archive: zipfile.ZipFile, samples: int) -> None:
    """Copy into `archive` the arrays of the file at `path` that it does not have yet.

    Raise `PlanError` if those describe another number of samples.
    """
    with zipfile.ZipFile(path) as old:
        others = [name for name in old.namelist() if name not in archive.namelist()]
        with np.load(path) as arrays:
            if others and len(arrays["natoms"]) != samples:
                raise PlanError(
                    f"{path} has {others} for {len(arrays['natoms']):,} samples, not {samples:,}. "
                    "Move it away, or choose another name."
                )
        for name in others:
            archive.writestr(name, old.read(name))
