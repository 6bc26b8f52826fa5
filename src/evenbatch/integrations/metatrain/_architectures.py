"""Which size decides the time and memory of each architecture, and how to count it in a dataset.

PET and FlashMD pad every atom's neighbours to the most that any atom of the batch has. The others
work on a list of edges, but for DPA3, which gives every atom the same number of neighbours.
`_loaders` plans on these sizes. A sample is one structure, which metatrain calls a system.

Words used here:
- The size "neighbors" is the most neighbours that any one atom of a structure has.
- A batch's padded pairs are its atoms × the most neighbours that any of them has.
- A step is the batches of one update of the model. A rank may run several, one after another.
- A measure is a function that returns the sizes of one sample.
"""

import dataclasses
import functools
import importlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from ...planning import LearntCost
from ...sizes import ROUNDING, StructureMeasure, check_sizes, read_sizes, sizes_of
from ...support import gathered, is_a, own_rank, world_size

_PADDING_MODELS = (
    ("metatrain.pet.model", "PET"),
    ("metatrain.experimental.flashmd.model", "FlashMD"),
    ("metatrain.experimental.flashmd_symplectic.model", "FlashMDSymplectic"),
)
_WRAPPING_MODELS = (
    ("metatrain.llpr.model", "LLPRUncertaintyModel"),
    ("metatrain.experimental.classifier.model", "Classifier"),
)
_DATASETS = "metatrain.utils.data.dataset"

PADDED_COST = LearntCost(
    ("atoms", "neighbors"),
    {"samples": 2.0, "neighbors": 1.0, "neighbors^2": 1 / 160},
    padded_per="atoms",
)
"""One atom's work in PET, in padded pairs: its own features, its pairs, and their attention."""

# What running one more batch costs, in padded pairs. A CPU is busy with even a small batch. An
# accelerator is not, since Python takes longer to launch PET's kernels than those take to run.
_BATCH_COST_ON_CPU = 200
_BATCH_COST_ON_ACCELERATOR = 30_000


def network_in(model: Any) -> Any:
    """Return the network inside any wrappers: DDP, an LLPR uncertainty model or a classifier."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module
    while any(is_a(model, *kind) for kind in _WRAPPING_MODELS):
        model = model.model
    return model


def neighbour_lists_of(model: Any) -> Any:
    """Return the options of the neighbour lists that a model asks for."""
    lists = importlib.import_module("metatrain.utils.neighbor_lists")
    return lists.get_requested_neighbor_lists(model)


def size_paid_for(model: Any) -> str:
    """Return the size that a model's time and memory follow: "neighbors", "edges" or "atoms"."""
    network = network_in(model)
    if any(is_a(network, *kind) for kind in _PADDING_MODELS):
        return "neighbors"
    # Without a model no cutoff is known. DPA3 gives every atom equally many neighbours.
    if model is None or is_a(network, "metatrain.experimental.dpa3.model", "DPA3"):
        return "atoms"
    return "edges" if neighbour_lists_of(model) else "atoms"


def batch_cost_on(device: torch.device) -> int:
    """Return what one more batch costs on this device, in padded pairs."""
    return _BATCH_COST_ON_CPU if device.type == "cpu" else _BATCH_COST_ON_ACCELERATOR


def random_steps_in_pieces(sizes: dict[str, Any], batch_cost: int) -> dict[str, Any]:
    """Return a sampler's options for training a model that pads its neighbours.

    Each step is drawn at random, as metatrain's are. Only then is it sorted by neighbours, and cut
    into several batches, where the padding that this saves is worth more than they cost.

    Args:
        batch_cost: what one more batch costs, in padded pairs.
    """
    mean_cost = float((PADDED_COST(sizes) * sizes["atoms"]).mean())
    # A window of 1 step moves no sample to another step. The planner takes a batch's overhead in
    # samples of the mean cost.
    return {"window": 1, "batch_overhead": round(batch_cost / mean_cost, 3)}


