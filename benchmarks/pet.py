"""metatrain's PET at its default width on the mad structures. Run it in metatrain's environment."""

import json
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
import torch
import torch.distributed as dist
from common import print_table
from mad_setup import parser_for_potential, set_up, stock_count
from metatomic.torch import systems_to_torch
from metatrain.pet import PET
from metatrain.utils.architectures import get_default_hypers
from metatrain.utils.data import CombinedDataLoader, Dataset, DatasetInfo
from metatrain.utils.data.samplers import MaxAtomDistributedBatchSampler
from metatrain.utils.data.target_info import get_energy_target_info
from metatrain.utils.evaluate_model import evaluate_model
from metatrain.utils.neighbor_lists import get_system_with_neighbor_lists
from omegaconf import DictConfig
from peers import Atoms
from ranks_in_turn import clock_for, timed
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from evenbatch import WeightedLoader
from evenbatch.integrations._drop_ins import MaxAtoms
from evenbatch.integrations.metatrain import _architectures
from evenbatch.serving import in_steps

PEER, STOCK = "metatrain's sampler", "metatrain, a fixed count"
OURS, KEPT = "evenbatch", "evenbatch --keep-batch-size"
FLOOR = "each structure's own padding, and no waiting"
Steps = list[list[list[int]]]  # one rank's: for each step, its batches


class Model:
    """PET, and the structures with their neighbour lists."""

    def __init__(self, structures: list[ase.Atoms], device: str, adaptive: int | None) -> None:
        energy = DictConfig({"quantity": "energy", "unit": "eV"})
        self.targets = {"energy": get_energy_target_info("energy", energy, True)}
        types = sorted({int(number) for each in structures for number in each.numbers})
        hypers = get_default_hypers("pet")["model"] | {"num_neighbors_adaptive": adaptive}
        self.pet = PET(hypers, DatasetInfo("angstrom", types, self.targets)).to(device)
        systems, lists = (
            systems_to_torch(structures, torch.float64),
            self.pet.requested_neighbor_lists(),
        )
        dataset = Dataset.from_dict({"system": systems})
        self.sizes = _architectures.sizes_for(self.pet, dataset, ("atoms", "neighbors"), False)
        self.systems = [
            get_system_with_neighbor_lists(system, lists).to(torch.float32, device)
            for system in systems
        ]

    def train_on(self, batches: list[list[int]]) -> None:
        """Forward and backward, on energies and forces."""
        self.pet.zero_grad()
        for batch in batches:
            systems = [self.systems[index] for index in batch]
            block = evaluate_model(self.pet, systems, self.targets, True)["energy"].block()
            outputs = block.values, block.gradient("positions").values
            sum(output.square().mean() for output in outputs).backward()


def steps_of(method: str, sizes: Any, ranks: int, rank: int, flags: Any) -> Steps:
    """One rank's epoch. Ours is made as the command makes it."""
    atoms, cap, count = sizes["atoms"], flags.cap, stock_count(flags.cap)
    if method == PEER:
        sampler = MaxAtomDistributedBatchSampler(Atoms(atoms), cap, ranks, rank, drop_last=True)
        return [[batch] for batch in sampler]
    if method == STOCK:
        indices = DistributedSampler(range(len(atoms)), ranks, rank, drop_last=True)
        return [[batch] for batch in BatchSampler(indices, count, drop_last=False)]
    batch_cost = _architectures.batch_cost_on(torch.device(flags.device))
    options = _architectures.random_steps_in_pieces(sizes, batch_cost)
    options |= {"num_replicas": ranks, "rank": rank, "cost": _architectures.PADDED_COST}
    options |= {"batch_size": count} if method == KEPT else {}
    ours = MaxAtoms(None, sizes, cap, 0, True, False, **options)
    loader = WeightedLoader(DataLoader(range(len(atoms)), batch_sampler=ours), spot_check=False)
    return [[info.indices for _, info in step] for step in in_steps(loader)]


