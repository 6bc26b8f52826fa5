"""The drop-ins on their own. `real/` has them inside the real packages."""

import inspect
import logging
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from evenbatch import PlanError
from evenbatch.integrations import fairchem, graphnet, metatrain

ATOMS = np.random.RandomState(0).randint(5, 60, 200)


class Structures:
    def __init__(self, atoms=ATOMS):
        self.atoms = atoms

    def __len__(self):
        return len(self.atoms)

    def __getitem__(self, index):
        return SimpleNamespace(num_nodes=self.atoms[index], system=range(self.atoms[index]))


class Sized(Structures):
    def data_sizes(self, indices):
        return self.atoms[indices]


def max_atoms(package, dataset, rank=0, ranks=1, **options):
    seed = {"seed": 0} if package is fairchem else {}
    return package.MaxAtomDistributedBatchSampler(dataset, 200, ranks, rank, **seed, **options)


def flat(samplers):
    return [index for sampler in samplers for batch in sampler for index in batch]


@pytest.mark.parametrize("package", [fairchem, metatrain])
class TestMaxAtoms:
    @pytest.mark.filterwarnings("error")
    @pytest.mark.parametrize("drop_last", [False, True])
    def test_bounds_are_met_with_every_sample_once(self, package, drop_last, caplog):
        caplog.set_level(logging.INFO, "evenbatch")
        options = {"min_atoms": 180, "drop_last": drop_last}
        samplers = [max_atoms(package, Sized(), rank, 2, **options) for rank in range(2)]
        assert "left out (0%)" in caplog.text
        assert sorted(flat(samplers)) == list(range(200))
        first = samplers[0].all_batches
        assert all(180 <= ATOMS[batch].sum() <= 200 for batch in first)
        assert len(first) == samplers[0].total_size == 2 * samplers[1].num_samples
        samplers[0].set_epoch(1)
        assert not {frozenset(b) for b in first} & {frozenset(b) for b in samplers[0].all_batches}

    def test_what_the_original_skips_is_skipped_aloud(self, package):
        with pytest.warns(UserWarning, match="1 of 3 structures exceed max_atoms=200"):
            assert sorted(flat([max_atoms(package, Sized(np.array([5, 300, 7])))])) == [0, 2]
        with pytest.warns(UserWarning, match="1 of 3 structures are skipped"):
            sampler = max_atoms(package, Sized(np.array([190, 50, 195])), min_atoms=180)
        assert sorted(flat([sampler])) == [0, 2]
        with pytest.raises(PlanError, match="exceed"):
            max_atoms(package, Sized(np.array([300])))

    def test_fewer_batches_than_ranks(self, package):
        with pytest.warns(UserWarning, match="fillers"):
            sampler = max_atoms(package, Sized(np.array([5, 7])), 3, 4, drop_last=True)
        assert (list(sampler), len(sampler.all_batches)) == ([[0]], 2)


def test_metatrain_measures_systems_and_has_no_seed():
    assert sorted(flat([metatrain.MaxAtomBatchSampler(Structures(), 200)])) == list(range(200))
    assert (
        list(inspect.signature(metatrain.MaxAtomDistributedBatchSampler).parameters)[4] == "shuffle"
    )


def test_fairchem_takes_the_mock_dataset_of_its_own_tests():
    dataset = mock.MagicMock()
    dataset.__len__.return_value = 200
    dataset.get_metadata.side_effect = lambda _, indices: ATOMS[indices]
    assert list(max_atoms(fairchem, dataset)) == list(max_atoms(fairchem, Sized()))


def balanced(dataset, rank=0, **options):
    return fairchem.BalancedBatchSampler(
        dataset, batch_size=10, num_replicas=2, rank=rank, seed=0, **options
    )


@pytest.mark.parametrize("make", [balanced, lambda dataset: max_atoms(fairchem, dataset)])
def test_fairchem_restarts_at_any_iteration(make):
    sampler = make(Sized())
    sampler.set_epoch_and_start_iteration(2, 0)
    whole = list(sampler)
    for start in (3, len(whole), 0):
        sampler.set_epoch_and_start_iteration(2, start)
        assert list(sampler) == list(sampler) == whole[start:]
        assert (len(sampler), sampler.epoch, sampler.start_iter) == (len(whole), 2, start)


def test_fairchem_on_error():
    expected = [list(balanced(Sized(), rank)) for rank in range(2)]
    assert sorted(flat(expected)) == list(range(200))
    assert all(abs(ATOMS[a].sum() - ATOMS[b].sum()) < 5 for a, b in zip(*expected, strict=True))
    with pytest.raises(ValueError, match="does not give its samples' sizes"):
        balanced(Structures())
    with pytest.warns(UserWarning, match="Measuring every sample"):
        assert list(balanced(Structures(), on_error="warn_and_balance")) == expected[0]
    with pytest.warns(UserWarning, match="will not be balanced"):
        unbalanced = balanced(Structures(), on_error="warn_and_no_balance")
    assert list(unbalanced) == list(balanced(Structures(), mode=False))
    assert {len(batch) for batch in unbalanced} == {10}


@pytest.mark.parametrize("chunks", [None, 3, 5, 7])
@pytest.mark.parametrize("ranks", [1, 2])
def test_graphnet_loses_no_event(chunks, ranks, monkeypatch):
    dataset = Structures(np.resize(ATOMS, 50 * (chunks or 4)))
    if chunks:
        dataset.chunk_sizes = [50] * chunks
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    indices, epochs = [], [[], []]
    for rank in range(ranks):
        monkeypatch.setenv("RANK", str(rank))
        inner = graphnet.RandomChunkSampler(dataset)
        sampler = graphnet.LenMatchBatchSampler(inner, batch_size=8, num_workers=0)
        for epoch in range(2):
            sampler.sampler.set_epoch(epoch)
            batches = list(sampler)
            assert len(batches) == len(sampler)
            epochs[epoch] += batches
        indices += inner
    assert sorted(indices) == sorted(flat(epochs[:1])) == list(range(len(dataset)))
    assert sorted(epochs[0]) != sorted(epochs[1])
    assert np.mean([np.ptp(dataset.atoms[batch]) for batch in epochs[0]]) < 15


def test_graphnet_num_samples_and_generator():
    dataset = Structures()
    dataset.chunk_sizes = [50] * 4
    inner = graphnet.RandomChunkSampler(dataset, 100, torch.Generator().manual_seed(3))
    first, second = list(inner), list(inner)
    assert sorted(first + second) == list(range(200))
    assert np.count_nonzero(np.diff(np.array(first) // 50)) == 3
    assert len(flat([graphnet.LenMatchBatchSampler(inner, 8)])) == len(inner) == 100
    assert list(graphnet.RandomChunkSampler(dataset, 100)) != first
