"""Ask a dataset for the sizes that it knows without loading a sample.

`sizes_of` calls `stored_sizes`, which tries each kind of dataset that we know in turn.
Frameworks are found in `sys.modules`: a dataset of one that is not imported cannot exist.

Words used here:
- columns: arrays of sizes by name, such as "atoms". A single array without a name goes under
  `PLAIN`.
- note: how sizes were found: their column, their unit, and "doubts", the texts of warnings.
  Functions append these to the list `notes`.
- `indices`, `wanted`: the samples whose sizes are asked for. `indices` may be None for all, while
  `wanted` is always an array.
- `is_a(value, module, name)`: `isinstance`, for a class whose module may not be imported.
- event, pulse: in GraphNeT, a sample, and one reading of a sensor within it.
"""

import inspect
import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..planning import PLAIN, Ints, as_columns
from ..support import PlanError, is_a, is_table
from ._format import ATOMS_AND_EDGES, COUNTED_EDGES, Note
from ._hugging_face import hugging_face_sizes
from ._read import read_sizes
from ._recognising import edges_of, is_sparse
from .formats._graphnet import pulses_in_chunks, pulses_in_database
from .formats._graphnet_lmdb import pulses_in_lmdb

if TYPE_CHECKING:
    from torch_geometric.data import InMemoryDataset

Columns = dict[str, Ints]  # sizes by their name, which is `PLAIN` if they have none
# Methods by which a dataset gives its sizes: ours, fairchem's, and two of metatrain's.
_METHODS = ("data_sizes", "get_metadata", "get_all_atom_counts", "get_num_atoms")

_GRAPHNET_DATASETS = ("SQLiteDataset", "ParquetDataset", "LMDBDataset")


class NoSizes(PlanError):
    """The dataset does not know its sizes."""

    def __init__(self, dataset: Any, reason: str = "", measure: str | None = None) -> None:
        self.reason = reason
        super().__init__(
            f"{type(dataset).__name__} does not give its samples' sizes{reason}. Supply them:\n"
            "  1. as an array: DistributedBatchSampler(evenbatch.read_sizes(path), ...)\n"
            "  2. from the dataset: def data_sizes(self, indices): return self.sizes[indices]\n"
            "  3. by a scan: DistributedBatchSampler(dataset, "
            f"measure={measure or 'a_function_from_a_sample_to_its_size'}, ...)"
        )

    def __reduce__(self) -> Any:
        """Pickle as a plain `PlanError`, since `__init__` would need the dataset again."""
        return PlanError, self.args


def is_sizes(value: Any) -> bool:
    """Return whether this is meant as sizes, even bad ones, and not as a dataset of samples."""
    if isinstance(value, (str, bytes)) or any(has(value, name) for name in _METHODS):
        return False
    if isinstance(value, Mapping):
        return not is_a(value, "datasets", "DatasetDict")
    if isinstance(value, Sequence):
        # A list of sizes begins with a number, or a tensor of one. An empty list counts as sizes.
        first = value[0] if len(value) else 0
        return isinstance(first, numbers.Number) or getattr(first, "ndim", None) == 0
    return has(value, "__array__")


def stored_sizes(
    dataset: Any, column: str | None, notes: list[Note], indices: Ints | None = None
) -> Columns:
    """Return the stored sizes of the samples at `indices`, or of all, or raise `NoSizes`.

    `column` is the one that the user named, if any. How the sizes were found is added to `notes`.
    """
    if column is not None and is_table(dataset):
        dataset = np.asarray(dataset[column])
    if is_sizes(dataset):
        return _select(as_columns(dataset), indices)
    refuse_stream(dataset)
    if not hasattr(type(dataset), "__len__") or is_a(dataset, "datasets", "DatasetDict"):
        raise PlanError(
            f"A {type(dataset).__name__} is no dataset with a length and an index. Pass one split "
            "of a map-style dataset, or an array of sizes."
        )
    wanted = np.arange(len(dataset)) if indices is None else indices
    if has(dataset, "data_sizes"):
        notes.append(Note(unit="from data_sizes"))
        return _checked_answer(dataset, "data_sizes", dataset.data_sizes(wanted), len(wanted))
    # Unwrap a Subset or a concatenation before trying a framework's methods, further below. Its
    # own such methods often describe the whole dataset inside it.
    if is_a(dataset, "torch.utils.data", "Subset"):
        parent_indices = np.asarray(dataset.indices, np.int64)
        parent_length = len(dataset.dataset)
        if (
            len(parent_indices) != len(dataset)
            or ((parent_indices >= parent_length) | (parent_indices < -parent_length)).any()
        ):
            raise PlanError(
                f"A Subset has indices outside its {parent_length:,} samples. Correct them."
            )
        # The remainder turns negative indices into those that count from the start.
        return stored_sizes(
            dataset.dataset, column, notes, parent_indices[wanted] % max(parent_length, 1)
        )
    if is_concatenation(dataset):
        return _concatenated(dataset, column, notes, wanted)
    if is_a(dataset, "datasets", "Dataset"):
        return {PLAIN: hugging_face_sizes(dataset, column, notes, wanted)}
    if is_a(dataset, "torch_geometric.data", "InMemoryDataset"):
        notes.append(Note(unit="nodes and edges"))
        return _select(_pyg_sizes(dataset), indices)
    if any(is_a(dataset, "graphnet.data.dataset", kind) for kind in _GRAPHNET_DATASETS):
        notes.append(Note(unit="pulses"))
        return _select(
            _checked_answer(dataset, "(pulses)", _graphnet_pulses(dataset), len(dataset)), indices
        )
    columns = _atomistic_sizes(dataset, wanted)
    if columns is not None:
        notes.append(Note(unit=f"{COUNTED_EDGES}edges" if len(columns) > 1 else "atoms"))
        return columns
    notes.append(Note(unit="atoms"))
    return _atoms_from_methods(dataset, indices, wanted)


