"""Train a graph network on any extended XYZ file, or on molecules that ASE ships.

torchrun --standalone --nproc-per-node 2 examples/train.py [FILE]
"""

import argparse
import logging
import os

import torch
import torch.distributed as dist
from graph_network import GraphNetwork, as_graphs, collate, errors, load_structures
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import evenbatch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?")
    parser.add_argument("--max-atoms", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    if "RANK" not in os.environ:
        parser.error("start this with: torchrun --standalone --nproc-per-node 2 examples/train.py")

    dist.init_process_group("gloo")
    graphs = as_graphs(load_structures(arguments.file))
    sampler = evenbatch.DistributedBatchSampler(
        {"atoms": [len(g.numbers) for g in graphs], "edges": [len(g.senders) for g in graphs]},
        max_total={"atoms": arguments.max_atoms},
        cost="edges",
        oversize="alone",
    )
    loader = DataLoader(graphs, batch_sampler=sampler, collate_fn=collate)
    torch.manual_seed(0)
    model = DistributedDataParallel(GraphNetwork())
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)

    for epoch in range(arguments.epochs):
        sampler.set_epoch(epoch)
        # Energies are averaged over structures and forces over atoms: each has its own weight.
        weights = zip(sampler.loss_weights("samples"), sampler.loss_weights("atoms"), strict=True)
        totals = torch.zeros(3)
        for batch, (by_structure, by_atom) in zip(loader, weights, strict=True):
            energy_errors, force_errors = errors(model, batch)
            energy, force = by_structure * energy_errors.mean(), by_atom * force_errors.mean()
            optimiser.zero_grad()
            (energy + force).backward()
            optimiser.step()
            real = len(batch.energies) if by_structure else 0
            totals += torch.tensor([energy.item(), force.item(), real])
        dist.all_reduce(totals)
        energy, force = totals[:2] / (len(sampler) * dist.get_world_size())
        if dist.get_rank() == 0:
            print(
                f"epoch {epoch}: {totals[2]:.0f} of {len(graphs)} structures, mean error "
                f"{energy:.4f} eV/atom, {force:.4f} eV/Angstrom"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
