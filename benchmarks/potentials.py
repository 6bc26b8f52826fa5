"""A real MACE or NequIP on the mad structures. Run it in that trainer's environment."""

import copy
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import ase
import numpy as np
import peers
import torch
import torch.distributed as dist
from common import Ranks, print_table
from mad_setup import SMALL_CAP, parser_for_potential, set_up, stock_count
from ranks_in_turn import clock_for, timed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DistributedSampler

from evenbatch import LearntCost, Watch
from evenbatch.integrations import _limits

CUTOFF = 5.0
WIDTH = 16  # a model's features of each kind
WARM_UP = 2  # batches
OURS = "evenbatch"
LEARNT = "evenbatch, learnt cost"


class Potential(NamedTuple):
    model: torch.nn.Module
    graphs: list[Any]
    collate: Callable[[list[Any]], Any]
    forward: Callable[[Any, Any], list[torch.Tensor]]  # of a model and a batch: energies, forces
    sizes: dict[str, np.ndarray]


def mace(structures: list[ase.Atoms], device: str, width: int = WIDTH) -> Potential:
    from mace import data, modules, tools  # noqa: I001  (before e3nn)
    from e3nn import o3

    table = tools.AtomicNumberTable(sorted({int(z) for s in structures for z in s.numbers}))
    graphs = [
        data.AtomicData.from_config(data.config_from_atoms(s), table, CUTOFF) for s in structures
    ]
    model = modules.MACE(
        r_max=CUTOFF,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=2,
        interaction_cls=modules.RealAgnosticResidualInteractionBlock,
        interaction_cls_first=modules.RealAgnosticInteractionBlock,
        num_interactions=2,
        num_elements=len(table),
        hidden_irreps=o3.Irreps(f"{width}x0e+{width}x1o"),
        MLP_irreps=o3.Irreps("16x0e"),
        atomic_energies=np.zeros(len(table)),
        avg_num_neighbors=40.0,
        atomic_numbers=table.zs,
        correlation=3,
        gate=torch.nn.functional.silu,
    )

    def forward(model: Any, batch: Any) -> list[torch.Tensor]:
        outputs = model(batch.to(device).to_dict(), training=True)
        return [outputs["energy"], outputs["forces"]]

    sizes = [[len(g.positions), g.edge_index.shape[1]] for g in graphs]
    return Potential(
        model.to(device), graphs, tools.torch_geometric.Batch.from_data_list, forward, named(sizes)
    )


def nequip(structures: list[ase.Atoms], device: str, width: int = WIDTH) -> Potential:
    from nequip.data import AtomicDataDict, from_ase, transforms
    from nequip.model import NequIPGNNModel
    from nequip.utils.global_state import set_global_state

    set_global_state()
    names = sorted({symbol for s in structures for symbol in s.symbols})
    typed = transforms.ChemicalSpeciesToAtomTypeMapper(names)
    graphs = []
    for s in structures:
        bare = ase.Atoms(s.numbers, s.positions, cell=s.cell, pbc=s.pbc)
        graph = transforms.NonPeriodicCellTransform()(from_ase(bare))
        graphs.append(transforms.NeighborListTransform(CUTOFF)(typed(graph)))
    model = NequIPGNNModel(
        seed=0,
        model_dtype="float32",
        type_names=names,
        r_max=CUTOFF,
        num_layers=3,
        l_max=1,
        parity=False,
        num_features=width,
        avg_num_neighbors=40.0,
    )

    def forward(model: Any, batch: Any) -> list[torch.Tensor]:
        outputs = model({name: value.to(device) for name, value in batch.items()})
        return [outputs["total_energy"], outputs["forces"]]

    sizes = [[len(g["pos"]), g["edge_index"].shape[1]] for g in graphs]
    return Potential(
        model.to(device), graphs, AtomicDataDict.batched_from_list, forward, named(sizes)
    )


def named(sizes: list[list[int]]) -> dict[str, np.ndarray]:
    return dict(zip(("atoms", "edges"), np.transpose(sizes), strict=True))


def samplers(
    sizes: Any, ranks: int, cap: int, cost: LearntCost | None = None
) -> dict[str, list[Any]]:
    """Each method's sampler on each rank. Ours is the one that the integrations make."""
    atoms, count = sizes["atoms"], stock_count(cap)

    def ours(rank: int, cost: Any = None) -> Any:
        limits = _limits.Limits(max_atoms=cap, cost=cost)
        return limits.sampler(sizes, None, "mad", num_replicas=ranks, rank=rank)

    def stock(rank: int) -> Any:
        return BatchSampler(DistributedSampler(range(len(atoms)), ranks, rank), count, True)

    makers: dict[str, Any] = {
        f"stock, {count} structures a batch": stock,
        "fairchem's sampler": lambda rank: peers.fairchem(atoms, cap, ranks, rank),
        "metatrain's sampler": lambda rank: peers.metatrain(
            atoms, cap, ranks, rank, drop_last=True
        ),
        OURS: ours,
    }
    if cost:
        makers[LEARNT] = lambda rank: ours(rank, cost=cost)
    return {name: [make(rank) for rank in range(ranks)] for name, make in makers.items()}


