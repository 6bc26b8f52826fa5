import functools
import inspect
import json

import ase.db
import ase.io
import crystals
import hydra
import launch
import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from ase.neighborlist import neighbor_list
from crystals import COUNT
from fairchem.core.common import data_parallel
from fairchem.core.components.common.dataloader_builder import get_dataloader
from fairchem.core.datasets import data_list_collater
from fairchem.core.datasets.base_dataset import UnsupportedDatasetError, create_dataset
from fairchem.core.datasets.mt_concat_dataset import ConcatDataset
from fairchem.core.datasets.samplers import max_atom_distributed_sampler as original

from evenbatch import Calibration, Plan, PlanError, check_sizes, read_sizes, sizes_of
from evenbatch.cli import main
from evenbatch.compat import fairchem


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
    target = {"_target_": f"evenbatch.compat.fairchem.{config['_target_']}", "_partial_": True}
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


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = crystals.written(tmp_path_factory.mktemp("data"))
    for name in ("train", "valid"):
        (folder / name).mkdir()
        with ase.db.connect(folder / name / "a.aselmdb") as database:
            for cell in ase.io.read(folder / f"{name}.xyz", ":"):
                database.write(cell)
        assert main(["index", str(folder / name), "--fairchem", str(folder / name)]) == 0
    return folder


def core(target, **arguments):
    return {"_target_": f"fairchem.core.{target}", **arguments}


def task(name, level, width, loss):
    return core(
        "units.mlip_unit.mlip_unit.Task",
        name=name,
        level=level,
        property=name,
        datasets=["omat"],
        metrics=["mae"],
        out_spec={"dim": [width], "dtype": "float32"},
        normalizer=core("modules.normalization.normalizer.Normalizer", mean=0.0, rmsd=1.0),
        loss_fn=core("modules.loss.DDPMTLoss", loss_fn=core(f"modules.loss.{loss}")),
    )


