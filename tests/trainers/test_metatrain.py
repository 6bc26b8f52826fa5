import csv
import inspect
import json

import ase.io
import crystals
import launch
import numpy as np
import pytest
import torch
from ase.collections import g2
from crystals import COUNT, VALID
from metatensor.torch import Labels, TensorBlock, TensorMap
from metatomic.torch import NeighborListOptions, systems_to_torch
from metatrain.utils.data import CombinedDataLoader, Dataset, dataloaders, samplers
from metatrain.utils.data.dataset import DiskDataset
from metatrain.utils.data.target_info import get_energy_target_info
from metatrain.utils.loss import LossAggregator
from metatrain.utils.metrics import RMSEAccumulator
from metatrain.utils.neighbor_lists import get_system_with_neighbor_lists
from omegaconf import DictConfig
from torch.utils.data import DistributedSampler, Subset

from evenbatch import read_sizes
from evenbatch.compat import metatrain

MOLECULES = [atoms for atoms in g2 if set(atoms.symbols) <= set("HCNO") and len(atoms) > 1]


@pytest.mark.parametrize("name", ["MaxAtomDistributedBatchSampler", "MaxAtomBatchSampler"])
def test_signatures(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (metatrain, samplers))
    shared = [(p.name, p.default) for p in ours.values() if p.kind is not p.KEYWORD_ONLY]
    assert shared == [(p.name, p.default) for p in theirs.values()]


def test_its_own_loaders():
    metatrain.install()
    whole = Dataset.from_dict(
        {"system": systems_to_torch(MOLECULES), "number": [*range(len(MOLECULES))]}
    )
    dataset, epochs = Subset(whole, range(70, 0, -1)), [[], []]
    for rank in range(2):
        ranks = [DistributedSampler(dataset, 2, rank)]
        loaders, to_set = dataloaders.build_train_dataloaders([dataset], ranks, list, 1, 40, 30, 0)
        combined = CombinedDataLoader(loaders, shuffle=True)
        for epoch, seen in enumerate(epochs):
            to_set[0].set_epoch(epoch)
            for batch in combined:
                assert 30 <= sum(len(sample.system) for sample in batch) <= 40
                seen.append(sorted(sample.number for sample in batch))
    assert [sorted(np.concatenate(seen)) for seen in epochs] == [[*range(1, 71)]] * 2
    assert sorted(epochs[0]) != sorted(epochs[1])
    (validation,) = dataloaders.build_val_dataloaders([dataset], [None], list, 1, 40, 0)
    assert sum(map(len, validation)) == 70


def test_a_zip_without_stored_counts(real_data):
    path = real_data / "files" / "metatrain" / "qm9_reduced_100.zip"
    atoms = read_sizes(path)
    batches = list(metatrain.MaxAtomBatchSampler(DiskDataset(path), 50))
    assert len(batches) == 21 and all(atoms[batch].sum() <= 50 for batch in batches)


def test_with_workers_the_first_two_epochs_differ():
    metatrain.install()
    numbers = [*range(len(MOLECULES))]
    dataset = Dataset.from_dict({"system": systems_to_torch(MOLECULES), "number": numbers})
    loaders, (sampler,) = dataloaders.build_train_dataloaders(
        [dataset], [None], numbers_of, 1, 40, 0, 1
    )
    combined = CombinedDataLoader(loaders, shuffle=True)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        assert list(combined) == [batch.tolist() for batch in sampler.plan.batches(epoch)]


def test_a_filler_counts_for_nothing():
    metatrain.install()
    dataset = Dataset.from_dict({"system": systems_to_torch(MOLECULES[:1]), "number": [0]})
    energy = get_energy_target_info("energy", DictConfig({"quantity": "energy", "unit": "eV"}))
    one, zero = ({"energy": energy_of(value)} for value in (1.0, 0.0))
    loss, found = LossAggregator({"energy": energy}, {}), []
    for rank in range(2):
        ranks, errors = [DistributedSampler(dataset, 2, rank)], RMSEAccumulator()
        for _ in dataloaders.build_val_dataloaders([dataset], ranks, list, 1, 40, 0)[0]:
            errors.update(one, zero)
            found.append((float(loss(one, zero)), errors.information))
    assert found == [(1.0, {"energy": (1.0, 1)}), (0.0, {})]


def energy_of(value):
    block = TensorBlock(
        torch.tensor([[value]]), Labels.range("system", 1), [], Labels.range("energy", 1)
    )
    return TensorMap(Labels.single(), [block])


def numbers_of(samples):
    return [sample.number for sample in samples]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return crystals.written(tmp_path_factory.mktemp("data"))