def _atoms_from_methods(dataset: Any, indices: Ints | None, wanted: Ints) -> Columns:
    """Ask for the atoms by fairchem's or metatrain's methods, or raise `NoSizes` if it has none.

    `wanted` is `indices`, or all indices if that is None.
    """
    if has(dataset, "get_metadata"):
        return fairchem_atoms(dataset, wanted)
    try:
        if has(dataset, "get_all_atom_counts"):
            counts = dataset.get_all_atom_counts()
            return _select(
                _checked_answer(dataset, "get_all_atom_counts", counts, len(dataset)), indices
            )
        if has(dataset, "get_num_atoms"):
            counts = [dataset.get_num_atoms(index) for index in wanted.tolist()]
            return _checked_answer(dataset, "get_num_atoms", counts, len(wanted))
    except PlanError:
        raise
    except ValueError as error:  # metatrain's zip without stored counts
        raise NoSizes(dataset, f" ({error})") from error
    if any(hasattr(dataset, name) for name in _METHODS):  # only through its `__getattr__`
        raise NoSizes(
            dataset, ", but for those of a dataset that it wraps, which may be in another order"
        )
    raise NoSizes(dataset)


def refuse_stream(dataset: Any) -> None:
    """Raise `PlanError` for an iterable dataset, unless it has a method that gives its sizes."""
    if is_stream(dataset) and not any(has(dataset, name) for name in _METHODS):
        raise PlanError(
            f"A {type(dataset).__name__} is a stream, whose samples have no index. Pack it with "
            "evenbatch.Stream(source, measure=..., max_total=...)."
        )


def is_stream(dataset: Any) -> bool:
    """Return whether a dataset can only be iterated over, and not indexed."""
    if any(is_a(dataset, module, "IterableDataset") for module in ("torch.utils.data", "datasets")):
        return True
    return isinstance(dataset, Iterable) and not hasattr(type(dataset), "__getitem__")


def _atomistic_sizes(dataset: Any, wanted: Ints) -> Columns | None:
    """Return the sizes in a list of ASE's `Atoms`, or in MACE's or NequIP's data. Or else None.

    MACE's give atoms and edges, and the others atoms alone.
    """
    first = dataset[0] if isinstance(dataset, (list, tuple)) and dataset else None
    if is_a(first, "ase", "Atoms"):
        return as_columns([len(dataset[index]) for index in wanted.tolist()])
    if is_a(first, "mace.data", "AtomicData"):
        graphs = [graph_sizes(dataset[index]) for index in wanted.tolist()]
        return as_columns({name: [sizes[name] for sizes in graphs] for name in ATOMS_AND_EDGES})
    if is_a(dataset, "mace.data", "HDF5Dataset"):
        # The file has no edges, so count them within its cutoff, and keep them for later runs.
        sizes = read_sizes(dataset.file_path, ATOMS_AND_EDGES, dataset.r_max, index=True)
        return _select(_checked_answer(dataset, "(its file)", sizes, len(dataset)), wanted)
    if is_a(dataset, "nequip.data.dataset", "AtomicDataset"):
        # NequIP's LMDB files may store all counts. Otherwise ask for those of the wanted samples.
        stored = None
        if has(dataset, "get_metadata"):
            stored = dataset.get_metadata("num_atoms_per_entry")
        if stored is None:
            return _checked_answer(
                dataset, "num_atoms", dataset.num_atoms(wanted.tolist()), len(wanted)
            )
        return _select(_checked_answer(dataset, "get_metadata", stored, len(dataset)), wanted)
    return None


