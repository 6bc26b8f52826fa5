import inspect

import ase.io
import launch
import numpy as np
import pytest
from ase.calculators.emt import EMT
from ase.collections import g2
from metatomic.torch import systems_to_torch
from metatrain.utils.data import CombinedDataLoader, Dataset, dataloaders, samplers
from metatrain.utils.data.dataset import DiskDataset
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


OPTIONS = """
seed: 0
architecture:
  name: pet
  model: {d_pet: 8, d_head: 8, d_node: 8, d_feedforward: 8, num_heads: 1, num_gnn_layers: 1}
  training: {num_epochs: 2, max_atoms_per_batch: 60, min_atoms_per_batch: 30, num_workers: 0}
training_set:
  systems: {read_from: molecules.extxyz, length_unit: angstrom}
  targets: {energy: {key: energy, unit: eV}}
validation_set: 0.2
test_set: 0.0
"""


def test_a_training_run(tmp_path):
    labelled = [atoms.copy() for atoms in MOLECULES]
    for atoms in labelled:
        atoms.calc = EMT()
        atoms.get_forces()
    ase.io.write(tmp_path / "molecules.extxyz", labelled)
    (tmp_path / "options.yaml").write_text(OPTIONS)
    done = launch.python("-m", "evenbatch.compat.metatrain", "train", "options.yaml", cwd=tmp_path)
    assert "samples left out (0%)" in done.stdout + done.stderr
    assert (tmp_path / "model.pt").is_file()
