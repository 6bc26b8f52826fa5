"""The sizes that datasets know without loading a sample.

Frameworks are found in `sys.modules`: a dataset of one that is not imported cannot exist.
"""

import inspect
import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..planning import PLAIN, Ints, as_columns
from ..support import PlanError, is_a, is_table
from ._format import ATOMS_AND_EDGES, COUNTED_EDGES, Note
from ._hugging_face import hugging_face_sizes
from ._read import read_sizes
from ._recognising import edges_of, is_sparse
from .formats._graphnet import pulses_in_chunks, pulses_in_database
from .formats._graphnet_lmdb import pulses_in_lmdb

Columns = dict[str, Ints]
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
        return PlanError, self.args


def is_sizes(value: Any) -> bool:
    """Whether this is meant as sizes, even bad ones, and not as a dataset of samples."""
    if isinstance(value, (str, bytes)) or any(has(value, name) for name in _METHODS):
        return False
    if isinstance(value, Mapping):
        return not is_a(value, "datasets", "DatasetDict")
    if isinstance(value, Sequence):
        first = value[0] if len(value) else 0
        return isinstance(first, numbers.Number) or getattr(first, "ndim", None) == 0
    return has(value, "__array__")


def stored_sizes(
    dataset: Any, column: str | None, notes: list[Note], indices: Ints | None = None
) -> Columns:
    """The sizes of the samples at `indices`, or of all. `notes` gets how they were found."""
    if column is not None and is_table(dataset):
        dataset = np.asarray(dataset[column])
    if is_sizes(dataset):
        return _at(as_columns(dataset), indices)
    refuse_stream(dataset)
    if not hasattr(type(dataset), "__len__") or is_a(dataset, "datasets", "DatasetDict"):
        raise PlanError(
            f"A {type(dataset).__name__} is no dataset with a length and an index. Pass one split "
            "of a map-style dataset, or an array of sizes."
        )
    wanted = np.arange(len(dataset)) if indices is None else indices
    if has(dataset, "data_sizes"):
        notes.append(Note(unit="from data_sizes"))
        return _answer(dataset, "data_sizes", dataset.data_sizes(wanted), len(wanted))
    # Wrappers go before the methods that they inherit, which often describe their parent.
    if is_a(dataset, "torch.utils.data", "Subset"):
        mapping = np.asarray(dataset.indices, np.int64)
        count = len(dataset.dataset)
        if len(mapping) != len(dataset) or ((mapping >= count) | (mapping < -count)).any():
            raise PlanError(f"A Subset has indices outside its {count:,} samples. Correct them.")
        return stored_sizes(dataset.dataset, column, notes, mapping[wanted] % max(count, 1))
    if is_concatenation(dataset):
        return _concatenated(dataset, column, notes, wanted)
    if is_a(dataset, "datasets", "Dataset"):
        return {PLAIN: hugging_face_sizes(dataset, column, notes, wanted)}
    if is_a(dataset, "torch_geometric.data", "InMemoryDataset"):
        notes.append(Note(unit="nodes and edges"))
        return _at(_graphs(dataset), indices)
    if any(is_a(dataset, "graphnet.data.dataset", kind) for kind in _GRAPHNET_DATASETS):
        notes.append(Note(unit="pulses"))
        return _at(_answer(dataset, "(pulses)", _pulses(dataset), len(dataset)), indices)
    if (found := _of_atomistic_libraries(dataset, wanted)) is not None:
        notes.append(Note(unit=f"{COUNTED_EDGES}edges" if len(found) > 1 else "atoms"))
        return found
    notes.append(Note(unit="atoms"))
    if has(dataset, "get_metadata"):
        return fairchem_atoms(dataset, wanted)
    try:
        if has(dataset, "get_all_atom_counts"):
            counts = dataset.get_all_atom_counts()
            return _at(_answer(dataset, "get_all_atom_counts", counts, len(dataset)), indices)
        if has(dataset, "get_num_atoms"):
            counts = [dataset.get_num_atoms(index) for index in wanted.tolist()]
            return _answer(dataset, "get_num_atoms", counts, len(wanted))
    except PlanError:
        raise
    except ValueError as error:  # metatrain's zip without stored counts
        raise NoSizes(dataset, f" ({error})") from error
    forwarded = any(hasattr(dataset, name) for name in _METHODS)
    reason = ", but for those of a dataset that it wraps, which may be in another order"
    raise NoSizes(dataset, reason * forwarded)


