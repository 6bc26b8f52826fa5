"""GraphNeT's drop-ins, without GraphNeT, which is on no package index.

The signatures and the datasets' attributes are those of its commit 368927d. With a checkout,
`tests/trainers/test_graphnet.py` holds them against the real classes.
"""

import contextlib
import inspect
import json
import pickle
import sqlite3
import sys
import types

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from drop_ins import graphnet_corpus

from evenbatch import PlanError, sizes_of
from evenbatch.integrations import graphnet

RECORDED = [*map(json.loads, graphnet_corpus.path_for("cc7c88f").read_text().splitlines())]
MODULE = "graphnet.data.dataset"
REQUIRED = inspect.Parameter.empty
SIGNATURES = {
    "RandomChunkSampler": {"data_source": REQUIRED, "num_samples": None, "generator": None},
    "LenMatchBatchSampler": {"sampler": REQUIRED, "batch_size": 1, "num_workers": 1}
    | {"bucket_width": 16, "chunks_per_segment": 4, "multiprocessing_context": "spawn"}
    | {"drop_last": False},
}
TABLES = {"truth": [30, 10, 40, 20], "pulses": [10, 30, 30, 20, 30, 20, 40, 40, 40, 40]}


def test_the_recorded_batches():
    assert [case for case in RECORDED if graphnet_corpus.served(case) != case["served"]] == []


@pytest.mark.parametrize("stored", [1, 2])
def test_the_default_is_algorithm_2_unless_a_state_has_another(stored):
    events = graphnet_corpus.Events({"extra": "none", "chunks": [90, 120, 30, 160]})

    def made(**named):
        inner = graphnet.RandomChunkSampler(events)
        return graphnet.LenMatchBatchSampler(inner, 8, loader_workers=2, **named)

    assert list(made()) == list(made(algorithm=2)) != list(made(algorithm=1))
    before, resumed = made(algorithm=stored), pickle.loads(pickle.dumps(made()))
    before.set_epoch(1)
    batches = list(before)
    resumed.load_state_dict(before.state_dict(5))
    assert list(resumed) == batches[5:]
    for sampler in (before, resumed):
        sampler.set_epoch(2)
    assert list(resumed) == list(before)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    ours = inspect.signature(getattr(graphnet, name)).parameters.values()
    assert [(p.name, p.default) for p in ours if p.kind != p.KEYWORD_ONLY] == [
        *SIGNATURES[name].items()
    ]


@pytest.fixture(autouse=True)
def stand_in_module(monkeypatch):
    monkeypatch.setitem(sys.modules, MODULE, types.ModuleType(MODULE))


def dataset(kind, path, selection, length, nodes="NodesAsPulses", **more):
    """An object with what we read of one of GraphNeT's datasets."""
    definition = types.SimpleNamespace(_node_definition=type(nodes, (), {})(), _sensor_mask=None)
    attributes = {"_path": str(path), "_pulsemaps": ["pulses"], "_truth_table": "truth"}
    attributes |= {"_index_column": "event_no", "_indices": selection, "_string_selection": None}
    attributes |= {"_data_representation": definition, "__len__": lambda _: length, **more}
    attributes["__getitem__"] = lambda _, i: types.SimpleNamespace(num_nodes=2 + i % 2, num_edges=0)
    setattr(sys.modules[MODULE], kind, stand_in := type(kind, (), attributes))
    return stand_in()


def test_a_selection_of_a_database(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "a.db")) as database, database:
        for name, events in TABLES.items():
            database.execute(f"CREATE TABLE {name} (event_no)")
            database.executemany(f"INSERT INTO {name} VALUES (?)", zip(events))
    assert sizes_of(dataset("SQLiteDataset", tmp_path / "a.db", [40, 10, 30], 3)).tolist() == [
        4,
        1,
        3,
    ]


def test_a_selection_of_parquet_chunks(tmp_path):
    for name, events in TABLES.items():
        (tmp_path / name).mkdir()
        for chunk in range(3):
            table = pa.table({"event_no": events + [10] * chunk * (name == "pulses")})
            pq.write_table(table, tmp_path / name / f"{name}_{chunk}.parquet")
    events = dataset("ParquetDataset", tmp_path, [2, 0], 8, chunk_sizes=[4, 4])
    assert sizes_of(events).tolist() == [3, 2, 3, 4, 1, 2, 3, 4]
    batches = graphnet.LenMatchBatchSampler(graphnet.RandomChunkSampler(events), 4, algorithm=1)
    assert sorted(map(sorted, batches)) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_nodes_that_are_not_pulses_are_measured(tmp_path):
    events = dataset("SQLiteDataset", tmp_path / "absent.db", [1, 2, 3, 4], 4, "PercentileClusters")
    batches = graphnet.LenMatchBatchSampler(graphnet.RandomChunkSampler(events), 2)
    assert sorted(map(sorted, batches)) == [[0, 2], [1, 3]]


def on_ranks(events, ranks, monkeypatch, state=None, batch_size=4):
    """Each rank's batches for the rest of the epoch, and the first rank's sampler."""
    served = []
    for rank in reversed(range(ranks)):
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        monkeypatch.setenv("RANK", str(rank))
        sampler = graphnet.LenMatchBatchSampler(graphnet.RandomChunkSampler(events), batch_size)
        if state:
            sampler.load_state_dict(state)
        served.append(list(sampler))
    return served, sampler


@pytest.mark.filterwarnings("ignore:.*fillers", "ignore:This pass holds only")
@pytest.mark.parametrize("chunks", [None, [90, 120, 30, 160]])
@pytest.mark.parametrize("all_ranks", [(2, 3), (2, 1), (1, 2, 3, 2)])
def test_restarts_on_other_ranks_serve_each_event_once(chunks, all_ranks, monkeypatch):
    events = graphnet_corpus.Events({"extra": "single pulses", "chunks": chunks})
    for steps in range(1, 36 // (len(all_ranks) - 1)):
        seen, state = [], None
        for stops, ranks in enumerate(all_ranks, 1):
            served, sampler = on_ranks(events, ranks, monkeypatch, state)
            is_last = stops == len(all_ranks)
            batches = [batch for own in served for batch in (own if is_last else own[:steps])]
            assert min(events.pulses[batch].max() for batch in batches) > 1
            seen += [event for batch in batches for event in batch]
            state = None if is_last else sampler.state_dict(stops * steps)
        assert sorted(seen) == list(range(len(events)))


def test_too_few_events_for_the_batches_are_refused(monkeypatch):
    events = graphnet_corpus.Events({"extra": "single pulses", "chunks": None})
    with pytest.raises(PlanError, match="raise batch_size"):
        on_ranks(events, 1, monkeypatch, batch_size=1)
    (served,), _ = on_ranks(events, 1, monkeypatch, batch_size=2)
    assert sorted(event for batch in served for event in batch) == list(range(len(events)))
