"""Find each sample's size, from files or from a dataset object. The planner starts from these.

From files: `_read` has `read_sizes`. `_sources` lists the files, `_registry` picks a reader from
`formats/` for each, `_scan` runs the readers, and `_index` keeps the result for later runs.

From a dataset: `_dataset` has `sizes_of`. `_protocols` asks the dataset for sizes that it has
stored, and `_measure` loads and measures every sample instead.
"""

from ._columns import frames
from ._dataset import check_sizes, described_sizes_of, fields_sizes, guessed_column, sizes_of
from ._edges import ROUNDING, StructureMeasure, as_measure, structure_in
from ._export import export_fairchem
from ._file_identity import identity as identity_of_files
from ._format import ATOMS_AND_EDGES, COUNTED_EDGES, STRUCTURE_SIZES, measure_for_caps, usual_cost
from ._measure import SPOTS
from ._measurer import Measurer
from ._notes import describe
from ._protocols import (
    NoSizes,
    chunk_sizes,
    graph_sizes,
    is_concatenation,
    is_sizes,
    is_stream,
    refuse_stream,
)
from ._random_state import random_state_kept
from ._read import by_name, columns_in, described_sizes, joined, read_sizes, scanned, shown
from ._recognising import TEXT, measure_for, seen_sizes, usual_size
from ._registry import register_format
from ._sources import ORDERS
from ._text import lines as text_lines

__all__ = [
    "ATOMS_AND_EDGES",
    "COUNTED_EDGES",
    "ORDERS",
    "ROUNDING",
    "SPOTS",
    "STRUCTURE_SIZES",
    "TEXT",
    "Measurer",
    "NoSizes",
    "StructureMeasure",
    "as_measure",
    "by_name",
    "check_sizes",
    "chunk_sizes",
    "columns_in",
    "describe",
    "described_sizes",
    "described_sizes_of",
    "export_fairchem",
    "fields_sizes",
    "frames",
    "graph_sizes",
    "guessed_column",
    "identity_of_files",
    "is_concatenation",
    "is_sizes",
    "is_stream",
    "joined",
    "measure_for",
    "measure_for_caps",
    "random_state_kept",
    "read_sizes",
    "refuse_stream",
    "register_format",
    "scanned",
    "seen_sizes",
    "shown",
    "sizes_of",
    "structure_in",
    "text_lines",
    "usual_cost",
    "usual_size",
]
