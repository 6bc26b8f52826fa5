import inspect
import json

import ase.io
import crystals
import launch
import numpy as np
import pytest
import torch
from ase.collections import g2
from metatensor.torch import Labels, TensorBlock, TensorMap
from metatomic.torch import ModelOutput, NeighborListOptions, systems_to_torch
from metatrain.pet import PET, Trainer
from metatrain.utils.architectures import get_default_hypers
from metatrain.utils.data import CombinedDataLoader, Dataset, DatasetInfo, dataloaders, samplers
from metatrain.utils.data.dataset import DiskDataset
from metatrain.utils.data.target_info import get_energy_target_info
from metatrain.utils.loss import LossAggregator
from metatrain.utils.metrics import RMSEAccumulator
from metatrain.utils.neighbor_lists import get_system_with_neighbor_lists
from omegaconf import DictConfig
from torch.utils.data import DistributedSampler, Subset

from evenbatch import PlanError, read_sizes
from evenbatch.integrations import metatrain
from evenbatch.integrations.metatrain import _loaders
from evenbatch.integrations.metatrain._architectures import sizes_for
from evenbatch.integrations.metatrain._record import RunRecord

TINY = dict.fromkeys(("d_pet", "d_head", "d_node", "d_feedforward"), 4) | {"num_heads": 1}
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


class OtherTrainer(Trainer):
    """A loop like metatrain's, which goes past the function that `without` names."""

    def train(self, without):
        dataset = Dataset.from_dict({"system": systems_to_torch(MOLECULES[:8])})
        energy = get_energy_target_info("energy", DictConfig({"quantity": "energy", "unit": "eV"}))
        loss, weight = LossAggregator({"energy": energy}, {}), torch.ones(1, 1, requires_grad=True)
        loaders, _ = dataloaders.build_train_dataloaders([dataset], [None], list, 1, 20, 0, 0)
        if without == "build_train_dataloaders":
            loaders = [torch.utils.data.DataLoader(dataset, collate_fn=list)]
        train_dataloader = loaders[0]
        if without != "CombinedDataLoader":
            train_dataloader = CombinedDataLoader(loaders, shuffle=True)
        for _ in train_dataloader:
            if without != "LossAggregator":
                predicted = energy_of(1.0)
                predicted.block().values.mul_(weight)
                loss({"energy": predicted}, {"energy": energy_of(0.0)}).backward()
        return weight.grad


@pytest.mark.parametrize(
    "without", ["build_train_dataloaders", "CombinedDataLoader", "LossAggregator"]
)
def test_training_that_goes_past_the_weights_is_refused(without, monkeypatch):
    metatrain.install()
    monkeypatch.setattr(_loaders, "size_paid_for", lambda model: "atoms")  # there is no model
    trainer = OtherTrainer(get_default_hypers("pet")["training"])
    assert trainer.train(without=None) > 0
    with pytest.raises(PlanError, match=f"weights do not reach.*{without}.*with mtt"):
        trainer.train(without)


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


def pet(**hypers):
    energy = get_energy_target_info("energy", DictConfig({"quantity": "energy", "unit": "eV"}))
    hypers = get_default_hypers("pet")["model"] | TINY | hypers
    return PET(hypers, DatasetInfo("angstrom", [1, 6, 7, 8, 29], {"energy": energy})).double()


@pytest.mark.parametrize("adaptive", [None, "solver", "grid"])
def test_neighbours_are_those_that_pet_pads_to(data, adaptive):
    hypers = {"num_neighbors_adaptive": 8, "adaptive_cutoff_method": adaptive} if adaptive else {}
    model, widths = pet(cutoff=4.5, **hypers), []
    systems = systems_to_torch(MOLECULES[::6] + ase.io.read(data / "train.xyz", ":"), torch.float64)
    sizes = sizes_for(model, Dataset.from_dict({"system": systems}), ("atoms", "neighbors"), True)
    model.backend.edge_embedder.register_forward_pre_hook(lambda _, x: widths.append(x[0].shape[1]))
    for system in systems:
        system = get_system_with_neighbor_lists(system, model.requested_neighbor_lists())
        model([system], {"energy": ModelOutput()})
    assert sizes["neighbors"].tolist() == widths


def run(folder, *arguments):
    """Run our command, and return what it has printed and logged."""
    done = launch.python("-m", "evenbatch.integrations.metatrain", *arguments, cwd=folder)
    return done.stdout + done.stderr


def options_file(folder, data, **training):
    training = {"num_epochs": 1, "batch_size": 4, "num_workers": 0, "log_interval": 1} | training
    model = TINY | {"cutoff": 3.0}
    options = {"architecture": {"name": "pet", "model": model, "training": training}, "seed": 0}
    for kind, name in (("training", "train"), ("validation", "valid")):
        systems = {"read_from": str(data / f"{name}.xyz"), "length_unit": "angstrom"}
        options[f"{kind}_set"] = {"systems": systems, "targets": {"energy": {"unit": "eV"}}}
    (folder / "options.yaml").write_text(json.dumps(options | {"test_set": 0.0}))
    return "options.yaml"


def test_our_limits_drop_nothing_and_a_restart_and_eval_keep_a_memory_limit(data, tmp_path):
    flags = ["--keep-batch-size", "--max-edges", 100, "--memory-limit", "20MB"]
    log = run(tmp_path, *flags, "train", options_file(tmp_path, data))
    assert "of validation set 0 exceed max_edges=100, and each gets a batch to itself" in log
    assert "0 of 24 samples left out" in log and "0 of 5 samples left out" in log
    assert log.count("A full batch is predicted") == 1
    options = options_file(tmp_path, data, num_epochs=2)
    log = run(tmp_path, *flags, "train", options, "--restart", "model.ckpt")
    assert "A full batch is predicted" not in log

    (tmp_path / "eval.yaml").write_text(json.dumps({"systems": str(data / "train.xyz")}))
    log = run(tmp_path, "--memory-limit", "1GB", "eval", "model.pt", "eval.yaml")
    assert "A full batch is predicted" in log and "| 1/1 [" in log


def test_the_golden_record_opens():
    data = json.loads((launch.ROOT / "tests/golden/metatrain_run_v1.json").read_text())
    record = RunRecord.in_checkpoint({"train_hypers": {"evenbatch": data}})
    assert (record.size, record.algorithm, record.batch_cost) == ("neighbors", 3, 200)
    assert record.calibration.cap == 1_850_000 and not record.is_unrecorded
