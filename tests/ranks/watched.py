"""Watch runs with known delays. Usage: watched.py FOLDER real|counted SCENARIO...

With "real", delays are slept. With "counted", they only move a clock of our own, which also moves
when a rank would have waited for another. That is quick, and the same on a busy machine.
"""

import contextlib
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from evenbatch import DistributedBatchSampler, Watch, WeightedLoader
from evenbatch.watching._clock import Clock

dist.init_process_group("gloo")
RANK, RANKS, IS_REAL = dist.get_rank(), dist.get_world_size(), sys.argv[2] == "real"
HIDDEN = dist.new_group()  # which carries the counted clock
SIZES = np.clip(np.random.default_rng(0).lognormal(3, 0.8, 160 * RANKS), 2, 100).astype(int)
EDGES = SIZES * np.random.default_rng(1).integers(2, 60, len(SIZES))
random = np.random.default_rng(10 + RANK)
counted = [0.0]
now = time.perf_counter if IS_REAL else lambda: counted[0]
Clock.mark = staticmethod(now)


def delay(seconds):
    if IS_REAL:
        time.sleep(seconds)
    counted[0] += seconds


def over_ranks(value):
    values = [None] * RANKS
    dist.all_gather_object(values, value, HIDDEN)
    return values


def meet():
    if not IS_REAL:
        counted[0] = max(over_ranks(counted[0]))


def averaged(_, bucket):
    torch.autograd.Variable._execution_engine.queue_callback(meet)  # where DDP waits
    return allreduce_hook(None, bucket)


class Model(torch.nn.Module):
    def __init__(self, forces, talks):
        super().__init__()
        self.first, self.second = torch.nn.Linear(3, 4), torch.nn.Linear(4, 1)
        self.other = torch.nn.Linear(3, 4)
        self.forces, self.talks, self.spent = forces, talks, 0.0

    def spend(self, seconds):
        start = now()
        delay(seconds)
        self.spent += now() - start

    def forward(self, seconds, takes_other):
        positions = torch.ones(2, 3, requires_grad=True)
        hidden = (self.other if takes_other else self.first)(positions).tanh()
        energy = self.second(hidden).sum()
        if self.forces:
            (forces,) = torch.autograd.grad(energy, positions, create_graph=True)
            energy = energy + forces.sum()
        self.spend(0.4 * seconds)
        if self.talks:
            dist.barrier()
        hidden.register_hook(lambda _: self.spend(0.6 * seconds))
        return {"energy": energy}


class TwoWrappers(torch.nn.Module):
    """An encoder and a head, each in a DDP wrapper of its own."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.head = wrapped(encoder), wrapped(torch.nn.Linear(1, 1))

    def forward(self, *inputs):
        return {"energy": self.head(self.encoder(*inputs)["energy"][None]).sum()}


def wrapped(module):
    model = DistributedDataParallel(module, find_unused_parameters=True)
    model.register_comm_hook(None, averaged)
    return model


def linear(batch):
    return 0.002 + 2e-4 * SIZES[batch].sum()


def quadratic(batch):
    return 0.002 + 5e-6 * (SIZES[batch] ** 2).sum()


def in_edges(batch):
    return 0.002 + 5e-6 * EDGES[batch].sum()


def padded(batch):
    return 0.002 + 1e-4 * len(batch) * SIZES[batch].max()


def even(_):
    return 0.02


def stock():
    return DataLoader(range(len(SIZES)), 4, sampler=DistributedSampler(SIZES), collate_fn=list)


def ours(sizes=SIZES, **options):
    sampler = DistributedBatchSampler(sizes, **options)
    return WeightedLoader(DataLoader(range(len(SIZES)), batch_sampler=sampler, collate_fn=list))


def loading(loader, seconds):
    for item in loader:
        delay(seconds)
        yield item


def run(seconds_of=linear, loader=stock, sizes=lambda batch: SIZES[batch], **how):
    """Train for an epoch, and return the report, the true waiting and the time."""
    inner = Model(how.get("forces"), how.get("talks"))
    model = inner if how.get("by_hand") else how.get("wrap", wrapped)(inner)
    optimiser, loader = torch.optim.SGD(model.parameters(), 1e-3), loader()
    is_ours = isinstance(loader, WeightedLoader)
    if "load" in how:
        loader = loading(loader, how["load"] * (RANK == 1))
    watched = getattr(model, how["watches"]) if "watches" in how else model
    watch = Watch(watched, loader, sizes=None if is_ours else sizes)
    spent, start = [], now()
    for number, item in enumerate(watch, 1):
        if number <= how.get("skips", 0):
            continue
        batch = item[0] if is_ours else item
        ends_step = item[1].ends_step if is_ours else number % how.get("accumulate", 1) == 0
        seconds = seconds_of(batch) * random.lognormal(0, how.get("noise", 0.01))
        seconds *= how.get("slow", 1) if RANK == 1 else 1
        seconds += 0.15 * (len(spent) < how.get("warming", 0)) * (RANK == 0)
        syncs = ends_step or how.get("always_syncs") or model is inner
        with contextlib.nullcontext() if syncs else model.no_sync():
            loss = model(seconds, how.get("branches") and RANK == 1 and number % 3 == 0)["energy"]
            if how.get("loss_talks"):
                dist.all_reduce(torch.ones(1))
                meet()
            loss.backward()
        if ends_step or how.get("always_syncs"):
            spent.append(inner.spent)
            inner.spent = 0.0
        if ends_step:
            if model is inner:
                dist.barrier()
                meet()
            optimiser.step()
            optimiser.zero_grad()
    wall = now() - start
    table = np.transpose(over_ranks(spent))[max(how.get("warming", 0), 2) :]
    return watch.report(), 1 - table.mean(axis=1).sum() / table.max(axis=1).sum(), wall


def facts(report, truth, _):
    names = ("waiting", "loading", "cause", "slow_ranks", "noise", "gain", "predicted_waiting")
    found = {name: getattr(report, name) for name in (*names, "options")}
    return found | {
        "truth": truth,
        "text": str(report),
        "cost": report.cost and report.cost.seconds,
    }


def twice(seconds_of, columns, loader=stock):
    """Run again as the first run's report says."""

    def sizes(batch):
        return (
            {n: c[batch] for n, c in columns.items()} if isinstance(columns, dict) else SIZES[batch]
        )

    first = run(seconds_of, loader, sizes)
    report = first[0]
    second = run(seconds_of, lambda: ours(columns, cost=report.cost, **report.options))
    return facts(*first) | {"second": facts(*second), "gained": first[2] / second[2] - 1}


