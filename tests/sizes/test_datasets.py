import errno
import multiprocessing
import os
import signal

import datasets
import launch
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset
from torch_geometric.data import Data, HeteroData, InMemoryDataset

from evenbatch import DistributedBatchSampler, PlanError, check_sizes, sizes_of

SIZES = np.array([4, 9, 2, 7, 5])


class Unloadable(Dataset):
    def __len__(self):
        return len(SIZES)

    def __getitem__(self, index):
        pytest.fail("a sample was loaded")


class Ours(Unloadable):
    def data_sizes(self, indices):
        return SIZES[indices]


class Metadata(Unloadable):
    def get_metadata(self, name, indices):
        assert name == "natoms" and isinstance(indices, list)
        return [SIZES[indices]]  # as fairchem's Subset gives it


class AllCounts(Unloadable):
    def get_all_atom_counts(self):
        return SIZES


class EachCount(Unloadable):
    def get_num_atoms(self, index):
        return SIZES[index]


@pytest.mark.parametrize("kind", [Ours, Metadata, AllCounts, EachCount])
def test_nested_wrappers_resolve_without_loading(kind):
    def nest(leaf):
        inner = Subset(leaf, torch.tensor([4, -1, 0]))
        return Subset(ConcatDataset([inner, Subset(leaf, []), leaf, [1, 3]]), [9, 2, 0, 7, 3, 8])

    expected = list(nest(SIZES.tolist()))
    assert sizes_of(nest(kind())).tolist() == expected
    for batch in DistributedBatchSampler(nest(kind()), max_total=9):
        assert sum(expected[i] for i in batch) <= 9


def test_a_wrapper_that_forwards_attributes_is_not_believed():
    class Reversed(Unloadable):
        def __getattr__(self, name):
            return getattr(Ours(), name)

    with pytest.raises(PlanError, match=r"(?s)another order.*read_sizes.*data_sizes.*measure="):
        DistributedBatchSampler(Reversed(), max_total=9)


@pytest.mark.parametrize(
    ("answer", "message"), [(SIZES[:3], "gave 3 sizes for 5"), (-SIZES, r"\[0\] is -4")]
)
def test_bad_answers(answer, message):
    dataset = Unloadable()
    dataset.data_sizes = lambda indices: answer
    with pytest.raises(PlanError, match=message):
        sizes_of(dataset)
    dataset.data_sizes = lambda indices: {"atoms": SIZES, "edges": 0 * SIZES}
    with pytest.warns(UserWarning, match="in 'edges' is 0"):
        assert list(sizes_of(dataset)) == ["atoms", "edges"]


def in_memory(graphs):
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate(graphs)
    return dataset


def hetero(n, edges):
    graph = HeteroData()
    graph["a"].x, graph["b"].x = torch.zeros(n, 1), torch.zeros(2, 1)
    graph["a", "to", "b"].edge_index = edges
    return graph


@pytest.mark.parametrize(
    "make",
    [
        lambda n, edges: Data(x=torch.zeros(n, 2), edge_index=edges),
        lambda n, edges: Data(num_nodes=n, edge_index=edges),
        hetero,
    ],
)
@pytest.mark.parametrize("count", [1, 5])
def test_pyg_once_shuffled_and_indexed(make, count):
    whole = in_memory([make(n, torch.zeros(2, 3 * n, dtype=int)) for n in SIZES.tolist()[:count]])
    dataset = whole.shuffle()[:4]
    sizes = sizes_of(dataset)
    assert sizes["nodes"].tolist() == [graph.num_nodes for graph in dataset]
    assert sizes["edges"].tolist() == [graph.num_edges for graph in dataset]
    check_sizes(dataset)
    heaviest = DistributedBatchSampler(dataset, max_total=12).plan.stats().heaviest
    assert heaviest["nodes"] <= 12
    assert len(DistributedBatchSampler(dataset, batch_size=4)) == 1


def test_hugging_face_after_select_shuffle_and_filter():
    ids = [[0] * n for n in range(1, 30)]
    whole = datasets.Dataset.from_dict({"input_ids": ids, "mask": ids, "label": [1] * 29})
    dataset = whole.select(range(3, 25)).shuffle(1).filter(lambda row: len(row["mask"]) % 3)
    expected = [len(row["input_ids"]) for row in dataset]
    assert sizes_of(dataset.with_format("torch")).tolist() == expected
    assert sizes_of(whole.select(range(3, 5))).tolist() == [4, 5]
    with_year = dataset.add_column("year", [2024] * len(dataset))
    assert sizes_of(with_year).tolist() == expected
    with pytest.raises(PlanError, match="column="):
        sizes_of(with_year.remove_columns("input_ids"))
    assert sizes_of(with_year, column="mask").tolist() == expected
    assert sizes_of(with_year.add_column("length", expected)).tolist() == expected


