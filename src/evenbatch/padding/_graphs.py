"""`pad_graphs`: fill a batch of PyG graphs up to a plan's fixed shape, with padding graphs.

To make such a graph, we must know each tensor attribute's **owner**: the size that it has an entry
for, such as nodes or edges, or "samples" if it belongs to the whole graph. In this file, `nodes`
is the name that the shape has for nodes: "atoms" or "nodes".
"""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ..planning import NODES
from ..support import PlanError, is_tensor
from ._arrays import check_names, falses

_SAMPLES, _EDGES = "samples", "edges"
# The usual names of attributes. They decide where the lengths in a batch fit several owners.
_BY_NODE = {"x", "pos", "positions", "z", "atomic_numbers", "force", "forces", "tags", "fixed"}
_BY_EDGE = {"shifts", "unit_shifts", "cell_offsets"}
# These belong to the whole graph if they have at most this many numbers. Larger ones, such as a
# stress for each atom, do not.
_BY_GRAPH = {
    "y": 1,
    "energy": 1,
    "natoms": 1,
    "charge": 1,
    "spin": 1,
    "pbc": 3,
    "dipole": 3,
    "cell": 9,
    "lattice": 9,
    "stress": 9,
    "virial": 9,
    "virials": 9,
}


def pad_graphs(
    batch: Any,
    shape: Any,
    *,
    values: Mapping[str, float] | None = None,
    by: Mapping[str, str] | None = None,
) -> tuple[Any, dict[str, Any]]:
    """Return a PyG `Batch` filled up with padding graphs, and a mask for each size of `shape`.

    Every padding graph has a node. The first has the remaining nodes, and the padding edges as
    loops. Leave the padding out of the loss, and out of any statistic over the batch.

    Args:
        batch: a `Batch`, or the list of `Data` that would make one, which is quicker.
        shape: from `info.shape` or `plan.shape_of`, with the sizes "atoms" or "nodes", and "edges".
        values: what attributes are padded with, if not 0. Give edge vectors another value, since
            the length of a zero vector has no gradient.
        by: the size of `shape` that an attribute has an entry for, such as `{"y": "nodes"}`, or
            "samples" if it is the whole graph's. It is needed where neither the lengths nor a usual
            name tell, and for any further size, as in `{"face": "faces"}`.
    """
    from torch_geometric.data import Batch, HeteroData

    graphs = batch.to_data_list() if isinstance(batch, Batch) else list(batch)
    if isinstance(graphs[0], HeteroData):
        raise PlanError(
            "pad_graphs cannot pad HeteroData. Plan with a size for each type of node and edge, "
            "and give the batch's tensors to pad_arrays."
        )
    nodes = next((name for name in NODES if isinstance(shape, Mapping) and name in shape), None)
    if nodes is None:
        raise PlanError(
            f"shape needs the size 'atoms' or 'nodes', and is {shape!r}. Plan with one."
        )
    values, by = values or {}, by or {}
    check_names([*values, *by], graphs[0].keys(), "The graphs have no attribute")
    check_names(list(by.values()), {*shape, _EDGES}, "The shape has no size")
    counts = {nodes: [g.num_nodes for g in graphs], _EDGES: [g.num_edges for g in graphs]}
    owners = _owners(graphs, counts, by, nodes)

    real = {size: sum(per_graph) for size, per_graph in counts.items() if size in shape}
    real[_SAMPLES] = len(graphs)
    spare = {size: shape[size] - count for size, count in real.items()}
    # There must be room for a padding graph, and for a node in each padding graph.
    if not 0 < spare[_SAMPLES] <= spare[nodes] or min(spare.values()) < 0:
        raise PlanError(f"Graphs of {real} leave no room in {shape}. Plan with their true sizes.")
    num_others = spare[_SAMPLES] - 1
    counts_of_first = {**spare, nodes: spare[nodes] - num_others}
    first = _padding_graph(graphs[0], owners, counts_of_first, values, nodes)
    other = _padding_graph(graphs[0], owners, {nodes: 1}, values, nodes)
    padded = Batch.from_data_list([*graphs, first, *[other] * num_others])
    masks = {size: falses(padded.batch, (shape[size],)) for size in real}
    for size, count in real.items():
        masks[size][:count] = True
    return padded, masks


