"""A real MACE or NequIP on the mad structures. Run it in that trainer's environment."""

import copy
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import ase.io
import numpy as np
import peers
import torch
import torch.distributed as dist
from common import Ranks, keep_freed_memory, parser_for, print_machine, print_table
from ranks_in_turn import clock_for, timed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DistributedSampler

from evenbatch import Calibration, LearntCost, Watch
from evenbatch.integrations import _limits

CUTOFF, CAP, STOCK_COUNT = 5.0, 256, 8
CALIBRATION_BYTES = 450_000_000  # so much that the cap on atoms decides
CALIBRATED_RANKS, WARM_UP = 8, 2
OURS = "evenbatch"
CALIBRATED = "evenbatch, calibrated"
LEARNT = "evenbatch, learnt cost"
FLOOR = "the same batch on all ranks"


class Potential(NamedTuple):
    model: torch.nn.Module
    graphs: list[Any]
    collate: Callable[[list[Any]], Any]
    forward: Callable[[Any, Any], list[torch.Tensor]]  # of a model and a batch: energies, forces
    sizes: dict[str, np.ndarray]


def mace(structures: list[ase.Atoms], device: str) -> Potential:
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
        hidden_irreps=o3.Irreps("16x0e+16x1o"),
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


def nequip(structures: list[ase.Atoms], device: str) -> Potential:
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
        num_features=16,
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
    sizes: Any, ranks: int, calibration: Calibration | None, cost: LearntCost | None
) -> dict[str, list[Any]]:
    """Each method's sampler on each rank. Ours is the one that the integrations make."""
    atoms = sizes["atoms"]

    def ours(rank: int, calibration: Calibration | None = None, cost: Any = None) -> Any:
        limits = _limits.Limits(max_atoms=CAP, cost=cost)
        return limits.sampler(sizes, calibration, "mad", num_replicas=ranks, rank=rank)

    def stock(rank: int) -> Any:
        return BatchSampler(DistributedSampler(range(len(atoms)), ranks, rank), STOCK_COUNT, True)

    makers: dict[str, Any] = {
        f"stock, {STOCK_COUNT} structures a batch": stock,
        "fairchem's sampler": lambda rank: peers.fairchem(atoms, CAP, ranks, rank),
        "metatrain's sampler": lambda rank: peers.metatrain(
            atoms, CAP, ranks, rank, drop_last=True
        ),
        OURS: ours,
    }
    if calibration:
        makers[CALIBRATED] = lambda rank: ours(rank, calibration)
    if cost:
        makers[LEARNT] = lambda rank: ours(rank, cost=cost)
    return {name: [make(rank) for rank in range(ranks)] for name, make in makers.items()}


def backward(potential: Potential, model: Any, batch: Any) -> None:
    model.zero_grad()
    sum(output.square().mean() for output in potential.forward(model, batch)).backward()


def sizes_in(potential: Potential, indices: list[int]) -> dict[str, np.ndarray]:
    return {name: sizes[indices] for name, sizes in potential.sizes.items()}


def learnt_cost(potential: Potential) -> LearntCost | None:
    """Watch one epoch of our default batches on one rank."""
    (sampler,) = samplers(potential.sizes, 1, None, None)[OURS]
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


def simulated(
    potential: Potential, ranks: int, copies: int, found: Any, cost: Any, flags: Any
) -> None:
    sizes = {name: np.tile(values, copies) for name, values in potential.sizes.items()}
    made = samplers(sizes, ranks, found, cost)
    methods = {name: [list(sampler) for sampler in own] for name, own in made.items()}
    if flags.only_ours:
        methods = {name: own for name, own in methods.items() if name.startswith(OURS)}
    # What waiting is left then is noise in the timings.
    methods[FLOOR] = [methods[OURS][0]] * ranks

    def collate(_: str, batch: list[int]) -> Any:
        return potential.collate([potential.graphs[i % len(potential.graphs)] for i in batch])

    timings = timed(
        methods,
        collate,
        lambda b: backward(potential, potential.model, b),
        clock_for(flags.device),
        flags.repeats,
    )
    floor = timings.pop(FLOOR)
    speeds = {name: distinct(methods[name]) / timing.total for name, timing in timings.items()}
    rows = [
        [
            name,
            round(speeds[name]),
            f"{speeds[name] / next(iter(speeds.values())):.2f}",
            f"{timing.waiting:.1%}",
            f"{1 - made[name][0].plan.stats().balance:.1%}" if name.startswith(OURS) else "",
            f"{distinct(methods[name]) / len(sizes['atoms']):.1%}",
        ]
        for name, timing in timings.items()
    ]
    rows.append([FLOOR, "", "", f"{floor.waiting:.1%}", "", ""])
    header = [
        "batches",
        "structures a second",
        "times the first",
        "waiting",
        "predicted",
        "trained on",
    ]
    print_table(f"{ranks} ranks, {len(sizes['atoms']):,} structures, {flags.device}", header, rows)


def real_rank(rank: int, potential: Potential, cost: Any, store: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    methods = {
        name: [list(sampler) for sampler in own]
        for name, own in samplers(potential.sizes, 2, None, cost).items()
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
    parser = parser_for(__doc__)
    parser.add_argument("model", choices=["mace", "nequip"])
    parser.add_argument("--ranks", type=int, nargs="*", default=[8, 64], help="that are simulated")
    parser.add_argument("--no-real-ranks", action="store_true")
    parser.add_argument("--only-ours", action="store_true", help="simulate no other sampler")
    parser.add_argument("--repeats", type=int, default=1, help="timings of each batch")
    parser.add_argument("--device", default="cpu")
    flags = parser.parse_args()
    if not flags.data or not (path := flags.data / "files" / "mad_val_1000.extxyz").exists():
        print("(skipping: no files/mad_val_1000.extxyz under --data)")
        return
    warnings.simplefilter("ignore")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    keep_freed_memory()
    print_machine()
    potential = {"mace": mace, "nequip": nequip}[flags.model](ase.io.read(path, ":"), flags.device)
    model, graphs, collate, forward, sizes = potential
    cost = learnt_cost(potential)
    if not flags.no_real_ranks:
        with tempfile.TemporaryDirectory() as folder:
            given = potential, cost, f"{folder}/store"
            torch.multiprocessing.start_processes(real_rank, given, 2, start_method="fork")
    for ranks in flags.ranks:
        found = None
        if ranks <= CALIBRATED_RANKS and not flags.only_ours:
            given = lambda batch: forward(model, batch), graphs, collate, sizes
            found = _limits.calibrated(model, *given, CALIBRATION_BYTES)
            print(found)
        simulated(potential, ranks, max(ranks // 16, 1), found, cost, flags)


if __name__ == "__main__":
    main()
