import functools
import inspect
import os
import types

import ase.db
import ase.io
import hydra
import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from ase.neighborlist import neighbor_list
from fairchem.core.common import data_parallel, distutils
from fairchem.core.components.common.dataloader_builder import get_dataloader
from fairchem.core.datasets import data_list_collater
from fairchem.core.datasets.atomic_data import atomicdata_list_to_batch
from fairchem.core.datasets.base_dataset import UnsupportedDatasetError, create_dataset
from fairchem.core.datasets.mt_concat_dataset import ConcatDataset
from fairchem.core.datasets.samplers import max_atom_distributed_sampler as original
from fairchem.core.models.uma.escn_md import eSCNMDBackbone
from fairchem.core.modules.loss import DDPMTLoss, MAELoss
from fairchem.core.modules.normalization.normalizer import Normalizer
from fairchem.core.units.mlip_unit import mlip_unit
from torchtnt.framework import TrainUnit, train

from evenbatch import Calibration, Plan, PlanError, check_sizes, read_sizes, sizes_of
from evenbatch.cli import main
from evenbatch.integrations import fairchem
from evenbatch.integrations._cache_names import cache_name_for
from evenbatch.integrations.fairchem import MaxAtomDistributedBatchSampler, _units


def dataset_in(folder, count, metadata=True):
    folder.mkdir()
    for name in ("b", "a"):
        with ase.db.connect(folder / f"{name}.aselmdb") as database:
            for n in np.random.RandomState(ord(name)).randint(1, 20, count // 2):
                atoms = bulk("Cu").repeat((n, 1, 1))
                atoms.calc = SinglePointCalculator(atoms, energy=0.0, forces=np.zeros((n, 3)))
                database.write(atoms)
    if metadata:
        assert main(["index", str(folder), "--fairchem", str(folder)]) == 0
    return create_dataset({"format": "ase_db", "src": str(folder)}, "train")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (fairchem.BalancedBatchSampler, data_parallel.BalancedBatchSampler),
        (fairchem.MaxAtomDistributedBatchSampler, original.MaxAtomDistributedBatchSampler),
    ],
)
def test_signatures(ours, theirs):
    def described(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    shared = len(described(theirs))
    assert described(ours)[:shared] == described(theirs)
    assert {kind for _, kind, _ in described(ours)[shared:]} == {inspect.Parameter.KEYWORD_ONLY}
    restart = "set_epoch_and_start_iteration"
    assert described(getattr(ours, restart)) == described(getattr(theirs, restart))


def test_sizes_through_subsets_and_repeating_concatenations(tmp_path):
    large, small = dataset_in(tmp_path / "large", 40), dataset_in(tmp_path / "small", 6)
    assert read_sizes(tmp_path / "large").tolist() == [len(s.pos) for s in large.dataset]
    mixed = ConcatDataset({"a": large, "b": small.dataset}, {"type": "balanced"})
    assert sizes_of(mixed).tolist() == [len(mixed[i].pos) for i in range(len(mixed))]
    check_sizes(mixed)


@pytest.mark.parametrize(
    "config",
    [
        {"_target_": "MaxAtomDistributedBatchSampler", "max_atoms": 60, "min_atoms": 40},
        {"_target_": "BalancedBatchSampler", "batch_size": 4},
    ],
)
def test_a_changed_target_in_the_loader_builder(tmp_path, config):
    dataset = dataset_in(tmp_path / "data", 40)
    target = {
        "_target_": f"evenbatch.integrations.fairchem.{config['_target_']}",
        "_partial_": True,
    }
    make = hydra.utils.instantiate({**config, **target, "seed": 0, "shuffle": True})
    loader = get_dataloader(dataset, make, functools.partial(data_list_collater, otf_graph=True), 2)
    loader.batch_sampler.set_epoch_and_start_iteration(1, 0)
    atoms = [batch.natoms.tolist() for batch in loader]
    assert sorted(np.concatenate(atoms)) == sorted(read_sizes(tmp_path / "data"))
    assert "max_atoms" not in config or all(40 <= sum(batch) <= 60 for batch in atoms)
    loader.batch_sampler.set_epoch_and_start_iteration(1, 2)
    assert [batch.natoms.tolist() for batch in loader] == atoms[2:]
    assert len(loader) == len(atoms)


def test_edges_or_a_calibration_take_the_place_of_a_cap_on_atoms(tmp_path):
    dataset = dataset_in(tmp_path / "data", 20)
    cells = [dataset.dataset.get_atoms(index) for index in dataset.indices]
    edges = np.array([len(neighbor_list("i", cell, 3.0)) for cell in cells])
    fit = {"batch": 0, "samples": 0, "atoms": 0, "atoms^2": 0, "edges": 10, "edges^2": 0}
    Calibration(("atoms", "edges"), False, fit, fit, 5000, 0, 5000).save(tmp_path / "fit.json")
    for limit in ({"max_edges": 500}, {"calibration": str(tmp_path / "fit.json")}):
        sampler = fairchem.MaxAtomDistributedBatchSampler(
            dataset, None, 1, 0, 0, cutoff=3.0, **limit
        )
        assert max(edges[batch].sum() for batch in sampler) <= 500
        assert len(sampler) == Plan(edges, max_total=500).num_steps


def test_without_metadata(tmp_path):
    dataset = dataset_in(tmp_path / "data", 20, metadata=False)
    for batch in fairchem.MaxAtomDistributedBatchSampler(dataset, 30, 2, 0, 0):
        assert sum(len(dataset[i].pos) for i in batch) <= 30
    options = {"batch_size": 5, "num_replicas": 2, "rank": 0, "seed": 0}
    with pytest.raises(UnsupportedDatasetError):
        fairchem.BalancedBatchSampler(dataset, **options)
    with pytest.warns(UserWarning, match="Measuring"):
        sampler = fairchem.BalancedBatchSampler(dataset, on_error="warn_and_balance", **options)
    assert sampler.plan.stats().balance > 0.97


def test_a_memory_limit_gives_no_batches_without_a_model(tmp_path):
    dataset = dataset_in(tmp_path / "data", 5)
    with pytest.raises(PlanError, match="cutoff"):
        fairchem.MaxAtomDistributedBatchSampler(dataset, None, 1, 0, 0, memory_limit="1GB")
    sampler = fairchem.MaxAtomDistributedBatchSampler(
        dataset, None, 1, 0, 0, cutoff=3.0, memory_limit="1GB"
    )
    with pytest.raises(PlanError, match="MLIPTrainEvalUnit"):
        list(sampler)


def test_a_batch_size_is_kept_only_inside_a_unit(tmp_path):
    dataset = dataset_in(tmp_path / "data", 20)
    with pytest.raises(PlanError, match="Remove the floor"):
        fairchem.MaxAtomDistributedBatchSampler(dataset, 40, 1, 0, 0, min_atoms=9, batch_size=5)
    sampler = fairchem.MaxAtomDistributedBatchSampler(dataset, 40, 2, 0, 0, batch_size=5)
    assert sampler.plan.num_steps == 2
    with pytest.raises(PlanError, match="MLIPTrainEvalUnit"):
        list(sampler)


# Copper has 12 equally near neighbours, and 6 more at its lattice constant.
@pytest.mark.parametrize(("cutoff", "most"), [(3.0, 8), (3.61, 300)])
def test_the_cap_on_edges_holds_where_uma_keeps_tied_neighbours(tmp_path, cutoff, most):
    dataset = dataset_in(tmp_path / "data", 20)
    graph = {"cutoff": cutoff, "max_neighbors": most}
    tiny = {"sphere_channels": 4, "lmax": 1, "mmax": 1, "num_layers": 1, "hidden_channels": 4}
    model = eSCNMDBackbone(otf_graph=True, use_dataset_embedding=False, **tiny, **graph)
    edges = np.array(
        [
            model._generate_graph(atomicdata_list_to_batch([dataset[n]]))["edge_index"].shape[1]
            for n in range(len(dataset))
        ]
    )
    sampler = MaxAtomDistributedBatchSampler(dataset, None, 1, 0, 0, max_edges=500, **graph)
    assert 300 < max(edges[batch].sum() for batch in sampler) <= 500


def test_a_scan_is_kept_under_the_files(tmp_path):
    name = cache_name_for(dataset_in(tmp_path / "data", 4), "edges")
    config = {"format": "ase_db", "src": str(tmp_path / "data")}
    assert isinstance(name, str) and name == cache_name_for(
        create_dataset(config, "train"), "edges"
    )
    os.utime(tmp_path / "data" / "a.aselmdb", (0, 0))
    assert cache_name_for(create_dataset(config, "train"), "edges") != name


class Energy(torch.nn.Linear):
    def forward(self, batch):
        return {"energy": {"energy": super().forward(batch.natoms.float()[:, None])}}


class OtherUnit(TrainUnit):
    def __init__(self, **_):
        super().__init__()

    def train_step(self, state, data):
        pass


class OwnStep(mlip_unit.MLIPTrainEvalUnit):
    def train_step(self, state, data):
        pass


class OwnMean(DDPMTLoss):
    def mean(self, _, mask, count, loss, natoms):
        return loss.mean()


def train_an_epoch(dataset, kind=mlip_unit.MLIPTrainEvalUnit, loss=DDPMTLoss, **options):
    spec, normalizer = mlip_unit.OutputSpec([1], "float32"), Normalizer(0.0, 1.0)
    task = mlip_unit.Task(
        "energy", "system", "energy", spec, normalizer, ["omat"], loss_fn=loss(MAELoss())
    )
    schedule = {"warmup_factor": 1.0, "warmup_epochs": 0.01, "lr_min_factor": 0.1, "epochs": 1}
    unit = kind(
        job_config=types.SimpleNamespace(debug=True, logger=None),
        model=Energy(1, 1),
        optimizer_fn=functools.partial(torch.optim.SGD, lr=1e-3),
        cosine_lr_scheduler_fn=functools.partial(mlip_unit._get_consine_lr_scheduler, **schedule),
        tasks=[task],
    )

    def collate(structures):
        batch = atomicdata_list_to_batch(structures)
        batch.dataset_name, batch.energy = ["omat"] * len(structures), torch.ones(len(structures))
        return batch

    sampler = MaxAtomDistributedBatchSampler(dataset, 40, 1, 0, 0, **options)
    loader = torch.utils.data.DataLoader(dataset, batch_sampler=sampler, collate_fn=collate)
    train(unit, loader, max_epochs=1)
    assert unit.train_progress.num_steps_completed == len(sampler) > 1


def test_training_that_goes_past_the_weights_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv(distutils.CURRENT_DEVICE_TYPE_STR, "cpu")
    monkeypatch.setattr(mlip_unit, "prepare_module", lambda model, **_: model)  # no DDP
    dataset = dataset_in(tmp_path / "data", 10)
    train_an_epoch(dataset)
    for change, cause in [
        ({"kind": OtherUnit}, "OtherUnit has not run"),
        ({"kind": OwnStep}, "has not gone through"),
        ({"loss": OwnMean}, "does not call DDPMTLoss._ddp_mean"),
    ]:
        with pytest.raises(PlanError, match=f"{cause}.*weighted: false"):
            train_an_epoch(dataset, **change)
        train_an_epoch(dataset, **change, weighted=False)

    # As in a version whose step takes its loss from another module.
    step = inspect.unwrap(mlip_unit.MLIPTrainEvalUnit.train_step)
    moved = types.FunctionType(step.__code__, dict(vars(mlip_unit)))
    monkeypatch.setattr(
        mlip_unit.MLIPTrainEvalUnit, "train_step", lambda *given: _units._train_step(moved, *given)
    )
    with pytest.raises(PlanError, match="does not call compute_loss"):
        train_an_epoch(dataset)
