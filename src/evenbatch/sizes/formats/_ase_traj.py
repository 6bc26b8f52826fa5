"""ASE's binary trajectories, read with ASE itself.

A span is a range of frames that one process reads, as (start, end). None is all of them.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...support import need
from .._format import Format, Query, Span, Structure, each_record, record_spans, within


class AseTrajectory(Format):
    """A .traj file, in which each frame is a sample."""

    name = "ase-traj"
    suffixes = (".traj",)
    unit = "atoms"

    def split(self, path: Path, query: Query) -> list[Span]:
        """Split the frames into spans."""
        with _open(path) as frames:
            return record_spans(len(frames), query)

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        """Return the atoms of each frame in a span."""
        return [len(structure.positions) for structure in self.structures(path, span)]

    def structures(self, path: Path, span: Span) -> Iterator[Structure]:
        """Yield the geometry of each frame in a span."""
        with _open(path) as frames:

            def read(number: int) -> Structure:
                """Return the geometry of one frame."""
                # Making `Atoms` of a frame, with its calculator, would take five times as long.
                frame = frames.backend[number]
                return Structure(frame.positions, frame.cell, frame.get("pbc", frames.pbc))

            yield from each_record(path, range(len(frames))[within(span)], read)


def _open(path: Path) -> Any:
    """Open a trajectory with ASE's `TrajectoryReader`, whose `backend` gives the raw frames."""
    return need("ase.io.trajectory", "Reading .traj").Trajectory(str(path), "r")