def test_edges_are_those_of_its_neighbour_lists(data):
    systems = systems_to_torch(ase.io.read(data / "train.xyz", ":"), dtype=torch.float64)
    wanted = NeighborListOptions(cutoff=3.0, full_list=True, strict=True)
    edges = np.array(
        [
            len(get_system_with_neighbor_lists(s, [wanted]).get_neighbor_list(wanted))
            for s in systems
        ]
    )
    dataset = Dataset.from_dict({"system": systems})
    batches = list(metatrain.MaxAtomDistributedBatchSampler(dataset, 99, cutoff=3.0, max_edges=400))
    assert max(edges[batch].sum() for batch in batches) <= 400
    assert len(batches) <= edges.sum() // 400 + 2


OURS = ["-m", "evenbatch.compat.metatrain"]


def command(folder, data, **training):
    """Writes the options into `folder`. SOAP-BPNN is invariant, so no rotation is drawn."""
    folder.mkdir(exist_ok=True)
    model = {"soap": {"cutoff": {"radius": 3.0}, "max_angular": 1, "max_radial": 1}}
    model["bpnn"] = {"num_hidden_layers": 1, "num_neurons_per_layer": 4}
    usual = {"num_epochs": 3, "num_workers": 0, "log_interval": 1, "checkpoint_interval": 1}
    sets = {
        f"{kind}_set": {
            "systems": {"read_from": str(data / name), "length_unit": "angstrom"},
            "targets": {"energy": {"key": "energy", "unit": "eV", "stress": False}},
        }
        for kind, name in (("training", "train.xyz"), ("validation", "valid.xyz"))
    }
    usual |= {"batch_size": VALID, "learning_rate": 0.01, "warmup_fraction": 0.0}
    architecture = {"name": "soap_bpnn", "model": model, "training": usual | training}
    options = {"seed": 0, "base_precision": 64, "architecture": architecture, "test_set": 0.0}
    (folder / "options.yaml").write_text(json.dumps(options | sets))
    return ["train", "options.yaml"]


def trained(folder, epoch):
    (path,) = folder.glob(f"outputs/*/*/model_{epoch}.ckpt")
    return torch.load(path, weights_only=False)


def figures(folder):
    """Of validation, in each epoch that was logged."""
    rows = [
        row
        for path in sorted(folder.glob("outputs/*/*/train.csv"))
        for row in csv.DictReader(path.open())
    ]
    return [
        [float(value) for name, value in row.items() if name.startswith("validation")]
        for row in rows
        if row["Epoch"].strip().isdecimal()
    ]


def test_two_ranks_train_as_stock_does_on_one_batch(data, tmp_path):
    """One rank gets the few large structures, and the other many small ones."""
    stock, ours = tmp_path / "stock", tmp_path / "ours"
    launch.python("-m", "metatrain", *command(stock, data, batch_size=COUNT), cwd=stock)
    on_cpus = launch.ROOT / "tests/trainers/metatrain_on_cpus.py"
    arguments = command(ours, data, max_atoms_per_batch=150, distributed=True)
    launch.python(*launch.TWO_RANKS, on_cpus, "--edges", *arguments, cwd=ours)
    moments = [trained(folder, 2)["optimizer_state_dict"]["state"] for folder in (ours, stock)]
    torch.testing.assert_close(*moments, rtol=1e-5, atol=1e-10)
    np.testing.assert_allclose(figures(ours), figures(stock), rtol=1e-3)


def test_validation_does_not_depend_on_the_limit_and_a_killed_run_goes_on(data, tmp_path):
    low, high = tmp_path / "low", tmp_path / "high"
    still = {"learning_rate": 0.0, "num_epochs": 1}
    done = launch.python(*OURS, "--memory-limit", "50MB", *command(high, data, **still), cwd=high)
    assert "A full batch is predicted to leave" in done.stdout + done.stderr
    arguments = [*OURS, *command(low, data, **still | {"num_epochs": 1000}, max_atoms_per_batch=15)]
    launch.killed_when(lambda: any(low.glob("outputs/*/*/model_1.ckpt")), *arguments, cwd=low)
    (first,) = low.glob("outputs/*/*/model_0.ckpt")
    arguments = command(low, data, **still | {"num_epochs": 2}, max_atoms_per_batch=15)
    done = launch.python(*OURS, *arguments, "--restart", first, cwd=low)
    assert "samples left out (0%)" in done.stdout + done.stderr
    np.testing.assert_allclose(figures(low)[-1], figures(high)[0], rtol=1e-3)
    assert (low / "model.pt").is_file()
