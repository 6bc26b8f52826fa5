"""Steps, balance and mixing, beside the peers."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import peers
from common import Ranks, balance, print_table, repeats, sizes_named

from evenbatch import Plan

CAPS = [("mptrj", 512), ("librispeech", 8000), ("mad", 256), ("squad", 384), ("qm9", 64)]
COUNTS = [("mptrj", 4, 8)]  # data, samples a batch, ranks


def available(rows: list[Any], data: Path | None) -> Iterator[Any]:
    for name, *settings in rows:
        if (sizes := sizes_named(name, data)) is not None:
            yield name, sizes, *settings


def by_rank(plan: Plan, ranks: int, epoch: int = 0) -> Ranks:
    return [[batch.tolist() for batch in plan.batches(epoch, rank)] for rank in range(ranks)]


def flat(ranks: Ranks) -> list[Any]:
    return [batch for batches in ranks for batch in batches]


def repeats_over_chance(plan: Plan, samples: int) -> float:
    """Over what a shuffle into batches of our counts is expected to give: a single one is noisy."""
    epochs = [flat(by_rank(plan, 8, epoch)) for epoch in range(8)]
    counts = np.array([len(batch) for batch in epochs[0]])
    chance = counts @ (counts - 1) / (samples * (samples - 1))
    return float(np.mean([repeats(*pair) for pair in itertools.pairwise(epochs)]) / chance)


def under_a_cap(data: Path | None, multipack: Path | None) -> None:
    rows = []
    for name, sizes, cap in available(CAPS, data):
        plan = Plan(sizes, max_total=cap, num_replicas=8)
        ours = repeats_over_chance(plan, len(sizes))
        rows.append(
            [
                f"{name}, {cap:,}",
                plan.stats().lower_bound,
                plan.num_steps,
                len(peers.fairchem(sizes, cap, 8, 0)),
                len(peers.metatrain(sizes, cap, 8, 0)),
                multipack and peers.multipack(multipack, sizes, cap, 8, 0).num_batches(),
                f"{ours:.2f}",
            ]
        )
    header = ["data, cap", "lower bound", "evenbatch", "fairchem", "metatrain", "multipack"]
    header += ["our repeats ÷ a shuffle's"]
    print_table("Steps under a cap, 8 ranks", header, rows)

    for _, sizes in available([("mptrj",)], data):
        plan = Plan(sizes, max_total=512, num_replicas=8, cost=lambda n: n**2)
        draws = {"evenbatch with cost=n**2": by_rank(plan, 8)}
        draws["without"] = by_rank(Plan(sizes, max_total=512, num_replicas=8), 8)
        for peer in (peers.fairchem, peers.metatrain):
            draws[peer.__name__] = [list(peer(sizes, 512, 8, rank)) for rank in range(8)]
        figures = (f"{name} {balance(ranks, sizes**2):.3f}" for name, ranks in draws.items())
        print("\nBalance of squared sizes on mptrj at 512:", ", ".join(figures))


def with_a_fixed_count(data: Path | None) -> None:
    rows = []
    for name, sizes, count, ranks in available(COUNTS, data):
        ours = by_rank(Plan(sizes, global_batch_size=count * ranks, num_replicas=ranks), ranks)
        # Which samples a step happens to draw moves the figure more than the split does.
        steps = [np.concatenate(step) for step in zip(*ours, strict=True)]
        split = [[step[p] for p in peers.fairchem_split(sizes[step], ranks)] for step in steps]
        random = [np.array_split(np.random.RandomState(0).permutation(s), ranks) for s in steps]
        figures = [balance(list(zip(*r, strict=True)), sizes) for r in (random, split)]
        figures.append(balance(ours, sizes))
        for window in (1, 64):
            plan = Plan(sizes, batch_size=count, window=window, num_replicas=ranks)
            figures.append(balance(by_rank(plan, ranks), sizes))
        rows.append([f"{name}, {count} × {ranks}", *(f"{figure:.4f}" for figure in figures)])
    header = ["data, samples × ranks", "random", "fairchem", "`global_batch_size`"]
    header += ["`batch_size`", "`batch_size`, `window=64`"]
    print_table("Balance with a fixed count, on the same random steps", header, rows)