def refuse_stream(dataset: Any) -> None:
    if is_stream(dataset) and not any(has(dataset, name) for name in _METHODS):
        raise PlanError(
            f"A {type(dataset).__name__} is a stream, whose samples have no index. Pack it with "
            "evenbatch.Stream(source, measure=..., max_total=...)."
        )


def is_stream(dataset: Any) -> bool:
    """Whether it can only be read from its start."""
    if is_a(dataset, "torch.utils.data", "IterableDataset") or is_a(
        dataset, "datasets", "IterableDataset"
    ):
        return True
    return isinstance(dataset, Iterable) and not hasattr(type(dataset), "__getitem__")


def _of_atomistic_libraries(dataset: Any, wanted: Ints) -> Columns | None:
    """ASE's structures, and MACE's and NequIP's datasets."""
    first = dataset[0] if isinstance(dataset, (list, tuple)) and dataset else None
    if is_a(first, "ase", "Atoms"):
        return as_columns([len(dataset[index]) for index in wanted.tolist()])
    if is_a(first, "mace.data", "AtomicData"):
        graphs = [graph_sizes(dataset[index]) for index in wanted.tolist()]
        return as_columns({name: [sizes[name] for sizes in graphs] for name in ATOMS_AND_EDGES})
    if is_a(dataset, "mace.data", "HDF5Dataset"):
        sizes = read_sizes(dataset.file_path, ATOMS_AND_EDGES, dataset.r_max, index=True)
        return _at(_answer(dataset, "(its file)", sizes, len(dataset)), wanted)
    if is_a(dataset, "nequip.data.dataset", "AtomicDataset"):
        stored = has(dataset, "get_metadata") and dataset.get_metadata("num_atoms_per_entry")
        if stored is False or stored is None:
            return _answer(dataset, "num_atoms", dataset.num_atoms(wanted.tolist()), len(wanted))
        return _at(_answer(dataset, "get_metadata", stored, len(dataset)), wanted)
    return None


def graph_sizes(graph: Any) -> dict[str, int]:
    """Of one of MACE's graphs."""
    return {"atoms": len(graph.positions), "edges": graph.edge_index.shape[1]}


def is_concatenation(dataset: Any) -> bool:
    return is_a(dataset, "torch.utils.data", "ConcatDataset") or has(dataset, "real_sizes")


def chunk_sizes(dataset: Any) -> list[int] | None:
    """The samples in each file, where all of a dataset's parts say so and keep their order."""
    if has(dataset, "chunk_sizes"):
        return [int(count) for count in dataset.chunk_sizes]
    if is_a(dataset, "torch.utils.data", "ConcatDataset"):
        parts = [chunk_sizes(part) for part in dataset.datasets]
        return None if None in parts else [count for part in parts for count in part or ()]
    if is_a(dataset, "torch.utils.data", "Subset") and (parent := chunk_sizes(dataset.dataset)):
        chunk = np.searchsorted(np.cumsum(parent), np.asarray(dataset.indices), side="right")
        if (np.diff(chunk) >= 0).all():
            return [int(count) for count in np.bincount(chunk)]
    return None


def fairchem_atoms(dataset: Any, wanted: Ints) -> Columns:
    # Without stored sizes, fairchem's ASE datasets would read every structure.
    if has(dataset, "metadata_hasattr") and not dataset.metadata_hasattr("natoms"):
        raise NoSizes(dataset, " (it has no metadata.npz: see `evenbatch index --fairchem`)")
    # Its own base class is far quicker with an array. Others may need a list.
    quick = is_a(dataset, "fairchem.core.datasets.base_dataset", "BaseDataset")
    atoms = dataset.get_metadata("natoms", wanted if quick else wanted.tolist())
    if atoms is None:
        raise NoSizes(dataset, " (its metadata has no 'natoms')")
    return _answer(dataset, "get_metadata", np.ravel(atoms), len(wanted))


def has(value: Any, name: str) -> bool:
    """Without `__getattr__`, through which wrappers hand out the sizes of other samples."""
    return inspect.getattr_static(value, name, None) is not None


def _answer(dataset: Any, method: str, answer: Any, expected: int) -> Columns:
    label = f"{type(dataset).__name__}.{method}"
    columns = as_columns(answer, f"{label}(...)")
    if (count := len(next(iter(columns.values())))) != expected:
        raise PlanError(
            f"{label} gave {count:,} sizes for {expected:,} samples. It must give one for each; "
            "if they are stored, they are stale."
        )
    return columns


def _at(columns: Columns, indices: Ints | None) -> Columns:
    return columns if indices is None else {name: c[indices] for name, c in columns.items()}