def _owners(
    graphs: Sequence[Any], counts: dict[str, list[int]], by: Mapping[str, str], nodes: str
) -> dict[str, str]:
    """Return the owner of each tensor attribute, and check that its lengths fit that owner.

    Args:
        counts: for each size, how many each graph has. Further sizes that `by` names are added.
    """
    owners = {}
    for name, tensor in graphs[0].items():
        if not is_tensor(tensor):
            continue
        axis = graphs[0].__cat_dim__(name, tensor)  # along which PyG joins it. None: it stacks.
        if str(tensor.layout) != "torch.strided":
            raise PlanError(f"pad_graphs cannot pad the sparse {name!r}. Use edge_index instead.")
        if axis is None or not tensor.ndim or by.get(name) == _SAMPLES:
            owners[name] = _SAMPLES
            continue
        lengths = [graph[name].shape[axis] for graph in graphs]
        owners[name] = by.get(name) or _likely_owner(name, tensor, lengths, counts, nodes)
        if owners[name] != _SAMPLES and counts.setdefault(owners[name], lengths) != lengths:
            raise PlanError(
                f"{name!r} has {sum(lengths):,} entries, but there are "
                f"{sum(counts[owners[name]]):,} {owners[name]}. Correct by."
            )
    return owners


def _likely_owner(
    name: str, tensor: Any, lengths: list[int], counts: Mapping[str, list[int]], nodes: str
) -> str:
    """Return the owner of an attribute that `by` does not name, and warn if that is a guess."""
    fitting = [size for size in (nodes, _EDGES) if counts[size] == lengths]
    if len(set(lengths)) == 1:
        fitting.append(_SAMPLES)
    # PyG's `face` has an entry for each triangle, even where a count of nodes happens to fit.
    if name == "face" or not fitting:
        raise PlanError(
            f"{name!r} has no entry for each node, edge or graph, so its length would change from "
            f"batch to batch. Plan with a size for it too, and pass by={{{name!r}: 'that size'}}; "
            "or remove it from the graphs."
        )
    usual = _usual_owner(name, tensor, nodes)
    if usual in fitting:
        return usual
    if len(fitting) > 1:
        warnings.warn(
            f"In this batch, {name!r} could belong to the {' or the '.join(fitting)}. It is padded "
            f"by {fitting[0]}. Say which is right, as with by={{{name!r}: {fitting[0]!r}}}.",
            stacklevel=4,
        )
    return fitting[0]


def _usual_owner(name: str, tensor: Any, nodes: str) -> str | None:
    """Return the owner that an attribute's name implies, if any."""
    if "edge" in name or name in _BY_EDGE:
        return _EDGES
    if "node" in name or name in _BY_NODE:
        return nodes
    if name in _BY_GRAPH and tensor.numel() <= _BY_GRAPH[name]:
        return _SAMPLES
    return None


def _padding_graph(
    template: Any,
    owners: Mapping[str, str],
    counts: Mapping[str, int],
    values: Mapping[str, float],
    nodes: str,
) -> Any:
    """Return a padding graph with the attributes of `template`, and `counts` of each size."""
    graph = copy.copy(template)
    if "num_nodes" in template:
        graph.num_nodes = counts[nodes]
    for name, owner in owners.items():
        shape = list(template[name].shape)
        if owner != _SAMPLES:
            shape[template.__cat_dim__(name, template[name])] = counts.get(owner, 0)
        graph[name] = template[name].new_full(shape, values.get(name, 0))
    return graph
