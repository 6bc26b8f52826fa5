"""How ranks talk: through the job's store, with real processes and with simulated clients."""

import datetime
import itertools
import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import launch
import pytest
import torch.distributed as dist

from evenbatch import PlanError
from evenbatch.serving import PassCheck, Seat, _noticeboard
from evenbatch.support._gathering import Channel, MissingRanksError

pytestmark = pytest.mark.xdist_group("talking")
SCRIPT = launch.ROOT / "tests/ranks/talking.py"


def results(folder, name):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name} ?.json"))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    launch.python(SCRIPT, "one machine", folder := tmp_path_factory.mktemp("talking"))
    return folder


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has network namespaces")
def test_machines_whose_host_names_resolve_to_loopback(tmp_path):
    unshare = ["unshare", "--map-root-user", "--net"]
    can_run = subprocess.run(f"{' '.join(unshare)} ip link", shell=True, capture_output=True)
    if can_run.returncode and not os.environ.get("CI"):
        pytest.skip("it needs iproute2, and the right to make namespaces")
    subprocess.run([*unshare, sys.executable, SCRIPT, "two machines", tmp_path], check=True)
    first, second = results(tmp_path, "machine")
    assert first["gloo"] or second["gloo"], "a gloo group should be impossible here"
    assert first["new groups"] == second["new groups"] == 0
    assert first["predicted"] == second["predicted"] == [*range(600)]
    assert sorted(first["streamed"] + second["streamed"]) == [*range(600)]


def test_a_subgroup_talks_whatever_other_groups_there_are(folder):
    first, _, third = results(folder, "subgroups")
    assert all("seed is 0 on rank 0, 2 on rank 1" in rank["differing"] for rank in (first, third))
    assert sorted(first["streamed"] + third["streamed"]) == [*range(600)]


def test_each_group_gathers_its_own_predictions(folder):
    assert [rank["models"] for rank in results(folder, "subgroups")] == [[0], [1], [0]]


@pytest.mark.parametrize("moment", ["before the first", "during", "after", "in a stream"])
def test_the_others_name_a_killed_rank_within_the_jobs_timeout(folder, moment):
    survivors = results(folder, moment)
    assert len(survivors) == 2
    assert all("timeout of 8 seconds, no answer came from rank 2." in e for e in survivors)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("seed", "without adding the rank"),
        ("endless", "without adding the rank"),
        ("sizes", "stale index"),
        ("epoch", "Call set_epoch on every rank"),
        ("position", "Load the same state"),
        ("one rank's epoch", "Call set_epoch on every rank"),
        ("one rank's step", "Load the same state"),
        ("a step after a look", "Load the same state"),
        ("a later seed", "without adding the rank"),
        ("local ranks", "both take the batches of rank=0"),
    ],
)
def test_the_loader_refuses_ranks_that_differ_in_an_own_loop(folder, case, words):
    errors = [rank[case] for rank in results(folder, "own loop") if rank[case]]
    assert errors and all(error.startswith("PlanError") and words in error for error in errors)


def test_the_loader_lets_ranks_go_their_own_ways(folder):
    cases = ["a look and an evaluation alone", "two at once", "own positions", "far apart"]
    for rank in results(folder, "own loop"):
        assert [rank[case] for case in [*cases, "any order", "unchecked"]] == [None] * 6


def test_two_streams_never_take_each_others_messages(folder):
    ranks = results(folder, "threads")
    assert all("are in different streams" in rank["crossed"] for rank in ranks)
    for parts in zip(*(rank["passes"] for rank in ranks), strict=True):
        assert sorted(itertools.chain(*parts)) == [*range(600)]


@pytest.fixture
def server():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=datetime.timedelta(seconds=30))


def on_clients(stores, run):
    """Return `run(channel, rank)` of each client, which is a thread with one of these stores."""
    ranks = range(len(stores))
    channels = [Channel(stores[rank], ranks, rank, "") for rank in ranks]
    with ThreadPoolExecutor(len(stores)) as pool:
        return list(pool.map(run, channels, ranks))