def _concatenated(dataset: Any, column: str | None, notes: list[Note], wanted: Ints) -> Columns:
    ends = np.asarray(dataset.cumulative_sizes, np.int64)
    part_of = np.searchsorted(ends, wanted, side="right")
    order = np.argsort(part_of, kind="stable")
    places = np.split(order, np.searchsorted(part_of[order], np.arange(1, len(ends))))
    result: Columns = {}
    for part, start, place in zip(dataset.datasets, [0, *ends], places, strict=False):
        if len(place):
            # fairchem's kind repeats its small parts.
            columns = stored_sizes(part, column, notes, (wanted[place] - start) % len(part))
            result = result or {name: np.empty(len(wanted), np.int64) for name in columns}
            if list(columns) != list(result):
                raise PlanError(
                    f"The parts of a ConcatDataset give different sizes: {list(result)} and "
                    f"{list(columns)}. Make their data_sizes return the same names."
                )
            for name, sizes in columns.items():
                result[name][place] = sizes
    return result or {PLAIN: np.empty(0, np.int64)}


def _graphs(dataset: Any) -> Columns:
    """Nodes and edges of a PyG dataset. Its slices describe the parent of an indexed dataset."""
    if dataset.transform is not None:
        warnings.warn(
            "The sizes are those before the dataset's transform. If it adds nodes or edges, "
            "pass measure= instead; check_sizes tells.",
            stacklevel=2,
        )
    data, slices = dataset._data, dataset.slices
    totals: dict[str, Any]
    if slices is None:  # a single graph is stored whole
        totals = {"nodes": np.array([data.num_nodes]), "edges": np.array([edges_of(data)])}
    else:

        def sliced(store: Any) -> Any:
            return slices if store._key is None else slices.get(store._key, {})

        totals = {"nodes": sum(_nodes(dataset, store, sliced(store)) for store in data.node_stores)}
        edges = [sliced(s)["edge_index"] for s in data.edge_stores if "edge_index" in sliced(s)]
        stored = data.edge_stores[0].get("edge_index") if edges else None
        if isinstance(stored, list) or is_sparse(stored):  # its slices do not count edges
            totals["edges"] = np.array([edges_of(dataset.get(i)) for i in range(dataset.len())])
        elif edges:
            totals["edges"] = sum(np.diff(ends.numpy()) for ends in edges)
    picked = np.asarray(dataset.indices(), np.int64)
    return as_columns({name: total[picked] for name, total in totals.items()}, "graph sizes")


def _nodes(dataset: Any, store: Any, slices: Any) -> Any:
    if (counts := getattr(store, "_num_nodes", None)) is not None:
        return np.asarray(counts)
    for name in ("x", "feat", "pos", "batch", "node_type", "n_id", "z", "atomic_numbers"):
        if name in slices and hasattr(store[name], "ndim"):
            return np.diff(slices[name].numpy())
    raise NoSizes(dataset, " (its graphs have neither x, pos nor num_nodes)")


def _pulses(dataset: Any) -> Ints:
    """Pulses of a GraphNeT dataset's selection, counted in its files."""
    if getattr(dataset, "_pre_computed_representation", None) is not None:
        raise NoSizes(dataset, " (its graphs are stored ready-made)")
    definition = dataset._data_representation
    changed = getattr(definition, "_sensor_mask", None) is not None or dataset._string_selection
    nodes = type(getattr(definition, "_node_definition", None)).__name__
    if nodes != "NodesAsPulses" or changed or getattr(definition, "_add_inactive_sensors", False):
        raise NoSizes(dataset, " (its nodes are not simply its pulses)")
    tables, key = dataset._pulsemaps, dataset._index_column
    selection = np.asarray(dataset._indices, np.int64)
    if is_a(dataset, "graphnet.data.dataset", "LMDBDataset"):
        events = selection.reshape(len(selection), -1)[:, 0]
        return pulses_in_lmdb(Path(dataset._path), tables, events, dataset._env)
    if has(dataset, "chunk_sizes"):
        truth = dataset._truth_table
        return pulses_in_chunks(Path(dataset._path), tables, truth, selection.tolist(), key)
    if selection.ndim == 1:
        return pulses_in_database(Path(dataset._path), tables, selection, key)
    pulses = np.zeros(len(selection), np.int64)
    for number, path in enumerate(dataset._path):  # pairs of an event and its database
        mine = selection[:, 1] == number
        pulses[mine] = pulses_in_database(Path(path), tables, selection[mine, 0], key)
    return pulses