def graph_sizes(graph: Any) -> dict[str, int]:
    """Return the atoms and edges of one of MACE's graphs."""
    return {"atoms": len(graph.positions), "edges": graph.edge_index.shape[1]}


def is_concatenation(dataset: Any) -> bool:
    """Return whether this is torch's `ConcatDataset`, or fairchem's, which has `real_sizes`."""
    return is_a(dataset, "torch.utils.data", "ConcatDataset") or has(dataset, "real_sizes")


def chunk_sizes(dataset: Any) -> list[int] | None:
    """Return how many samples lie in each of a dataset's files, or None if that is not known.

    Every part of a `ConcatDataset` must know it, and a `Subset` must keep the order of the files.
    """
    if has(dataset, "chunk_sizes"):
        return [int(count) for count in dataset.chunk_sizes]
    if is_a(dataset, "torch.utils.data", "ConcatDataset"):
        parts = [chunk_sizes(part) for part in dataset.datasets]
        if None in parts:
            return None
        return [count for part in parts for count in part or ()]
    if is_a(dataset, "torch.utils.data", "Subset") and (
        parent_counts := chunk_sizes(dataset.dataset)
    ):
        # Find each sample's file. If those never go back, count the Subset's samples in each.
        file_of_sample = np.searchsorted(
            np.cumsum(parent_counts), np.asarray(dataset.indices), side="right"
        )
        if (np.diff(file_of_sample) >= 0).all():
            return [int(count) for count in np.bincount(file_of_sample)]
    return None


def fairchem_atoms(dataset: Any, wanted: Ints) -> Columns:
    """Return the atoms of the `wanted` samples, from fairchem's `get_metadata`."""
    # Without stored sizes, fairchem's ASE datasets would read every structure.
    if has(dataset, "metadata_hasattr") and not dataset.metadata_hasattr("natoms"):
        raise NoSizes(dataset, " (it has no metadata.npz: see `evenbatch index --fairchem`)")
    # Its own base class is far quicker with an array. Others may need a list.
    takes_array = is_a(dataset, "fairchem.core.datasets.base_dataset", "BaseDataset")
    atoms = dataset.get_metadata("natoms", wanted if takes_array else wanted.tolist())
    if atoms is None:
        raise NoSizes(dataset, " (its metadata has no 'natoms')")
    return _checked_answer(dataset, "get_metadata", np.ravel(atoms), len(wanted))


def has(value: Any, name: str) -> bool:
    """Return whether an object has this attribute itself, and not only through `__getattr__`.

    A wrapper may forward a method to the dataset inside it, whose samples are in another order.
    """
    return inspect.getattr_static(value, name, None) is not None


def _checked_answer(dataset: Any, method: str, answer: Any, expected: int) -> Columns:
    """Return what a dataset's `method` gave as columns, if it is `expected` valid sizes."""
    label = f"{type(dataset).__name__}.{method}"
    columns = as_columns(answer, f"{label}(...)")
    count = len(next(iter(columns.values())))
    if count != expected:
        raise PlanError(
            f"{label} gave {count:,} sizes for {expected:,} samples. It must give one for each; "
            "if they are stored, they are stale."
        )
    return columns


def _select(columns: Columns, indices: Ints | None) -> Columns:
    """Return the sizes at `indices` from each column, or all if that is None."""
    if indices is None:
        return columns
    return {name: sizes[indices] for name, sizes in columns.items()}


def _concatenated(dataset: Any, column: str | None, notes: list[Note], wanted: Ints) -> Columns:
    """Return the sizes of a `ConcatDataset`'s `wanted` samples, asking each part for its own.

    A part is one of the datasets that it joins. All must give sizes of the same names.
    """
    ends = np.asarray(dataset.cumulative_sizes, np.int64)
    part_of = np.searchsorted(ends, wanted, side="right")
    order = np.argsort(part_of, kind="stable")
    # For each part, the positions in `wanted` of the samples that lie in it.
    positions_by_part = np.split(order, np.searchsorted(part_of[order], np.arange(1, len(ends))))
    result: Columns = {}
    for part, start, positions in zip(
        dataset.datasets, [0, *ends], positions_by_part, strict=False
    ):
        if len(positions):
            # fairchem's `ConcatDataset` repeats its small parts, hence the remainder.
            columns = stored_sizes(part, column, notes, (wanted[positions] - start) % len(part))
            if not result:
                result = {name: np.empty(len(wanted), np.int64) for name in columns}
            if list(columns) != list(result):
                raise PlanError(
                    f"The parts of a ConcatDataset give different sizes: {list(result)} and "
                    f"{list(columns)}. Make their data_sizes return the same names."
                )
            for name, sizes in columns.items():
                result[name][positions] = sizes
    return result or {PLAIN: np.empty(0, np.int64)}