def test_the_store_does_not_grow(server):
    keys, pause = [], threading.Barrier(3, timeout=60)

    def value(rank, number):  # some are stored in pieces
        return bytes([rank, number]) * (3_000_000 if number % 50 == rank else number)

    def run(channel, rank):
        for number in range(150):
            assert channel.exchange(value(rank, number), 60) == [value(r, number) for r in range(3)]
            if number in (10, 149) and pause.wait() == 0:
                keys.append(server.num_keys())
            if number in (10, 149):
                pause.wait()

    on_clients([server.clone() for _ in range(3)], run)
    assert keys[0] == keys[1] < 10


class Dies(BaseException):
    pass


class Doomed:
    """A connection whose process dies at one of its calls."""

    def __init__(self, store, calls):
        self.store, self.calls = store, calls

    def __getattr__(self, name):
        self.calls -= 1
        if self.calls < 0:
            raise Dies
        return getattr(self.store, name)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_may_die_at_any_call_and_the_job_may_restart_on_the_same_store(victim):
    def attempt(calls):
        store = dist.HashStore()

        def until_it_fails(channel, rank):
            try:
                for number in itertools.count():
                    assert channel.exchange(b"%d" % number, 3) == [b"%d" % number] * 3
            except MissingRanksError as error:
                assert str(victim) in re.search(r"came from ranks? (.*?)\.", str(error))[1].split(
                    ", "
                )
                assert "came from rank 2." in str(error) or victim == 0
            except Dies:
                assert rank == victim

        def restarted(channel, rank):
            return [channel.exchange(b"new %d" % rank, 60) for _ in range(3)]

        on_clients(
            [Doomed(store, calls) if r == victim else store for r in range(3)], until_it_fails
        )
        assert on_clients([store] * 3, restarted) == [[[b"new 0", b"new 1", b"new 2"]] * 3] * 3

    with ThreadPoolExecutor(48) as pool:
        list(pool.map(attempt, range(48)))


class Late:
    """A connection to a store that ends with the first rank. It is slow, so that rank is ahead."""

    def __init__(self, store, has_ended):
        self.store, self.has_ended, self.unanswered = store, has_ended, []

    def __getattr__(self, name):
        if self.has_ended.wait(0.03):
            self.unanswered.append(name)
            raise RuntimeError("Connection reset by peer")
        return getattr(self.store, name)


@pytest.mark.parametrize("exchanges", [1, 2])
def test_the_stores_host_may_end_as_soon_as_its_own_exchange_returns(exchanges):
    store, has_ended = dist.HashStore(), threading.Event()
    late = [Late(store, has_ended) for _ in range(2)]

    def run(channel, rank):
        values = [channel.exchange(b"%d" % rank, 30) for _ in range(exchanges)]
        if rank == 0:
            has_ended.set()
        return values

    assert on_clients([store, *late], run) == [[[b"0", b"1", b"2"]] * exchanges] * 3
    # For a call that awaits an answer, torch would print a stack trace in a job that succeeds.
    assert {name for connection in late for name in connection.unanswered} <= {"set"}


def test_posts_from_before_a_restart_are_no_disagreement_and_do_not_pile_up(server, monkeypatch):
    monkeypatch.setattr(_noticeboard, "_store_for", lambda seat, in_worker: server)

    def serve(rank, life, **facts):
        PassCheck(Seat(rank, rank, frozenset([1 - rank]), 0, life, None), facts).at_end()

    for epoch in range(300):
        serve(0, "first", epoch=epoch), serve(1, "first", epoch=epoch)
    assert server.num_keys() == 2
    serve(1, "first", epoch=300)  # and rank 0 dies before it begins that epoch
    serve(0, "second", epoch=299, position=5), serve(1, "second", epoch=299, position=5)
    serve(0, "second", epoch=300, seed=0)
    with pytest.raises(PlanError, match="seed is 0 on rank 0, 1 on rank 1"):
        serve(1, "second", epoch=300, seed=1)
