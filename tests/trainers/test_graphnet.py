import inspect
import sqlite3
from pathlib import Path

import pandas
import pytest
import real_graphnet  # noqa: F401
from graphnet.constants import EXAMPLE_DATA_DIR
from graphnet.data.constants import FEATURES, TRUTH
from graphnet.data.datamodule import GraphNeTDataModule
from graphnet.data.dataset import (
    EnsembleDataset,
    LMDBDataset,
    ParquetDataset,
    SQLiteDataset,
    samplers,
)
from graphnet.data.writers import LMDBWriter
from graphnet.models.data_representation.graphs import GraphDefinition
from graphnet.models.data_representation.graphs.nodes import PercentileClusters
from graphnet.models.detector.prometheus import Prometheus

from evenbatch import read_sizes, sizes_of
from evenbatch.integrations import graphnet

# The examples that come with GraphNeT's source.
KINDS = [
    (ParquetDataset, "parquet/prometheus/merged"),
    (SQLiteDataset, "sqlite/prometheus/prometheus-events.db"),
]


@pytest.fixture(autouse=True)
def _logs_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def arguments(name, **definition):
    return {
        "path": str(Path(EXAMPLE_DATA_DIR, name)),
        "pulsemaps": "total",
        "truth_table": "mc_truth",
        "features": FEATURES.PROMETHEUS,
        "truth": TRUTH.PROMETHEUS,
        "data_representation": GraphDefinition(
            Prometheus(), input_feature_names=FEATURES.PROMETHEUS, **definition
        ),
    }


def nodes(dataset):
    return [dataset[i].num_nodes for i in range(len(dataset))]


@pytest.mark.parametrize("name", ["RandomChunkSampler", "LenMatchBatchSampler"])
def test_signatures(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (graphnet, samplers))
    expected = [(p.name, p.default) for p in theirs.values()]
    assert [(p.name, p.default) for p in ours.values()][: len(expected)] == expected


@pytest.mark.parametrize(("kind", "name"), KINDS)
def test_sizes_are_in_the_datasets_order(kind, name):
    given = arguments(name)
    whole = kind(**given)
    assert read_sizes(given["path"]).tolist() == nodes(whole)
    both = EnsembleDataset([kind(**given, selection=list(whole._indices[::-3])), whole])
    assert sizes_of(both).tolist() == nodes(both)


def test_clustered_nodes_are_measured():
    clusters = PercentileClusters(
        FEATURES.PROMETHEUS[:3], [50], input_feature_names=FEATURES.PROMETHEUS
    )
    dataset = SQLiteDataset(**arguments(KINDS[1][1], node_definition=clusters))
    sampler = graphnet.LenMatchBatchSampler(graphnet.RandomChunkSampler(dataset), 5)
    longest = sorted(max(dataset[i].num_nodes for i in batch) for batch in sampler)
    assert longest == sorted(nodes(dataset))[4::5]


@pytest.mark.parametrize(("kind", "name"), KINDS)
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_data_module(kind, name, ranks, monkeypatch):
    epochs = [[], []]
    for rank in range(ranks):
        module = GraphNeTDataModule(
            kind,
            arguments(name),
            train_dataloader_kwargs={
                "num_workers": 0,
                "persistent_workers": False,
                "prefetch_factor": None,
                "sampler": graphnet.RandomChunkSampler,
                "batch_sampler": graphnet.LenMatchBatchSampler,
                "batch_sampler_kwargs": {"batch_size": 4, "num_workers": 2},
            },
        )
        loader = module.train_dataloader
        with monkeypatch.context() as launcher:  # loaders are built before the ranks are known
            launcher.setenv("WORLD_SIZE", str(ranks))
            launcher.setenv("RANK", str(rank))
            for epoch, seen in enumerate(epochs):
                loader.batch_sampler.sampler.set_epoch(epoch)
                batches = [batch.event_no.tolist() for batch in loader]
                assert len(batches) == len(loader)
                seen += batches
    expected = sorted(int(loader.dataset[i].event_no) for i in range(len(loader.dataset)))
    assert [sorted(event for batch in seen for event in batch) for seen in epochs] == [expected] * 2
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("method", ["pickle", "json", "dill"])
def test_its_lmdb(method, tmp_path):
    given = arguments(KINDS[1][1])
    with sqlite3.connect(given["path"]) as database:
        tables = {
            name: pandas.read_sql(f"SELECT * FROM {name}", database)
            for name in ("total", "mc_truth")
        }
    path = str(tmp_path / "events.lmdb")
    LMDBWriter(serialization=method, map_size_bytes=1 << 26)._save_file(
        tables, path, len(tables["mc_truth"])
    )
    stored = read_sizes(path).tolist()
    whole = LMDBDataset(**given | {"path": path})
    assert stored == sizes_of(whole).tolist() == nodes(whole) == sizes_of(whole).tolist()
    whole.close()
    some = LMDBDataset(**given | {"path": path}, selection=list(whole._indices[::-3]))
    assert sizes_of(some).tolist() == nodes(some) == stored[::-3]
