"""Streams on two real ranks. The argument is a folder for the results."""

import itertools
import json
import os
import random
import sys
import warnings
from pathlib import Path

import stream_corpus
import streams
import torch
import torch.distributed as dist
from streams import numbers, size
from torch.utils.data import DataLoader

from evenbatch import Stream, WeightedLoader

folder = Path(sys.argv[1])
RANK, ITEMS = int(os.environ["RANK"]), streams.samples(900)
OPTIONS = {"measure": size, "max_total": 99, "buffer": 50, "sharded": True, "lookahead": 8}


def loader_of(source, workers=0, **options):
    stream = Stream(source, **OPTIONS | options)
    return WeightedLoader(
        DataLoader(stream, batch_size=None, collate_fn=numbers, num_workers=workers)
    )


def record(loader, count=None):
    return [[batch, info.weight, info.step] for batch, info in itertools.islice(loader, count)]


def failure(run):
    try:
        run()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def warned(run):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        return run(), [str(warning.message) for warning in seen]


def gradients():
    """Of each step under DDP, beside one process's on the same samples."""
    errors = []
    for sharded, unit, across in [
        (True, "samples", False),
        (True, "size", True),
        (False, "size", False),
    ]:
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).double())

        def losses(batch, model, unit=unit):
            inputs = [
                [n / 100] for n, length in batch for _ in range(length if unit == "size" else 1)
            ]
            return model(torch.tensor(inputs).double()).square()

        source = ITEMS[:200] if not sharded else ITEMS[200:270] if RANK else ITEMS[:200]
        stream, step = Stream(source, **OPTIONS | {"sharded": sharded}, accumulation_steps=3), []
        for batch, info in WeightedLoader(stream, across_ranks=across):
            own = losses(batch, model)
            count = torch.tensor(float(len(own)))
            if across:
                dist.all_reduce(count)
            (info.weights[unit] * own.sum() * (2 if across else 1) / count).backward()
            step += [] if info.filler else batch
            if info.ends_step:
                dist.all_gather_object(everyone := [None, None], step)
                weight = model.module.weight
                (whole,) = torch.autograd.grad(
                    losses(everyone[0] + everyone[1], model.module).mean(), weight
                )
                errors.append(float((weight.grad / whole - 1).abs()))
                model.zero_grad()
                step = []
    return errors


def restarts(part):
    """Whether a restart after each batch, and another two batches later, gives the same rest."""

    def fresh():
        return loader_of(streams.Stateful(part), accumulation_steps=2)

    whole, states, same = [], [], []
    for batch, info in (loader := fresh()):
        (
            whole.append([batch, info.weight, info.step]),
            states.append(json.dumps(loader.state_dict())),
        )
    for done, state in enumerate(states, 1):
        (first := fresh()).load_state_dict(json.loads(state))
        some = record(first, 2)
        (second := fresh()).load_state_dict(first.state_dict())
        same.append(some + record(second) == whole[done:])
        same.append(second.dataset.filler_share == loader.dataset.filler_share)
    return same, states


def raising():
    yield from ITEMS[RANK * 300 :][:300]
    if RANK:
        raise OSError("a shard is missing")
    yield from ITEMS[600:]


def dealt_by_the_global_generator():
    return random.sample(ITEMS, len(ITEMS))[RANK::2]


def drawn_by_the_global_generator():
    return random.sample(ITEMS, 100)


def recorded():
    """A whole epoch, and its rest from the golden state."""

    def fresh():
        part = [stream_corpus.sample(n, 60) for n in (range(200, 280) if RANK else range(200))]
        return loader_of(streams.Stateful(part), 2, accumulation_steps=2, algorithm=2)

    whole = record(fresh())
    (again := fresh()).load_state_dict(json.loads(stream_corpus.PARTS.read_text())["state"])
    return whole, record(again)


