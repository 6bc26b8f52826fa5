"""GraphNeT's LMDB, laid out as its writer does. tests/trainers tests it with that writer."""

import json
import pickle

import lmdb
import pytest

from evenbatch import PlanError, read_sizes

PULSES = {10: 3, 9: 0, 100: 1, 2: 7}  # by event


def written(path, method, encode, pulses=PULSES):
    with lmdb.open(str(path)) as environment, environment.begin(write=True) as writing:
        writing.put(b"__meta_serialization__", method.encode())
        for event, count in pulses.items():
            tables = {"truth": {"energy": [1.0]}, "hits": {"x": [0.5] * count, "t": [1] * count}}
            writing.put(b"%d" % event, encode({k: v for k, v in tables.items() if all(v.values())}))
    return path


@pytest.mark.parametrize(
    ("method", "encode"), [("pickle", pickle.dumps), ("json", lambda v: json.dumps(v).encode())]
)
def test_events_come_in_the_order_of_their_numbers(method, encode, tmp_path):
    path = written(tmp_path / "events.lmdb", method, encode)
    assert read_sizes(path).tolist() == read_sizes(path, table="hits").tolist() == [7, 0, 3, 1]
    assert read_sizes(tmp_path).tolist() == [7, 0, 3, 1]
    with pytest.raises(PlanError, match="no table 'pulses'"):
        read_sizes(path, table="pulses")


def test_what_cannot_be_read_is_named(tmp_path):
    with pytest.raises(PlanError, match="function of your own"):
        read_sizes(written(tmp_path / "own.lmdb", "__custom__", pickle.dumps))
    with pytest.raises(PlanError, match="record 2"):
        read_sizes(written(tmp_path / "bad.lmdb", "json", pickle.dumps))
    path = written(tmp_path / "cut.lmdb", "pickle", pickle.dumps, dict.fromkeys(range(99), 200))
    (path / "data.mdb").write_bytes((path / "data.mdb").read_bytes()[:20_000])
    with pytest.raises(PlanError, match="cut off"):
        read_sizes(path)