class Files(Dataset):
    """Each load is noted in a log, and the file `fatal` kills whoever loads sample 150."""

    def __init__(self, folder):
        self.path, self.loads = folder / "samples.txt", 0

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.loads += 1
        with open(self.path.parent / "loads", "a") as log:
            print(os.getpid(), file=log)
        if index == 150 and (self.path.parent / "fatal").exists():
            (self.path.parent / "fatal").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return self.path.read_text().split()[index]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "samples.txt").write_text(" ".join("x" * (1 + i % 7) for i in range(200)))
    return Files(tmp_path)


def loads(dataset):
    log = dataset.path.parent / "loads"
    pids = log.read_text().split()
    log.unlink()
    return pids


def test_a_scan_is_parallel_and_kept_only_under_a_name(files, capfd, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    expected = [1 + i % 7 for i in range(200)]
    assert sizes_of(files, len, workers=2, cache="first").tolist() == expected
    assert sum(pid != str(os.getpid()) for pid in loads(files)) == 200
    assert "200/200" in capfd.readouterr().err
    assert sizes_of(files, len, cache="first").tolist() == expected
    assert len(loads(files)) < 10
    files.path.write_text(files.path.read_text().replace(" xx ", " x ", 1))
    for options in ({}, {"cache": "second"}):
        assert sizes_of(files, len, **options).tolist() == [1, 1, *expected[2:]]
    for factor in (2, 3):
        both = sizes_of(files, lambda text, k=factor: {"a": len(text), "b": k * len(text)})
        assert np.array_equal(both["b"], factor * both["a"])


def test_a_changed_sample_in_memory_is_noticed():
    samples = [torch.zeros(3) for _ in range(100)]
    assert len(DistributedBatchSampler(samples, measure=len, max_total=30)) == 10
    samples[41] = torch.zeros(2)
    assert sizes_of(samples, len)[41] == 2


def scan(dataset, results):
    results.put(sizes_of(dataset, len, cache="shared", workers=1).sum())


def test_one_process_scans_and_another_takes_over_if_it_dies(files):
    (files.path.parent / "fatal").touch()
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    ranks = [context.Process(target=scan, args=(files, results)) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(60)
    assert sorted(rank.exitcode for rank in ranks) == [-signal.SIGKILL, 0, 0]
    assert results.get() == results.get() == sum(1 + i % 7 for i in range(200))
    assert len(loads(files)) < 200 + 32 + 3 * 9


def test_a_scan_does_not_hang_once_torch_has_used_threads():
    program = """
import torch, evenbatch
torch.set_num_threads(2)
def measure(n):
    return n * int(torch.ones(200_000).exp().bool().all())
measure(1)
print(evenbatch.sizes_of(list(range(200)), measure, workers=2, cache=False).sum())
"""
    assert launch.python("-c", program, timeout=60).stdout.strip() == str(sum(range(200)))


def test_a_dead_worker_or_a_failing_measure_is_an_error(files):
    (files.path.parent / "fatal").touch()
    with pytest.raises(PlanError, match="process of the scan died"):
        sizes_of(files, len, workers=2)
    with pytest.raises(PlanError, match=r"Sample 2 .*ZeroDivisionError"):
        sizes_of([1, 1, 0, 1], lambda n: 1 // n)
    with pytest.raises(PlanError, match=r"Sample 1.* is 0\.5"):
        sizes_of([2, 1], lambda n: n / 2)
    draws = iter(range(1000))
    with pytest.raises(PlanError, match="cannot be repeated"):
        sizes_of([1, 1], lambda _: next(draws))


def test_the_spot_check_names_the_first_mismatch():
    samples = ["a", "bb", "ccc", "dddd"]
    check_sizes(samples, [1, 2, 3, 4])
    with pytest.raises(PlanError, match="sample 1 has size 2, but 3 is stored"):
        check_sizes(samples, [1, 3, 2, 4])
    with pytest.raises(PlanError, match="3 sizes for 4 samples"):
        check_sizes(samples, [1, 2, 3])


def test_a_long_scan_without_a_name_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr("evenbatch.sizes._measure._WORTH_KEEPING", 0)
    for cache in (True, False, "named"):
        sizes_of(["a", "bb"], len, cache=cache)
    assert caplog.text.count("pass cache='a-name'") == 1


def test_a_full_cache_folder_is_as_one_that_cannot_be_written(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("os.fsync", full)
    with pytest.warns(UserWarning, match="No space left.*every run scans"):
        assert sizes_of(["a", "bb"] * 50, len, cache="named").tolist() == [1, 2] * 50
