import contextlib
import sqlite3

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenbatch import PlanError, read_sizes

TABLES = {"truth": [30, 10, 40, 20], "pulses": [10, 30, 30, 20, 30, 20]}


def write_database(path, tables):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE systems (natoms)")  # what opening it with ASE leaves
        for name, events in tables.items():
            database.execute(f'CREATE TABLE "{name}" (x, event_no)')
            database.executemany(f'INSERT INTO "{name}" VALUES (0, ?)', zip(events))


def test_sqlite_goes_by_the_truth_table(tmp_path):
    write_database(tmp_path / "a #1?.db", TABLES)
    assert read_sizes(tmp_path / "a #1?.db").tolist() == [3, 1, 0, 2]


def test_several_pulse_tables_need_a_choice(tmp_path):
    write_database(path := tmp_path / "a.db", {**TABLES, "cleaned pulses": [40, 40]})
    with pytest.raises(PlanError, match=r"\['pulses', 'cleaned pulses'\].*--table"):
        read_sizes(path)
    assert read_sizes(path, table="cleaned pulses").tolist() == [0, 0, 2, 0]
    assert read_sizes(path, table=["pulses", "cleaned pulses"]).tolist() == [3, 1, 2, 2]


def test_parquet_goes_by_chunk_number_and_then_by_event(tmp_path):
    for name, events in TABLES.items():
        (tmp_path / name).mkdir()
        for chunk in range(20):
            more = [10] * chunk * (name == "pulses")
            table = pa.table({"event_no": events + more})
            pq.write_table(table, tmp_path / name / f"{name}_{chunk}.parquet")
    expected = [size for chunk in range(20) for size in (1 + chunk, 2, 3, 0)]
    assert read_sizes(tmp_path).tolist() == expected
    (tmp_path / "truth" / "truth_19.parquet").unlink()
    with pytest.raises(PlanError, match="record 19: missing"):
        read_sizes(tmp_path)
