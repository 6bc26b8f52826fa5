"""Train SevenNet, for which evenbatch has no integration, with public names alone.

    torchrun --standalone --nproc-per-node 2 examples/sevennet.py train.xyz valid.xyz

It goes on from `checkpoint.pt` if that exists, also on other ranks or under another cap.
"""

import argparse
import os
from pathlib import Path

import ase.io
import torch
import torch.distributed as dist
from sevenn._const import DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG
from sevenn.model_build import build_E3_equivariant_model
from sevenn.train.dataload import graph_build
from sevenn.train.loss import ForceLoss, PerAtomEnergyLoss
from sevenn.util import chemical_species_preprocess
from torch_geometric.loader import DataLoader

import evenbatch

CUTOFF, CHECKPOINT = 4.0, Path("checkpoint.pt")
# Each term of the loss, by what it is a mean over.
TERMS = {
    "samples": PerAtomEnergyLoss(criterion=torch.nn.MSELoss()),
    "atoms": ForceLoss(criterion=torch.nn.MSELoss()),
}


def loader_for(structures, max_atoms, shuffle):
    """Batches of at most `max_atoms`, which give every rank about as many edges."""
    sizes = evenbatch.sizes_of(structures, ["atoms", "edges"], CUTOFF)
    sampler = evenbatch.DistributedBatchSampler(
        sizes, max_total={"atoms": max_atoms}, cost="edges", oversize="alone", shuffle=shuffle
    )
    graphs = graph_build(structures, CUTOFF, transfer_info=False, y_from_calc=True)
    return evenbatch.WeightedLoader(DataLoader(graphs, batch_sampler=sampler))


def weighted_loss(model, batch, info):
    outputs = model(batch)
    return sum(info.weights[unit] * term.get_loss(outputs) for unit, term in TERMS.items())


def validation_loss(model, loader):
    """The loss that the whole set would have as one batch."""
    model.eval()
    total = sum(weighted_loss(model, batch, info).detach() for batch, info in loader)
    dist.all_reduce(total)
    return float(total) / (len(loader) * dist.get_world_size())  # the weights average 1


def new_model(structures):
    config = DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG | {"cutoff": CUTOFF, "channel": 4}
    config |= {"num_convolution_layer": 2, "shift": 0.0, "scale": 1.0, "conv_denominator": 20.0}
    config |= chemical_species_preprocess([name for each in structures for name in each.symbols])
    torch.manual_seed(0)
    model = build_E3_equivariant_model(config)
    model.set_is_batch_data(True)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs=2)
    parser.add_argument("--max-atoms", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--stop-after", type=int, help="steps, to try a restart")
    flags = parser.parse_args()
    dist.init_process_group("gloo")
    train, valid = (ase.io.read(path, ":") for path in flags.files)
    training = loader_for(train, flags.max_atoms, shuffle=True)
    validation = loader_for(valid, flags.max_atoms, shuffle=False)
    model = new_model(train + valid)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)

    saved = {"model": model, "optimiser": optimiser, "loader": training}
    if CHECKPOINT.exists():
        for name, state in torch.load(CHECKPOINT).items():
            saved[name].load_state_dict(state)
    parallel, steps = torch.nn.parallel.DistributedDataParallel(model), 0
    for epoch in range(training.epoch, flags.epochs):
        training.set_epoch(epoch)  # keeps a position that was loaded
        model.train()
        for batch, info in training:
            optimiser.zero_grad()
            weighted_loss(parallel, batch, info).backward()
            optimiser.step()
            if dist.get_rank() == 0:
                torch.save({name: part.state_dict() for name, part in saved.items()}, "next.pt")
                os.replace("next.pt", CHECKPOINT)
            if (steps := steps + 1) == flags.stop_after:
                return
        loss = validation_loss(model, validation)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: validation loss {loss:.6f}")


if __name__ == "__main__":
    main()
