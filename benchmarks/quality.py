"""Steps, balance, padding and mixing, beside the peers."""

import bisect
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import peers
from common import Ranks, balance, padding, print_table, repeats, sizes_named

from evenbatch import Plan

CAPS = [("mptrj", 512), ("mptrj", 1024), ("qm9", 256), ("coremof", 12_000), ("librispeech", 8000)]
CAPS += [("km3net_orca", 4096), ("mad", 256), ("squad", 384), ("qm9", 64)]
COUNTS = [("mptrj", 4, 8), ("mptrj", 32, 8), ("mptrj", 4, 64), ("coremof", 4, 8)]
RECIPES = [("mptrj", 256, 8, 512), ("mptrj", 64, 8, 444), ("qm9", 64, 8, 64), ("mad", 32, 2, 200)]
RECIPES += [("coremof", 64, 8, 12_000), ("km3net_orca", 128, 4, 2500), ("librispeech", 64, 4, 8000)]
RECIPES += [("squad", 128, 8, 1024), ("squad", 64, 4, 384)]
PADDED = [("km3net_orca", 128), ("km3net_orca", 32), ("squad", 256), ("librispeech", 32)]
PADDED += [("mptrj", 256)]


def available(rows: list[Any], data: Path | None) -> Iterator[Any]:
    for name, *settings in rows:
        if (sizes := sizes_named(name, data)) is not None:
            yield name, sizes, *settings


def by_rank(plan: Plan, ranks: int, epoch: int = 0) -> Ranks:
    return [[batch.tolist() for batch in plan.batches(epoch, rank)] for rank in range(ranks)]


def flat(ranks: Ranks) -> list[Any]:
    return [batch for batches in ranks for batch in batches]


def best_fit_decreasing(sizes: np.ndarray, cap: int) -> int:
    batches, gaps = 0, []
    for size in np.sort(sizes)[::-1].tolist():
        at = bisect.bisect_left(gaps, size)
        batches += at == len(gaps)
        bisect.insort(gaps, (gaps.pop(at) if at < len(gaps) else cap) - size)
    return batches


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
        few = plan.stats().mean_samples < 4
        rows.append(
            [
                f"{name}, {cap:,}",
                plan.stats().lower_bound,
                plan.num_steps,
                len(peers.fairchem(sizes, cap, 8, 0)),
                len(peers.metatrain(sizes, cap, 8, 0)),
                multipack and peers.multipack(multipack, sizes, cap, 8, 0).num_batches(),
                -(-best_fit_decreasing(sizes, cap) // 8) if few else "",
                f"{ours:.2f}",
            ]
        )
    header = ["data, cap", "lower bound", "evenbatch", "fairchem", "metatrain", "multipack"]
    header += ["best-fit decreasing", "our repeats ÷ a shuffle's"]
    print_table("Steps under a cap, 8 ranks", header, rows)

    for _, atoms in available([("qm9",)], data):
        sizes = {"atoms": atoms, "edges": sizes_named("qm9.edges", data)}
        stats = Plan(sizes, max_total={"atoms": 256, "edges": 4000}, num_replicas=8).stats()
        print(
            f"\nqm9, 256 atoms and 4,000 edges: {stats.steps:,} steps, bound {stats.lower_bound:,}"
        )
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


def when_padded(data: Path | None) -> None:
    rows = []
    for name, sizes, count in available(PADDED, data):
        plan = Plan(sizes, batch_size=count, padded=True)
        (first,), (second,) = by_rank(plan, 1, 0), by_rank(plan, 1, 1)
        rivals = [
            peers.cut(np.random.RandomState(0).permutation(len(sizes)), count),
            peers.length_grouped(sizes, count),
            peers.buckets(sizes, count),
            peers.cut(np.argsort(sizes), count),
            first,
        ]
        figures = [batches and padding(batches, sizes) for batches in rivals]
        rows.append([f"{name}, {count}", *figures, f"{repeats(first, second):.2f}"])
    header = ["data, batch", "random", "Hugging Face", "buckets 16 wide", "fully sorted"]
    print_table("Padding with a fixed count", [*header, "evenbatch", "our repeats"], rows)


def with_a_count_under_a_cap(data: Path | None) -> None:
    rows = []
    for name, sizes, count, ranks, cap in available(RECIPES, data):
        plan = Plan(sizes, global_batch_size=count, num_replicas=ranks, max_total=cap)
        uncapped = by_rank(Plan(sizes, global_batch_size=count, num_replicas=ranks), ranks)
        steps = [np.concatenate(step) for step in zip(*uncapped, strict=True)]
        totals = np.array([sizes[step].sum() for step in steps])
        largest = np.array([sizes[step].max() for step in steps])
        excess = plan.batches_per_step().sum() / (-(-totals // (ranks * cap))).sum() - 1
        allowed = totals.sum() / np.maximum(totals, ranks * largest).sum()
        setting = f"{name}, {count} on {ranks} ranks, {cap:,}"
        rows.append([setting, f"{excess:.2%}", plan.stats().balance, float(allowed)])
    header = ["data, count, cap", "batches over the bound", "balance", "the largest samples allow"]
    print_table("A fixed count under a cap", header, rows)


def on_two_lengths(data: Path | None, samples: int = 50_000) -> None:
    rows, random = [], np.random.RandomState(0)
    for name, sizes, count in available(
        [("squad", 32), ("librispeech", 32), ("librispeech", 64)], data
    ):
        pair = {side: random.choice(sizes, samples) for side in ("source", "target")}
        modes = [
            {"batch_size": count},
            {"max_total": dict.fromkeys(pair, int(count * sizes.mean()))},
        ]
        plans = [
            Plan(pair, padded=True, cost="source", algorithm=a, **m) for m in modes for a in (1, 2)
        ]
        rows.append([f"{name}, {count}", *(plan.stats().padding for plan in plans)])
    header = ["data, batch", "count: algorithm 1", "algorithm 2", "cap: algorithm 1", "algorithm 2"]
    print_table(f"Padding on two independent lengths, {samples:,} samples", header, rows)


def on_equal_sizes(count: int = 256, epochs: int = 500) -> None:
    plan = Plan(np.ones(count), max_total=8, num_replicas=4)
    draws = {
        "evenbatch": lambda epoch: flat(by_rank(plan, 4, epoch)),
        "a true shuffle": lambda e: peers.cut(np.random.RandomState(e).permutation(count), 8),
    }
    print(f"\nMeetings of a pair among {count} equal samples, 8 a batch, in {epochs} epochs:")
    for name, draw in draws.items():
        met = np.zeros((count, count))
        for batch in itertools.chain.from_iterable(map(draw, range(epochs))):
            met[np.ix_(batch, batch)] += 1
        met = met[np.triu_indices(count, 1)]
        print(f"  {name}: mean {met.mean():.2f}, variance {met.var():.2f}, least {met.min():.0f}")
