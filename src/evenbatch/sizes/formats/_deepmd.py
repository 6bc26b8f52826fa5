"""A system of DeePMD-kit: a folder with `type.raw`, and its frames in the folders `set.*`.

A frame is one sample. `type.raw` has an entry for each place that an atom can take in a frame. In a
mixed system, frames differ in size by leaving some of those places empty.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._format import Format, Query, Span, Structure

_TYPES = "real_atom_types.npy"  # of a mixed system, where -1 marks a place that holds no atom


class DeepmdSystem(Format):
    """The folder of one DeePMD system, in which each frame is a sample."""

    name = "deepmd"
    unit = "atoms"

    def claims(self, path: Path) -> bool:
        """Return whether the folder has `type.raw` and at least one set of frames."""
        return (path / "type.raw").is_file() and bool(_sets_in(path))

    def files(self, path: Path) -> list[Path]:
        """Return those of the system's files that hold atoms or geometry."""
        names = "coord.npy", "box.npy", _TYPES
        in_sets = [folder / name for folder in _sets_in(path) for name in names]
        return [file for file in (path / "type.raw", path / "nopbc", *in_sets) if file.exists()]

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        """Return the atoms of each frame, set by set."""
        counts = []
        for folder in _sets_in(path):
            _, is_atom = _frames_of(folder)
            counts.append(is_atom.sum(axis=1))
        return np.concatenate(counts)

    def structures(self, path: Path, span: Span) -> Iterator[Structure]:
        """Yield the geometry of each frame. All are periodic unless a file `nopbc` is there."""
        is_periodic = not (path / "nopbc").exists()
        for folder in _sets_in(path):
            positions, is_atom = _frames_of(folder)
            cells = np.zeros((len(positions), 3, 3))
            if is_periodic:
                cells = np.load(folder / "box.npy").reshape(-1, 3, 3)
            for frame, is_atom_in_frame, cell in zip(positions, is_atom, cells, strict=True):
                yield Structure(frame[is_atom_in_frame], cell, is_periodic)


def _sets_in(system: Path) -> list[Path]:
    """Return a system's folders `set.*` that hold frames, sorted by name."""
    return sorted(file.parent for file in system.glob("set.*/coord.npy"))


def _frames_of(folder: Path) -> tuple[Any, Any]:
    """Return a set's positions, [frames, places, 3], and a mask of the places that hold atoms."""
    places = len((folder.parent / "type.raw").read_bytes().split())
    positions = np.load(folder / "coord.npy", mmap_mode="r").reshape(-1, places, 3)
    if (folder / _TYPES).exists():
        return positions, np.load(folder / _TYPES).reshape(-1, places) >= 0
    return positions, np.broadcast_to(True, positions.shape[:2])
