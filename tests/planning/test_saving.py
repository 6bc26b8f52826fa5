"""Saved plans, mapped sizes and threads all give the same batches."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import launch
import numpy as np
import pytest
from oracle import all_batches, heavy_tailed, served

from evenbatch import Chunks, DistributedBatchSampler, Plan, PlanError
from evenbatch.planning import view_of
from evenbatch.planning.base import _threads
from evenbatch.planning.inputs import _columns

SIZES = heavy_tailed(2000)


def same(one, other, ranks=2):
    batches = [[b.tolist() for b in all_batches(plan, ranks, 3)] for plan in (one, other)]
    return one.fingerprint == other.fingerprint and batches[0] == batches[1]


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        (SIZES, {"max_total": 300, "cost": lambda n: n**2, "oversize": "skip"}),
        (SIZES * 10**6, {"batch_size": 8, "padded": True, "cost": SIZES[::-1] / 3}),
        (
            {"a": SIZES, "b": SIZES[::-1]},
            {"max_total": {"a": 900, "b": 800}, "chunks": Chunks(300)},
        ),
        (SIZES, {"max_total": 900, "sources": [1500, 500], "weights": [1, 2], "num_samples": 700}),
    ],
)
def test_a_saved_plan_is_the_same_plan(tmp_path, sizes, options):
    plan = Plan(sizes, num_replicas=2, **options)
    plan.save(tmp_path / "a.plan")
    loaded = Plan.load(tmp_path / "a.plan")
    assert same(loaded, plan) and loaded.stats(1) == plan.stats(1)
    assert same(pickle.loads(pickle.dumps(loaded)), plan)
    adapted = DistributedBatchSampler(loaded, num_replicas=3, rank=1)
    direct = DistributedBatchSampler(sizes, num_replicas=3, rank=1, **options)
    assert adapted.state_dict() == direct.state_dict()
    assert list(pickle.loads(pickle.dumps(adapted))) == list(direct)


def test_a_pickle_holds_the_path_and_notices_another_plan_there(tmp_path):
    Plan(heavy_tailed(15_000), max_total=900).save(path := tmp_path / "a.plan")
    sampler = DistributedBatchSampler(Plan.load(path))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(list, sampler).result() == list(sampler)
    pickled = pickle.dumps(sampler)
    assert len(pickled) < 2000
    Plan(SIZES, max_total=900).save(path)
    with pytest.raises(PlanError, match="another plan"):
        pickle.loads(pickled)


def test_a_plan_of_format_1_opens():
    golden = Plan.load(launch.ROOT / "tests/golden/plan_v1.plan")
    options = {"max_total": 40, "num_replicas": 2, "cost": lambda n: n**2, "chunks": Chunks(10)}
    assert same(golden, Plan(range(1, 30), algorithm=1, **options))


def test_damage_is_refused_and_data_is_kept(tmp_path):
    plan, path = Plan(SIZES, max_total=900), tmp_path / "a.plan"
    plan.save(path)
    whole = path.read_bytes()
    for content, message in [
        (whole[:-9], "cut off"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "checksum"),
        (whole.replace(b"900", b"901"), "header is damaged"),
        (b"1\n2\n", "does not start like one"),
    ]:
        path.write_bytes(content)
        with pytest.raises(PlanError, match=message):
            Plan.load(path)
    with pytest.raises(PlanError, match="is kept"):
        plan.save(path)
    with pytest.raises(PlanError, match="has its options already"):
        DistributedBatchSampler(plan, max_total=5)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i8"])
@pytest.mark.parametrize("threads", [1, 3])
def test_mapped_sizes_and_threads_change_nothing(tmp_path, monkeypatch, dtype, threads):
    sizes = heavy_tailed(9000, top=100)
    expected = Plan(sizes, max_total=900, num_replicas=2)
    monkeypatch.setattr(_columns, "MAPPED", 0)
    monkeypatch.setattr(_threads, "THREADED_SAMPLES", 0)
    monkeypatch.setattr(_threads, "cores", lambda: threads)
    np.save(tmp_path / "a.npy", sizes.astype(dtype))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    plan = Plan(mapped, max_total=900, num_replicas=2)
    assert np.shares_memory(view_of(plan).samples._coding.codes, mapped)
    assert len(view_of(plan).samples._coding.tally) == threads
    assert same(plan, expected)


def test_many_distinct_sizes_are_packed_in_blocks():
    sizes = heavy_tailed(300_000) * 10**5 + np.arange(300_000) % 99_991
    options = {"max_total": 10**8, "num_replicas": 4}
    plan = Plan(sizes, **options)
    served(plan, sizes, options, epoch=1)
    assert plan.num_steps <= 1.001 * plan.stats().lower_bound