def backward(potential: Potential, model: Any, batch: Any) -> None:
    model.zero_grad()
    sum(output.square().mean() for output in potential.forward(model, batch)).backward()


def sizes_in(potential: Potential, indices: list[int]) -> dict[str, np.ndarray]:
    return {name: sizes[indices] for name, sizes in potential.sizes.items()}


def learnt_cost(potential: Potential, cap: int) -> LearntCost | None:
    """Watch one epoch of our default batches on one rank."""
    (sampler,) = samplers(potential.sizes, 1, cap)[OURS]
    watch = Watch(potential.model, sampler, sizes=lambda indices: sizes_in(potential, indices))
    for indices in watch:
        backward(
            potential, potential.model, potential.collate([potential.graphs[i] for i in indices])
        )
    print(report := watch.report())
    return report.cost


def distinct(ranks: Ranks) -> int:
    """A structure that a sampler repeats, to even the ranks out, counts once."""
    return len({index for batches in ranks for batch in batches for index in batch})


def simulated(potential: Potential, ranks: int, copies: int, flags: Any) -> None:
    sizes = {name: np.tile(values, copies) for name, values in potential.sizes.items()}
    made = samplers(sizes, ranks, flags.cap)
    methods = {name: [list(sampler) for sampler in own] for name, own in made.items()}

    def collate(_: str, batch: list[int]) -> Any:
        return potential.collate([potential.graphs[i % len(potential.graphs)] for i in batch])

    timings = timed(
        methods,
        collate,
        lambda b: backward(potential, potential.model, b),
        clock_for(flags.device),
        flags.repeats,
    )
    speeds = {name: distinct(methods[name]) / timing.total for name, timing in timings.items()}
    rows = [
        [
            name,
            round(speeds[name]),
            f"{speeds[name] / next(iter(speeds.values())):.2f}",
            f"{timing.waiting:.1%}",
            f"{distinct(methods[name]) / len(sizes['atoms']):.1%}",
        ]
        for name, timing in timings.items()
    ]
    header = ["batches", "structures a second", "times the first", "waiting", "trained on"]
    print_table(f"{ranks} ranks, {len(sizes['atoms']):,} structures, {flags.device}", header, rows)


def real_rank(rank: int, potential: Potential, cap: int, cost: Any, store: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    methods = {
        name: [list(sampler) for sampler in own]
        for name, own in samplers(potential.sizes, 2, cap, cost).items()
    }
    # The methods take turns, so each has a model and a watch of its own.
    models = {name: DistributedDataParallel(copy.deepcopy(potential.model)) for name in methods}
    watches = {
        name: Watch(models[name], own[rank], sizes=lambda indices: sizes_in(potential, indices))
        for name, own in methods.items()
    }
    batches, seconds = {name: iter(watches[name]) for name in methods}, dict.fromkeys(methods, 0.0)
    for name, own in methods.items():  # the first calls are slower
        for indices in own[rank][:WARM_UP]:
            backward(
                potential, models[name], potential.collate([potential.graphs[i] for i in indices])
            )
    turns = [(n / len(own[0]), name) for name, own in methods.items() for n in range(len(own[0]))]
    for _, name in sorted(turns):
        batch = potential.collate([potential.graphs[i] for i in next(batches[name])])
        dist.barrier()
        start = time.perf_counter()
        backward(potential, models[name], batch)
        seconds[name] += time.perf_counter() - start
    speeds, rows = {name: distinct(methods[name]) / seconds[name] for name in methods}, []
    for name, speed in speeds.items():
        report, gain = watches[name].report(), speed / next(iter(speeds.values())) - 1
        found = f"{report.waiting:.1%}", f"{report.noise:.1%}", report.cause or "none"
        rows.append([name, f"{speed:.1f}", f"{gain:+.0%}", *found])
    if rank == 0:
        header = ["batches", "structures a second", "gain", "watched waiting", "noise", "cause"]
        print_table("Two real ranks, by wall time", header, rows)


def main() -> None:
    parser = parser_for_potential(__doc__)
    parser.add_argument("model", choices=["mace", "nequip"])
    parser.add_argument("--no-real-ranks", action="store_true")
    parser.add_argument("--width", type=int, default=WIDTH, help="features of each kind")
    flags = parser.parse_args()
    make = {"mace": mace, "nequip": nequip}[flags.model]
    potential = make(set_up(flags), flags.device, flags.width)
    if not flags.no_real_ranks:
        with tempfile.TemporaryDirectory() as folder:
            given = potential, flags.cap, learnt_cost(potential, flags.cap), f"{folder}/store"
            torch.multiprocessing.start_processes(real_rank, given, 2, start_method="fork")
    for ranks in flags.ranks:
        copies = max(ranks * flags.cap // (16 * SMALL_CAP), 1)  # so that an epoch has a few steps
        simulated(potential, ranks, copies, flags)


if __name__ == "__main__":
    main()
