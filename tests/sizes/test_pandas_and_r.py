"""Tables as pandas, NumPy and R hold and write them."""

import datasets
import numpy as np
import pandas as pd
import pytest

from evenbatch import DistributedBatchSampler, PlanError, check_sizes, read_sizes, sizes_of

LENGTHS = [4, 1, 2, 7]
TABLE = pd.DataFrame({"text": [*"abcd"], "length": LENGTHS, "label": [0, 1, 0, 1]}, [9, 3, 5, 0])


@pytest.mark.parametrize("kind", ["parquet", "feather", "npz", "dataset"])
def test_durations_in_32_bits_give_the_frames_of_their_decimals(tmp_path, kind):
    milliseconds = np.arange(1, 60_000)
    table = pd.DataFrame({"duration": np.float32(milliseconds / 1000)})
    path = tmp_path / f"a.{kind}"
    if kind == "npz":
        np.savez(path, **table)
    elif kind != "dataset":
        getattr(table, f"to_{kind}")(path)
    found = sizes_of(datasets.Dataset.from_pandas(table)) if kind == "dataset" else read_sizes(path)
    assert np.array_equal(found, (milliseconds + 9) // 10)


@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize(
    ("orient", "options"),
    [("split", {}), ("split", {"index": False}), ("table", {}), ("records", {}), ("columns", {})],
)
def test_json_in_each_orientation(tmp_path, orient, options, indent):
    TABLE.to_json(path := tmp_path / "a.json", orient=orient, indent=indent, **options)
    assert read_sizes(path).tolist() == LENGTHS
    assert read_sizes(path, column="label").tolist() == [0, 1, 0, 1]


def test_json_without_names_needs_a_columns_number(tmp_path):
    TABLE.to_json(path := tmp_path / "a.json", orient="values")
    with pytest.raises(PlanError, match=r"orient='values'.*column='0'"):
        read_sizes(path)
    assert read_sizes(path, column="1").tolist() == LENGTHS
    pd.Series([[0] * n for n in LENGTHS]).to_json(path, orient="values")
    assert read_sizes(path).tolist() == LENGTHS


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ('"text" "length" "label"\n"1" "a b" 30 0\n"2" "c" 50 1\n', None),
        ('"length"\n"1" 30\n"2" 50\n', None),
        ('"x"\n"7" 30\n"2" 50\n', "x"),
        ("length\tlabel\n1\t30\t0\n2\t50\t1\n", None),
        ("length\tlabel\n1\t30\t0\n2\t50\t1\n", "1"),
        ("Sizes\n30 a.txt\n50 b.txt\n", "0"),  # a title, and no header
    ],
)
def test_rs_header_has_no_name_above_the_rows_names(tmp_path, text, column):
    (path := tmp_path / "a.txt").write_text(text)
    assert read_sizes(path, column=column).tolist() == [30, 50]


@pytest.mark.parametrize("column", [None, "input_ids"])
@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("lengths", [[3, 2], [3, 5, 4], [40, 1500, 3]])
@pytest.mark.parametrize("kind", [np.arange, lambda n: [*range(n)]], ids=["array", "list"])
def test_a_list_in_a_cell_is_refused_with_a_fix(tmp_path, kind, lengths, index, column):
    table = pd.DataFrame({"input_ids": [*map(kind, lengths)]})
    table.to_csv(path := tmp_path / "a.csv", index=index)
    with pytest.raises(PlanError, match=r"line \d: a cell holds a list.*map\(len\)"):
        read_sizes(path, column=column)
    table["length"] = table["input_ids"].map(len)
    table.to_csv(path, index=index)
    assert read_sizes(path).tolist() == lengths


@pytest.mark.parametrize("column", [None, "input_ids"])
def test_padded_rows_are_refused_with_a_fix(tmp_path, column):
    mask = (np.arange(8) < np.array(LENGTHS)[:, None]).astype(int)
    np.savez(path := tmp_path / "a.npz", input_ids=5 * mask, attention_mask=mask)
    with pytest.raises(PlanError, match=r"padding.*length=attention_mask.sum\(axis=1\)"):
        read_sizes(path, column=column)
    np.savez(path, input_ids=5 * mask, length=mask.sum(axis=1))
    assert read_sizes(path).tolist() == LENGTHS


@pytest.mark.parametrize("rows", [[0, 2, 3], [2, 0, 3, 1]], ids=["filtered", "shuffled"])
def test_a_series_must_have_its_positions_as_labels(rows):
    series = pd.Series(["x" * n for n in LENGTHS]).iloc[rows]
    expected = [LENGTHS[row] for row in rows]
    with pytest.raises(PlanError, match=r"reset_index\(drop=True\)"):
        DistributedBatchSampler(series, measure=len, max_total=9)
    with pytest.raises(PlanError, match=r"reset_index\(drop=True\)"):
        check_sizes(series, expected)
    assert sizes_of(series.reset_index(drop=True), len).tolist() == expected


def test_a_data_frame_is_measured_as_records():
    def measure(row):
        return row["length"]

    with pytest.raises(PlanError, match=r"to_dict\('records'\)"):
        sizes_of(TABLE, measure)
    assert sizes_of(TABLE.to_dict("records"), measure).tolist() == LENGTHS
