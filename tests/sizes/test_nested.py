"""Samples with several rows of tokens, as in multiple choice."""

import json

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from evenbatch import DistributedBatchSampler, WeightedLoader, read_sizes, sizes_of

WIDTHS = [5 + n * 7 % 30 for n in range(40)]
CHOICES = [{"input_ids": [[1] * (width - row) for row in range(4)]} for width in WIDTHS]


def stored(records, kind, folder):
    path = folder / f"train.{kind}"
    if kind == "parquet":
        datasets.Dataset.from_list(records).to_parquet(path)
    elif kind == "jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    else:
        path.write_text(json.dumps({name: [r[name] for r in records] for name in records[0]}))
    return path


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "json"])
def test_all_rows_count_at_the_width_of_the_longest(kind, tmp_path):
    assert read_sizes(stored(CHOICES, kind, tmp_path)).tolist() == [4 * w for w in WIDTHS]


def test_the_same_for_datasets():
    tensors = [{"input_ids": torch.ones(4, width)} for width in WIDTHS]
    for dataset in (datasets.Dataset.from_list(CHOICES), CHOICES, tensors):
        assert sizes_of(dataset, column="input_ids").tolist() == [4 * w for w in WIDTHS]


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "json"])
def test_other_nested_columns_count_their_outer_entries(kind, tmp_path):
    positions = [{"positions": np.ones((width, 3)).tolist()} for width in WIDTHS]
    assert read_sizes(stored(positions, kind, tmp_path)).tolist() == WIDTHS
    channels = [{"input_values": np.ones((2, width)).tolist()} for width in WIDTHS]
    with pytest.warns(UserWarning, match="those lists differ in length"):
        read_sizes(stored(channels, kind, tmp_path))


def choices_of(widths):
    return {"input_ids": torch.ones(len(widths), 4, max(widths))}


@pytest.mark.parametrize(
    ("collate", "sizes", "padded", "advice"),
    [
        (choices_of, [4] * 40, True, "makes 4 rows"),
        (choices_of, WIDTHS, True, "makes 4 rows"),
        (lambda widths: torch.ones(len(widths), 80, max(widths)), WIDTHS, False, "padded=True"),
    ],
)
def test_the_check_of_collated_batches_sees_every_axis(collate, sizes, padded, advice):
    sampler = DistributedBatchSampler(sizes, max_total=256, padded=padded)
    with pytest.warns(UserWarning, match=advice):
        list(WeightedLoader(DataLoader(WIDTHS, batch_sampler=sampler, collate_fn=collate)))