def _pyg_sizes(dataset: "InMemoryDataset") -> Columns:
    """Return the nodes and edges of each graph of a PyG dataset, without loading the graphs.

    Only edges in a list or a sparse matrix need each graph to be loaded. Warn if the dataset has a
    transform, which may change the sizes.
    """
    if dataset.transform is not None:
        warnings.warn(
            "The sizes are those before the dataset's transform. If it adds nodes or edges, "
            "pass measure= instead; check_sizes tells.",
            stacklevel=2,
        )
    # `InMemoryDataset.collate` joins all graphs into `_data`. For each attribute, `slices` has the
    # offsets at which the graphs begin. A heterogeneous graph has a store for each type.
    data, slices = dataset._data, dataset.slices
    totals: dict[str, Any]
    if slices is None:  # a single graph is stored whole
        totals = {"nodes": np.array([data.num_nodes]), "edges": np.array([edges_of(data)])}
    else:

        def slices_of(store: Any) -> Any:
            """Return the offsets of one store's attributes. Only a type's store has a `_key`."""
            return slices if store._key is None else slices.get(store._key, {})

        totals = {
            "nodes": sum(_pyg_nodes(dataset, store, slices_of(store)) for store in data.node_stores)
        }
        edge_slices = [slices_of(store) for store in data.edge_stores]
        edge_offsets = [offsets["edge_index"] for offsets in edge_slices if "edge_index" in offsets]
        edge_index = data.edge_stores[0].get("edge_index") if edge_offsets else None
        if isinstance(edge_index, list) or is_sparse(edge_index):  # its slices do not count edges
            totals["edges"] = np.array([edges_of(dataset.get(i)) for i in range(dataset.len())])
        elif edge_offsets:
            totals["edges"] = sum(np.diff(ends.numpy()) for ends in edge_offsets)
    # The slices cover all graphs, also after `dataset[:100]` or `shuffle()` has picked some.
    picked = np.asarray(dataset.indices(), np.int64)
    return as_columns({name: total[picked] for name, total in totals.items()}, "graph sizes")


def _pyg_nodes(dataset: "InMemoryDataset", store: Any, slices: Any) -> Any:
    """Return each graph's nodes in one PyG store: as stored, or from an attribute of the nodes.

    A store holds the attributes of one type of node, for all graphs together. `slices` has, for
    each attribute, the offsets at which the graphs begin.
    """
    if (counts := getattr(store, "_num_nodes", None)) is not None:
        return np.asarray(counts)
    for name in ("x", "feat", "pos", "batch", "node_type", "n_id", "z", "atomic_numbers"):
        if name in slices and hasattr(store[name], "ndim"):
            return np.diff(slices[name].numpy())
    raise NoSizes(dataset, " (its graphs have neither x, pos nor num_nodes)")


def _graphnet_pulses(dataset: Any) -> Ints:
    """Return the pulses of each event of a GraphNeT dataset, counted in its files.

    Raise `NoSizes` unless each pulse becomes exactly one node.
    """
    if getattr(dataset, "_pre_computed_representation", None) is not None:
        raise NoSizes(dataset, " (its graphs are stored ready-made)")
    definition = dataset._data_representation  # turns an event's pulses into a graph
    drops_pulses = (
        getattr(definition, "_sensor_mask", None) is not None or dataset._string_selection
    )
    node_definition = type(getattr(definition, "_node_definition", None)).__name__
    if (
        node_definition != "NodesAsPulses"
        or drops_pulses
        or getattr(definition, "_add_inactive_sensors", False)
    ):
        raise NoSizes(dataset, " (its nodes are not simply its pulses)")
    tables = dataset._pulsemaps  # the names of the tables that have a row for each pulse
    key = dataset._index_column  # the column that has each row's event number
    # These are events' numbers, or for Parquet the numbers of whole files.
    selection = np.asarray(dataset._indices, np.int64)
    if is_a(dataset, "graphnet.data.dataset", "LMDBDataset"):
        # Each entry is an event's number, or a row that begins with it.
        events = selection.reshape(len(selection), -1)[:, 0]
        return pulses_in_lmdb(Path(dataset._path), tables, events, dataset._env)
    if has(dataset, "chunk_sizes"):  # a ParquetDataset
        truth = dataset._truth_table
        return pulses_in_chunks(Path(dataset._path), tables, truth, selection.tolist(), key)
    # What remains is SQLite: a single database, or else several.
    if selection.ndim == 1:
        return pulses_in_database(Path(dataset._path), tables, selection, key)
    pulses = np.zeros(len(selection), np.int64)
    for number, path in enumerate(dataset._path):  # pairs of an event and its database
        in_database = selection[:, 1] == number
        pulses[in_database] = pulses_in_database(Path(path), tables, selection[in_database, 0], key)
    return pulses
