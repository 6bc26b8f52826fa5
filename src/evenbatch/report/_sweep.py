"""What other caps and rank counts would give, and how well batches mix."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import numpy as np

from ..planning import PLAIN, Cost, Grouping, PlanView, Problem, Stats, derive, owners_of, permuted
from ..support import PlanError
from ._baseline import drawn_samples
from ._survey import Survey

_FACTORS, _RANKS = (0.25, 0.5, 1, 2, 4), (1, 8, 64, 512)
_SUBSET, _MANY_CLASSES, _MIXING_SAMPLES = 150_000, 20_000, 2_000_000


class Sweep(NamedTuple):
    """`cells[setting][ranks]` is the stats, or why there is no plan."""

    cells: dict[str, dict[int, Stats | str]]
    note: str


def sweep(plan: PlanView, epoch: int) -> Sweep:
    problem, options = plan.problem, plan.options
    samples = int(plan.epoch(epoch).scheduled().sum())
    # These lay out every sample in each plan, which would take too long twenty times over.
    slow = options.in_memory or problem.draws or len(problem.counts) > _MANY_CLASSES
    slow = slow or len(options.max_total or ()) > 1 or problem.grouping.groups is not None
    small = smaller(plan, epoch, _SUBSET) if slow and samples > _SUBSET else plan
    scale = samples / len(small.samples) if small is not plan else 1
    cells: dict[str, dict[int, Stats | str]] = {}
    for factor in _FACTORS:
        caps = {name: max(int(cap * factor), 1) for name, cap in (options.max_total or {}).items()}
        floors = {name: int(floor * factor) for name, floor in (options.min_total or {}).items()}
        counts = {
            mode: max(int(count * factor), 1)
            for mode in ("batch_size", "global_batch_size", "max_samples")
            if (count := getattr(options, mode)) and not (options.cuts_steps and "global" in mode)
        }
        changes: Any = {"max_total": caps or None, "min_total": floors or None, **counts}
        label = ", ".join(
            f"{n:,}" + f" {name}" * (name != PLAIN) for name, n in (caps | counts).items()
        )
        cells[label] = {}
        for ranks in sorted({*_RANKS, options.num_replicas}):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    changed = dataclasses.replace(small.options, **changes)
                    other = small.with_options(changed.with_ranks(ranks))
                stats = Survey(other, 0, samples=50_000).stats
                cells[label][ranks] = dataclasses.replace(stats, steps=round(stats.steps * scale))
            except PlanError as error:
                cells[label][ranks] = str(error)
    note = (
        f"Predicted from {len(small.samples):,} random samples, without chunks. That "
        "overstates steps and understates fill where the subset makes only a few steps."
    )
    return Sweep(cells, note * (small is not plan))


def mixing(plan: PlanView, epoch: int) -> tuple[float, float, str]:
    """Our repeats between this epoch and the next, those of a true shuffle, and a note."""
    large = len(plan.samples) > _MIXING_SAMPLES
    note = f"Predicted from {_SUBSET:,} random samples, without chunks." * large
    plan = smaller(plan, epoch, _SUBSET) if large else plan
    first, second = (plan.epoch(e).batches(0, plan.num_steps, None) for e in (epoch, epoch + 1))
    later = np.full(len(plan.samples), -1)
    later[second.members] = owners_of(second.counts)
    found = later[first.members]
    pairs = (owners_of(first.counts) * len(second.counts) + found)[found >= 0]
    again, before = np.unique(pairs, return_counts=True)[1], first.counts
    shared = max(int(before @ (before - 1)), 1)
    everyone = max(len(first.members) * (len(first.members) - 1), 1)
    return int(again @ (again - 1)) / shared, int(before @ (before - 1)) / everyone, note


def smaller(plan: PlanView, epoch: int, count: int) -> PlanView:
    """A plan of some of the epoch's samples, without chunks or draws."""
    problem = plan.problem
    pool = drawn_samples(plan, epoch)
    total = len(problem.samples) if pool is None else len(pool)
    chosen = permuted(np.arange(min(count, total)), total, derive("report"))
    samples = problem.samples.subset(np.sort(chosen if pool is None else pool[chosen]))
    plain: Any = dict.fromkeys(
        ("num_samples", "one_source_per_batch", "in_memory", "loader_workers", "short_batches")
    )
    plain |= {"min_total": None, "min_samples": None}
    remainder = "fill" if problem.options.cuts_steps or problem.options.has_widths else "uneven"
    options = dataclasses.replace(problem.options, **plain, remainder=remainder)
    return PlanView(Problem(samples, options, Cost(problem.cost), Grouping(), (0,)))