def guarantees():
    uneven, endless = ITEMS[700:] if RANK else ITEMS[:700], lambda: itertools.cycle(ITEMS[RANK::2])
    found = {"uneven": warned(lambda: record(loader_of(uneven, 2)))}
    found["even"] = warned(lambda: record(loader_of(ITEMS[RANK::2], 2)))
    found["same"] = failure(lambda: record(loader_of(ITEMS)))
    warnings.simplefilter("ignore")
    found |= {"drop": record(loader_of(uneven, remainder="drop"))}
    found |= {"empty": record(loader_of([] if RANK else ITEMS[:50], 2))}
    found |= {"endless": len(record(loader_of(endless), 300)), "gradients": gradients()}
    found["restarts"], states = restarts(ITEMS[:90] if RANK else ITEMS[90:330])
    found |= {"states": states, "recorded": recorded()}
    random.seed(0)
    found["dealt"] = record(loader_of(dealt_by_the_global_generator))
    random.seed(RANK)
    found["drawn"] = record(first := loader_of(drawn_by_the_global_generator))
    record(first, 3)
    random.seed()
    (second := loader_of(drawn_by_the_global_generator)).load_state_dict(first.state_dict())
    found["drawn again"] = record(second)
    found["raising"] = failure(lambda: record(loader_of(raising, 2)))
    found["unanswered"] = failure(lambda: loader_of(ITEMS, sharded=None))
    found["bare"] = failure(lambda: list(loader_of(ITEMS, 1).loader))
    found["different"] = failure(lambda: record(loader_of(ITEMS[RANK::2], sharded=False)))
    dist.barrier()
    return found | {"differing": differing()}


def differing():
    """Ranks that disagree, and a first rank that looks at a batch alone."""
    own = ITEMS[RANK:]  # the two lists differ

    def plain(source, persistent=False, method=None, **options):
        stream = Stream(source, **OPTIONS | {"sharded": False} | options)
        how = {"persistent_workers": persistent, "multiprocessing_context": method}
        return DataLoader(stream, None, collate_fn=numbers, num_workers=1, **how)

    def in_epoch(epoch, **options):
        (loader := loader_of(ITEMS, **options)).set_epoch(epoch)
        return loader

    def after_a_look(loader, batches=1):
        if RANK == 0:
            list(itertools.islice(loader, batches))
        return loader

    def shards(names, **options):
        return loader_of(lambda n: ITEMS[n::4], shards=names, **options)

    loaders = {
        "seed": lambda: loader_of(ITEMS, sharded=False, seed=RANK),
        "cap": lambda: loader_of(ITEMS, sharded=False, max_total=99 + RANK),
        "workers": lambda: loader_of(ITEMS, 1 + RANK, sharded=False),
        "epoch": lambda: in_epoch(RANK, sharded=False),
        "generators": lambda: loader_of(iter(own), sharded=False),
        "lengths": lambda: loader_of(ITEMS[: 700 + 100 * RANK], sharded=False),
        "plain workers": lambda: plain(own),
        "spawned workers": lambda: plain(own, method="spawn"),
        "seed of parts": lambda: loader_of(ITEMS[RANK::2], seed=RANK),
        "epoch of parts": lambda: in_epoch(RANK),
        "order of shards": lambda: shards([RANK, 1 - RANK]),
        "seed of uneven shards": lambda: shards(range(4), seed=RANK, remainder="uneven"),
        "look with persistent workers": lambda: after_a_look(plain(ITEMS, persistent=True)),
    }
    found = {}
    for name, make in loaders.items():
        OPTIONS["buffer"] += 1  # each case is a stream of its own, and begins in agreement
        failure(lambda: record(loader_of(ITEMS[:20], sharded=False, seed=9)))
        dist.barrier()
        found[name] = failure(lambda make=make: list(make()))
        dist.barrier()
    OPTIONS["buffer"] += 1
    part = ITEMS[:600] if RANK else ITEMS[600:]
    found["looks"] = [
        record(after_a_look(loader_of(ITEMS, 1, sharded=False))),
        record(after_a_look(loader_of(part))),
        record(after_a_look(loader_of(part, global_batch_size=30))),
        record(after_a_look(shards(range(4)))),
    ]
    found["caps of parts"] = record(loader_of(part, max_total=99 + 50 * RANK))
    found["long look"] = failure(lambda: record(after_a_look(loader_of(part), 12)))
    return found


if __name__ == "__main__":
    dist.init_process_group("gloo")
    result = guarantees()
    (folder / f"{RANK}.json").write_text(json.dumps(result))