BOTH = {"atoms": SIZES, "edges": EDGES}
SCENARIOS = {
    "uneven": lambda: run(),
    "no sizes": lambda: run(sizes=None),
    "accumulation": lambda: run(accumulate=2),
    "accumulation that always synchronises": lambda: run(
        accumulate=2, always_syncs=True, watches="module"
    ),
    "averaged by hand": lambda: run(accumulate=2, by_hand=True),
    "a count under a cap": lambda: run(
        quadratic, lambda: ours(global_batch_size=6 * RANKS, max_total=160)
    ),
    "a rank that takes another branch": lambda: run(branches=True),
    "a skipped first batch": lambda: run(skips=1),
    "a skipped first batch without sizes": lambda: run(skips=1, sizes=None),
    "a skipped first batch and a slow rank": lambda: run(skips=1, slow=3),
    "two wrappers and a skipped first batch": lambda: run(wrap=TwoWrappers, skips=1),
    "the first of two wrappers": lambda: run(wrap=TwoWrappers, watches="encoder"),
    "the last of two wrappers": lambda: run(wrap=TwoWrappers, watches="head"),
    "forces": lambda: run(forces=True),
    "warming up": lambda: run(even, warming=5),
    "a loss that waits": lambda: run(loss_talks=True),
    "a forward pass that waits": lambda: run(talks=True),
    "a slow rank": lambda: run(even, slow=1.6),
    "a slow rank without sizes": lambda: run(even, sizes=None, slow=1.6),
    "a slow rank among uneven batches": lambda: run(slow=3),
    "a slow loader": lambda: run(even, load=0.02),
    "healthy": lambda: run(loader=lambda: ours(max_total=120)),
    "noise": lambda: run(even, noise=0.25),
    "the wrong size": lambda: run(in_edges, sizes=lambda batch: np.array(batch) % 7),
}
TWICE = {
    "quadratic": lambda: twice(quadratic, SIZES),
    "quadratic under a cap": lambda: twice(quadratic, SIZES, lambda: ours(max_total=120)),
    "edges": lambda: twice(in_edges, BOTH),
    "edges under a cap": lambda: twice(
        in_edges, BOTH, lambda: ours(BOTH, max_total={"atoms": 120})
    ),
    "padded": lambda: twice(padded, SIZES),
}

results = {}
for name in sys.argv[3:] or [*SCENARIOS, *TWICE]:
    results[name] = TWICE[name]() if name in TWICE else facts(*SCENARIOS[name]())
Path(sys.argv[1], f"{RANK}.json").write_text(json.dumps(results))
dist.destroy_process_group()
