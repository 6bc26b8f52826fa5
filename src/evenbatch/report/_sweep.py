"""Figures for the page that need further plans or epochs.

`sweep` says what other caps and numbers of ranks would give, and `mixing` how much one epoch's
batches differ from the next's. Both use a random subset where all samples would take too long.
"""

import dataclasses
import warnings
from typing import Any, NamedTuple

import numpy as np

from ..planning import (
    PLAIN,
    Cost,
    Grouping,
    Options,
    PlanView,
    Problem,
    Stats,
    derive,
    owners_of,
    permuted,
)
from ..support import PlanError
from ._baseline import drawn_samples
from ._survey import Survey

_FACTORS = (0.25, 0.5, 1, 2, 4)  # by which the plan's caps or batch size are multiplied
_RANKS = (1, 8, 64, 512)
_SUBSET = 150_000  # samples
_SURVEYED = 50_000  # samples that are looked at in each plan of the sweep
_MANY_CLASSES = 20_000  # distinct sizes, above which planning is slow
_MIXING_SAMPLES = 2_000_000  # above which `mixing` uses a subset


class Sweep(NamedTuple):
    """The table of other settings.

    Attributes:
        cells: `cells[setting][ranks]` is that plan's figures, or the message that refused it.
        note: says that only a subset was planned, or is empty.
    """

    cells: dict[str, dict[int, Stats | str]]
    note: str


def sweep(plan: PlanView, epoch: int) -> Sweep:
    """Plan again with smaller and larger batches on several numbers of ranks."""
    samples = int(plan.epoch(epoch).scheduled().sum())
    tried, step_scale, note = plan, 1.0, ""
    if _is_slow_to_plan(plan) and samples > _SUBSET:
        tried = _plan_of_subset(plan, epoch)
        step_scale = samples / len(tried.samples)
        note = (
            f"Predicted from {len(tried.samples):,} random samples, without chunks. That "
            "overstates steps and understates fill where the subset makes only a few steps."
        )
    rank_counts = sorted({*_RANKS, plan.options.num_replicas})
    cells = {}
    for factor in _FACTORS:
        label, changes = _scaled_limits(plan.options, factor)
        cells[label] = {
            ranks: _stats_or_refusal(tried, changes, ranks, step_scale) for ranks in rank_counts
        }
    return Sweep(cells, note)


def _is_slow_to_plan(plan: PlanView) -> bool:
    """Return whether planning goes sample by sample, which is too slow to do twenty times over."""
    problem, options = plan.problem, plan.options
    return bool(
        options.in_memory
        or problem.draws
        or len(problem.counts) > _MANY_CLASSES
        or len(options.max_total or ()) > 1
        or problem.grouping.groups is not None
    )


def _scaled_limits(options: Options, factor: float) -> tuple[str, dict[str, Any]]:
    """Multiply a plan's limits on a batch by `factor`. Return a label, and the changed options."""
    caps = {name: max(int(cap * factor), 1) for name, cap in (options.max_total or {}).items()}
    floors = {name: int(floor * factor) for name, floor in (options.min_total or {}).items()}
    counts = {}
    for name in ("batch_size", "global_batch_size", "max_samples"):
        if name == "global_batch_size" and options.cuts_steps:
            continue  # the cap limits a batch then, and this only a step
        if count := getattr(options, name):
            counts[name] = max(int(count * factor), 1)
    label = ", ".join(
        f"{limit:,}" if name == PLAIN else f"{limit:,} {name}"
        for name, limit in {**caps, **counts}.items()
    )
    return label, {"max_total": caps or None, "min_total": floors or None, **counts}


def _stats_or_refusal(
    plan: PlanView, changes: dict[str, Any], ranks: int, step_scale: float
) -> Stats | str:
    """Return the figures of the plan with changed options, or the message that refuses those.

    Args:
        step_scale: turns the steps of a subset into those of all samples.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            options = dataclasses.replace(plan.options, **changes)
            changed = plan.with_options(options.with_ranks(ranks))
        stats = Survey(changed, 0, samples=_SURVEYED).stats
    except PlanError as error:
        return str(error)
    return dataclasses.replace(stats, steps=round(stats.steps * step_scale))


class Mixing(NamedTuple):
    """The share of pairs in one batch that are in one batch again in the next epoch.

    Attributes:
        ours: under the plan.
        shuffle: under a true shuffle into batches of the same lengths.
        note: says that only a subset was planned, or is empty.
    """

    ours: float
    shuffle: float
    note: str


def mixing(plan: PlanView, epoch: int) -> Mixing:
    """Measure how often samples that share a batch in this epoch do so in the next one too."""
    note = ""
    if len(plan.samples) > _MIXING_SAMPLES:
        plan = _plan_of_subset(plan, epoch)
        note = f"Predicted from {_SUBSET:,} random samples, without chunks."
    first, second = (plan.epoch(e).batches(0, plan.num_steps, None) for e in (epoch, epoch + 1))
    second_batch_of = np.full(len(plan.samples), -1)  # -1 for a sample that is in none
    second_batch_of[second.members] = owners_of(second.counts)
    second_batches = second_batch_of[first.members]
    # One number for each sample's two batches. Samples with the same number meet in both epochs.
    both_batches = owners_of(first.counts) * len(second.counts) + second_batches
    _, group_sizes = np.unique(both_batches[second_batches >= 0], return_counts=True)
    # A group of n samples has n × (n − 1) ordered pairs.
    pairs_in_both = int(group_sizes @ (group_sizes - 1))
    pairs_in_first = int(first.counts @ (first.counts - 1))
    all_pairs = len(first.members) * (len(first.members) - 1)
    return Mixing(pairs_in_both / max(pairs_in_first, 1), pairs_in_first / max(all_pairs, 1), note)


def _plan_of_subset(plan: PlanView, epoch: int) -> PlanView:
    """Return a plan of a random subset of the epoch's samples, without chunks or draws."""
    problem = plan.problem
    pool = drawn_samples(plan, epoch)
    total = len(problem.samples) if pool is None else len(pool)
    chosen = permuted(np.arange(min(_SUBSET, total)), total, derive("report"))
    samples = problem.samples.subset(np.sort(chosen if pool is None else pool[chosen]))
    remainder = "fill" if problem.options.cuts_steps or problem.options.has_widths else "uneven"
    # These options are about the whole dataset, or might leave a subset without any plan.
    unset: Any = dict.fromkeys(
        (
            "num_samples",
            "one_source_per_batch",
            "in_memory",
            "loader_workers",
            "short_batches",
            "min_total",
            "min_samples",
        )
    )
    options = dataclasses.replace(problem.options, **unset, remainder=remainder)
    return PlanView(Problem(samples, options, Cost(problem.cost), Grouping(), (0,)))