def command(folder, data, train, valid, ranks=1, epochs=2, stall_at=None):
    """`fairchem -c`, on a config that is written into `folder`."""
    folder.mkdir(exist_ok=True)
    tasks = [task("energy", "system", 1, "PerAtomMAELoss"), task("forces", "atom", 3, "L2NormLoss")]

    def loader(name, sampler):
        split = {"src": str(data / name)}
        config = {
            "splits": {name: split},
            "format": "ase_db",
            "a2g_args": {"r_energy": True, "r_forces": True},
        }
        config["transforms"] = {"common_transform": {"dataset_name": "omat"}}
        return core(
            "components.common.dataloader_builder.get_dataloader",
            dataset=core(
                "datasets.mt_concat_dataset.create_concat_dataset",
                dataset_configs={"omat": config},
                combined_dataset_config={"sampling": {"type": "temperature", "temperature": 1.0}},
            ),
            batch_sampler_fn={**sampler, "_partial_": True, "seed": 0},
            collate_fn=core("units.mlip_unit.mlip_unit.mt_collater_adapter", tasks=tasks),
            num_workers=int(ranks == 1),  # it spawns its ranks, and cannot pickle an open LMDB
        )

    backbone = {
        "model": "fairchem.core.models.uma.escn_md.eSCNMDBackbone",
        "cutoff": 3.0,
        "lmax": 2,
        "mmax": 1,
    }
    backbone |= dict.fromkeys(
        ("sphere_channels", "edge_channels", "hidden_channels", "num_distance_basis"), 4
    )
    backbone |= {
        "num_layers": 1,
        "otf_graph": True,
        "direct_forces": True,
        "dataset_list": ["omat"],
    }
    heads = {"energy": "MLP_Energy_Head", "forces": "Linear_Force_Head"}
    heads = {
        name: {"module": f"fairchem.core.models.uma.escn_md.{head}"} for name, head in heads.items()
    }
    unit = core(
        "units.mlip_unit.mlip_unit.MLIPTrainEvalUnit",
        job_config="${job}",
        tasks=tasks,
        model=core("models.base.HydraModel", backbone=backbone, heads=heads),
        optimizer_fn={"_target_": "torch.optim.SGD", "_partial_": True, "lr": 0.05},
        cosine_lr_scheduler_fn=core(
            "units.mlip_unit.mlip_unit._get_consine_lr_scheduler",
            _partial_=True,
            warmup_factor=1.0,
            warmup_epochs=0.01,
            lr_min_factor=1.0,
            epochs=epochs,
        ),
    )
    saver = core(
        "components.train.train_runner.TrainCheckpointCallback", checkpoint_every_n_steps=1
    )
    config = {
        "job": {
            "device_type": "CPU",
            "run_dir": str(folder),
            "timestamp_id": "run",
            "scheduler": {"ranks_per_node": ranks},
        },
        "runner": core(
            "components.train.train_runner.TrainEvalRunner",
            train_dataloader=loader("train", train),
            eval_dataloader=loader("valid", valid),
            train_eval_unit=unit,
            max_epochs=epochs,
            callbacks=[saver, {"_target_": "trainers.fairchem_watch.Watch", "stall_at": stall_at}],
        ),
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return ["-c", "from fairchem.core._cli import main; main()", "-c", folder / "config.yaml"]


def notes(folder, kind):
    lines = (line for path in sorted(folder.glob("?.jsonl")) for line in path.open())
    return [note[kind] for note in map(json.loads, lines) if kind in note]


CAPPED = {"_target_": "evenbatch.compat.fairchem.MaxAtomDistributedBatchSampler", "cutoff": 3.0}
LIMIT = 2_000_000  # bytes, in which the test's model holds a few of the structures


def test_two_ranks_train_as_stock_does_on_one_batch(data, tmp_path):
    """Validation has a structure in each batch, so one of the ranks ends with a filler."""
    stock, ours = tmp_path / "stock", tmp_path / "ours"
    whole = core("common.data_parallel.BalancedBatchSampler", batch_size=COUNT, shuffle=False)
    launch.python(*command(stock, data, whole, whole), cwd=stock)
    singly = {"_target_": "evenbatch.compat.fairchem.BalancedBatchSampler", "batch_size": 1}
    launch.python(*command(ours, data, CAPPED | {"max_atoms": 150}, singly, ranks=2), cwd=ours)
    torch.testing.assert_close(
        torch.load(ours / "0.pt"), torch.load(stock / "0.pt"), rtol=1e-3, atol=1e-5
    )
    np.testing.assert_allclose(notes(ours, "figures"), notes(stock, "figures") * 2, rtol=1e-4)


def test_a_run_killed_in_an_epoch_goes_on_with_the_same_batches_and_weights(data, tmp_path):
    capped, whole, cut = (
        CAPPED | {"max_atoms": 40, "max_edges": 500},
        tmp_path / "whole",
        tmp_path / "cut",
    )
    launch.python(*command(whole, data, capped, capped), cwd=whole)
    launch.killed_when(
        (cut / "stalled").exists, *command(cut, data, capped, capped, stall_at=2), cwd=cut
    )
    launch.python(*command(cut, data, capped, capped), cwd=cut)
    assert notes(cut, "atoms") == notes(whole, "atoms")
    assert sum(map(len, notes(whole, "atoms"))) == 2 * COUNT
    torch.testing.assert_close(
        torch.load(cut / "0.pt"), torch.load(whole / "0.pt"), rtol=1e-3, atol=1e-5
    )


def test_a_memory_limit_is_measured_once_and_a_restart_keeps_its_batches(data, tmp_path):
    limited, run = CAPPED | {"max_atoms": None, "memory_limit": LIMIT}, tmp_path / "run"
    stalling = command(run, data, limited, limited, ranks=2, stall_at=1)
    launch.killed_when((run / "stalled").exists, *stalling, cwd=run)
    done = launch.python(*command(run, data, limited, limited, ranks=2), cwd=run)
    assert "some never" not in done.stdout + done.stderr
    batches = notes(run, "atoms")
    everyone = [len(cell) for cell in ase.io.read(data / "train.xyz", ":")]
    assert sorted(atoms for batch in batches for atoms in batch) == sorted(2 * everyone)
    assert 8 <= len(batches) < 2 * COUNT
    saved = [Calibration.load(path) for path in run.rglob("evenbatch-calibration.json")]
    assert len(saved) > 1 and all(found == saved[0] for found in saved)
    assert saved[0].memory_limit == LIMIT


def test_a_restart_on_other_batches_in_the_middle_of_an_epoch_is_warned_of(data, tmp_path):
    before, after = CAPPED | {"max_atoms": 40}, CAPPED | {"max_atoms": 30}
    stalling = command(tmp_path, data, before, before, stall_at=2)
    launch.killed_when((tmp_path / "stalled").exists, *stalling, cwd=tmp_path)
    done = launch.python(*command(tmp_path, data, after, after, epochs=1), cwd=tmp_path)
    assert "some structures come twice and some never" in done.stdout + done.stderr


def test_a_memory_limit_gives_no_batches_without_a_model(tmp_path):
    dataset = dataset_in(tmp_path / "data", 5)
    with pytest.raises(PlanError, match="cutoff"):
        fairchem.MaxAtomDistributedBatchSampler(dataset, None, 1, 0, 0, memory_limit="1GB")
    sampler = fairchem.MaxAtomDistributedBatchSampler(
        dataset, None, 1, 0, 0, cutoff=3.0, memory_limit="1GB"
    )
    with pytest.raises(PlanError, match="MLIPTrainEvalUnit"):
        list(sampler)
