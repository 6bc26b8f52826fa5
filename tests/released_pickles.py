"""One object of each public class that a user may have pickled, and what it serves.

    PYTHONPATH=CHECKOUT/src:tests python tests/released_pickles.py COMMIT

records them as that checkout pickles them.
"""

import itertools
import pickle
import sys
import types
import warnings

import launch
import torch
from torch.utils.data import DataLoader

import evenbatch
from evenbatch.integrations import fairchem, graphnet, metatrain
from evenbatch.integrations.lhotse import CutSampler
from evenbatch.integrations.lightning import ElasticResume
from evenbatch.integrations.transformers import PackedCollator

SIZES = [1 + n * 7 % 20 for n in range(60)]


class Structures(list):
    chunk_sizes = (20, 20, 20)

    def data_sizes(self, indices):
        return [SIZES[i] for i in indices]


def _begun(loader):
    loader.set_epoch(2)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    return loader


def _predictions():
    predictions = evenbatch.Predictions()
    for batch, info in _weighted():
        predictions.add(info, 2 * batch)
    return predictions


def _weighted(**options):
    sampler = evenbatch.DistributedBatchSampler(SIZES, max_total=50, **options)
    return evenbatch.WeightedLoader(DataLoader(range(60), batch_sampler=sampler), "step")


def _stream():
    return evenbatch.Stream(SIZES, measure=int, max_total=50, buffer=25)


def objects():
    data, place = Structures(range(60)), {"num_replicas": 2, "rank": 1, "seed": 4}
    cuts = [types.SimpleNamespace(duration=size / 10) for size in SIZES]
    return {
        "loader": _begun(_weighted()),
        "loader under a count": _begun(_weighted(global_batch_size=12)),
        "stream": _begun(_stream()),
        "loader of a stream": _begun(evenbatch.WeightedLoader(DataLoader(_stream(), None))),
        "info": next(iter(_weighted()))[1],
        "predictions": _predictions(),
        "collator": PackedCollator(8, rows=2),
        "callback": ElasticResume(),
        "cuts": CutSampler(cuts, max_duration=5),
        "fairchem's cap": fairchem.MaxAtomDistributedBatchSampler(data, 50, **place),
        "fairchem's count": fairchem.BalancedBatchSampler(data, batch_size=4, **place),
        "metatrain": metatrain.MaxAtomDistributedBatchSampler(data, 50, 2, 1),
        "metatrain alone": metatrain.MaxAtomBatchSampler(data, 50),
        "GraphNeT's chunks": graphnet.RandomChunkSampler(data),
        "GraphNeT": graphnet.LenMatchBatchSampler(graphnet.RandomChunkSampler(data), 8),
    }


def served(value):
    """What the object does, as plain data."""
    if isinstance(value, evenbatch.WeightedLoader):
        return [(torch.as_tensor(batch).tolist(), *info) for batch, info in value]
    if isinstance(value, evenbatch.BatchInfo):
        return [*value, dict(value.sizes), value.shape]
    if isinstance(value, evenbatch.Predictions):
        return [*map(int, value.gather())]
    if isinstance(value, PackedCollator):
        return value([{"input_ids": [5, 6, 7]}] * 3)["input_ids"].tolist()
    if isinstance(value, CutSampler):  # its own iterator needs lhotse
        return [*evenbatch.DistributedBatchSampler.__iter__(value)]
    return type(value).__name__ if isinstance(value, ElasticResume) else [*itertools.chain(value)]


def path_for(commit):
    return launch.ROOT / f"tests/golden/objects_{commit}.pkl"


if __name__ == "__main__":
    from released_pickles import objects  # so that pickles name this module, and not __main__

    warnings.simplefilter("ignore")
    pickles = {name: pickle.dumps(value) for name, value in objects().items()}
    recorded = {name: (data, served(pickle.loads(data))) for name, data in pickles.items()}
    with path_for(sys.argv[1]).open("xb") as file:
        pickle.dump(recorded, file)