def simulated(model: Model, ranks: int, steps: int, methods: list[str], flags: Any) -> None:
    """Time the first steps of an epoch, over enough copies of the set to have so many."""
    count = len(model.systems)
    copies = -(-2 * steps * ranks * flags.cap // int(model.sizes["atoms"].sum()))
    sizes = {name: np.tile(values, copies) for name, values in model.sizes.items()}
    plans = {
        method: [steps_of(method, sizes, ranks, rank, flags)[:steps] for rank in range(ranks)]
        for method in methods
    }

    def collate(_: str, batches: list[list[int]]) -> list[list[int]]:
        return [[index % count for index in batch] for batch in batches]

    timings = timed(plans, collate, model.train_on, clock_for(flags.device), flags.repeats)
    cost, rows = _architectures.PADDED_COST(sizes), []
    for method, timing in timings.items():
        batches = [batch for rank in plans[method] for step in rank for batch in step]
        held = np.concatenate(batches)
        needed = float((cost * sizes["atoms"])[held].sum())
        # A few steps are a small draw, so speeds are scaled to structures of the set's mean cost.
        speed = needed / (cost * sizes["atoms"]).mean() / timing.total
        computed = sum(cost[batch].max() * sizes["atoms"][batch].sum() for batch in batches)
        figures = f"{timing.waiting:.0%}", f"{1 - needed / computed:.0%}"
        rows.append([method, speed, *figures, len(held) / steps, len(batches) / steps / ranks])
        if method == OURS:
            floor = [FLOOR, speed * computed / needed / (1 - timing.waiting), "0%", "0%"]
    table = [
        [name, f"{speed:.1f}", f"{speed / rows[0][1]:.2f}", waiting, padding]
        + ([f"{value:.1f}" for value in others] or ["", ""])
        for name, speed, waiting, padding, *others in [*rows, floor]
    ]
    header = ["batches", "structures a second", "times the first", "waiting", "avoidable padding"]
    header += ["structures a step", "batches a rank and step"]
    print_table(f"{ranks} ranks, {steps} steps, {flags.device}", header, table)


def command_on_rank(rank: int, command: list[str], folder: str) -> None:
    """Run a command of metatrain over gloo, and write down the seconds of its training pass."""
    from metatrain.pet import trainer

    def start_group(_: int) -> tuple[torch.device, int, int]:
        dist.init_process_group(
            "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2
        )
        return torch.device("cpu"), 2, rank

    class TimedLoader(CombinedDataLoader):
        def __iter__(self) -> Any:
            start, batches = time.perf_counter(), super().__iter__()
            structures = 0
            while (batch := next(batches, None)) is not None:
                structures += len(batch[1])
                yield batch
            if self.shuffle:
                result = [structures, time.perf_counter() - start]
                Path(folder, f"{rank}.json").write_text(json.dumps(result))

    # metatrain itself starts only NCCL, and only under Slurm.
    os.environ |= {"SLURM_JOB_ID": "1", "SLURM_PROCID": str(rank), "SLURM_NTASKS": "2"}
    trainer.initialize_slurm_nccl_process_group, trainer.CombinedDataLoader = (
        start_group,
        TimedLoader,
    )
    wrap = torch.nn.parallel.DistributedDataParallel.__init__
    trainer.DistributedDataParallel.__init__ = lambda self, model, **_: wrap(self, model)
    trainer.Trainer.save_checkpoint = lambda *_: sys.exit()  # the epoch is over
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.argv[1:] = [*command[1:], "train", "options.yaml"]
    runpy.run_module(command[0], run_name="__main__")


def two_real_ranks(structures: list[ase.Atoms], cap: int) -> None:
    """Train for one epoch through each command, on two processes."""
    ours, rows = "evenbatch.integrations.metatrain", []
    commands = {PEER: ["metatrain"], OURS: [ours], KEPT: [ours, "--keep-batch-size"]}
    for method, command in commands.items():
        with tempfile.TemporaryDirectory() as folder:
            training = {"num_epochs": 1, "batch_size": stock_count(cap), "max_atoms_per_batch": cap}
            training |= {"distributed": True, "num_workers": 0, "checkpoint_interval": 1}
            options: Any = {"architecture": {"name": "pet", "training": training}, "test_set": 0.0}
            for name, part in (("training", structures), ("validation", structures[:24])):
                ase.io.write(f"{folder}/{name}.xyz", part)
                systems = {"read_from": f"{name}.xyz", "length_unit": "angstrom"}
                options[f"{name}_set"] = {"systems": systems, "targets": {"energy": {"unit": "eV"}}}
            Path(folder, "options.yaml").write_text(
                json.dumps(options | {"seed": 0, "device": "cpu"})
            )
            given = command, folder
            torch.multiprocessing.start_processes(command_on_rank, given, 2, start_method="fork")
            counts, seconds = zip(
                *(json.loads(Path(folder, f"{n}.json").read_text()) for n in (0, 1)), strict=True
            )
        rows.append([method, sum(counts) / max(seconds), sum(counts)])
    table = [[name, f"{speed:.2f}", f"{speed / rows[0][1]:.2f}", n] for name, speed, n in rows]
    header = ["batches", "structures a second", "times the first", "trained on"]
    print_table("Two real ranks, through the command, by wall time", header, table)


def labelled(structure: ase.Atoms) -> ase.Atoms:
    """With labels under metatrain's default keys. Their values do not matter to the time."""
    bare = ase.Atoms(structure.numbers, structure.positions, cell=structure.cell, pbc=structure.pbc)
    bare.info["energy"], bare.arrays["forces"] = float(bare.positions.std()), np.sin(bare.positions)
    return bare


def main() -> None:
    parser = parser_for_potential(__doc__)
    parser.add_argument("--batches", type=int, default=64, help="steps × ranks that are timed")
    parser.add_argument("--real", type=int, default=200, help="structures for two real ranks")
    parser.add_argument("--adaptive", type=int, help="PET's num_neighbors_adaptive")
    flags = parser.parse_args()
    structures = [labelled(each) for each in set_up(flags)]
    if flags.real:
        two_real_ranks(structures[:: max(len(structures) // flags.real, 1)], flags.cap)
    model = Model(structures, flags.device, flags.adaptive)
    for ranks in flags.ranks:
        steps = max(flags.batches // ranks, 1)
        simulated(model, ranks, steps, [PEER, STOCK, OURS, KEPT], flags)


if __name__ == "__main__":
    main()
