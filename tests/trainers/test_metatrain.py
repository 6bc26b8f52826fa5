import inspect

import ase.io
import crystals
import numpy as np
import pytest
import torch
from ase.collections import g2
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
        loaders = dataloaders.build_val_dataloaders([dataset], ranks, list, 1, 40, 0)
        for _ in CombinedDataLoader(loaders, shuffle=False):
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