def sizes_for(model: Any, dataset: Any, names: tuple[str, ...], together: bool) -> dict[str, Any]:
    """Return the sizes `names` of each structure in a dataset, as `model` will see it.

    They are read from the dataset's file where that can be done, and else counted by loading each.

    Args:
        together: all ranks make this call, so each can count a part.
    """
    network = network_in(model)
    counts_neighbours = "neighbors" in names
    if counts_neighbours and is_a(network, "metatrain.pet.model", "PET"):
        cutoff = network.cutoff  # a repulsive baseline may ask for another list
    else:
        cutoff = max(options.cutoff for options in neighbour_lists_of(model))
    if counts_neighbours:
        # Rounding may put a crystal's whole shell of neighbours inside the cutoff, which would
        # widen the padding of its batch. So count a little further out.
        cutoff *= ROUNDING
    measure: Any = StructureMeasure.of(names, cutoff)
    if counts_neighbours and getattr(network, "num_neighbors_adaptive", None) is not None:
        # The neighbours then depend on the model, so the file's reader cannot count them.
        measure = _AdaptiveNeighbours.of(network)
    else:
        from_file = _sizes_in_file(dataset, names, cutoff)
        if from_file is not None:
            check_sizes(dataset, from_file, measure=measure)  # against a few loaded structures
            return from_file
    # Share the counting only if all ranks are here, and each would get a structure.
    if not together or len(dataset) < world_size():
        return _scanned(dataset, measure)
    own_part = np.array_split(np.arange(len(dataset)), world_size())[own_rank()]
    parts = gathered(_scanned(Subset(dataset, own_part.tolist()), measure))
    return {name: np.concatenate([part[name] for part in parts]) for name in names}


def _scanned(dataset: Any, measure: Any) -> dict[str, Any]:
    """Measure every structure of a dataset in this process."""
    # metatrain's systems cannot be sent to other processes, and are in memory anyway.
    return sizes_of(dataset, measure, cache=False, workers=1)  # type: ignore[return-value]


def _sizes_in_file(dataset: Any, names: tuple[str, ...], cutoff: float) -> dict[str, Any] | None:
    """Read the sizes from the file behind a dataset, and cache them. Return None if it has none."""
    if isinstance(dataset, Subset):
        all_sizes = _sizes_in_file(dataset.dataset, names, cutoff)
        if all_sizes is None:
            return None
        return {name: sizes[np.asarray(dataset.indices)] for name, sizes in all_sizes.items()}
    if is_a(dataset, _DATASETS, "DiskDataset"):
        path = Path(dataset.zip_file_path)
    elif is_a(dataset, _DATASETS, "MemmapDataset"):
        path = Path(dataset.x.path).parent
    else:
        return None
    return dict(read_sizes(path, names, cutoff, index=True))


@dataclasses.dataclass(frozen=True)
class _AdaptiveNeighbours:
    """Measures a structure under PET's `num_neighbors_adaptive`.

    PET then shrinks each atom's cutoff until it has about that many neighbours, and keeps a pair
    that is closer than the mean of its two atoms' cutoffs.

    Attributes:
        cutoff: the largest that an atom can have.
        atom_cutoffs: metatrain's own function, from the pairs within that to each atom's cutoff.
    """

    cutoff: float
    atom_cutoffs: Any

    @classmethod
    def of(cls, pet: Any) -> "_AdaptiveNeighbours":
        """Make the measure for a model."""
        module = importlib.import_module("metatrain.pet.modules.adaptive_cutoff")
        atom_cutoffs = functools.partial(
            getattr(module, f"get_adaptive_cutoffs_{pet.adaptive_cutoff_method.lower()}"),
            num_neighbors_adaptive=pet.num_neighbors_adaptive,
            max_cutoff=pet.cutoff,
            cutoff_width=pet.cutoff_width_adaptive,
        )
        return cls(pet.cutoff, atom_cutoffs)

    def __call__(self, sample: Any) -> dict[str, int]:
        """Return a structure's atoms, and the most neighbours that any of them keeps."""
        system = sample.system
        search = importlib.import_module("vesin").NeighborList(cutoff=self.cutoff, full_list=True)
        geometry = (
            part.detach().cpu().numpy() for part in (system.positions, system.cell, system.pbc)
        )
        # For each pair within the cutoff: the indices of its two atoms, and their distance.
        first, second, distances = search.compute(*geometry, "ijd")
        if not len(distances):
            return {"atoms": len(system), "neighbors": 0}
        centers = torch.from_numpy(first.astype(np.int64))
        cutoffs = self.atom_cutoffs(centers, torch.from_numpy(distances), num_nodes=len(system))
        cutoffs = cutoffs.detach().numpy()
        is_kept = distances <= (cutoffs[first] + cutoffs[second]) / 2
        neighbours_of_atom = np.bincount(centers.numpy()[is_kept])
        return {"atoms": len(system), "neighbors": int(neighbours_of_atom.max(initial=0))}
