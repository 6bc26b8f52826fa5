"""`Survey`: the figures of one epoch and of random batches, which `_text` and `_html` show."""

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np

from ..planning import (
    BatchTotals,
    DealtEpoch,
    PlanView,
    Stats,
    StepTotals,
    caps_of,
    lower_bound,
    summarise,
    totals_alone,
)
from ._baseline import random_batches

# About the most that a survey looks at, to stay quick.
_MOST_SAMPLES = 5_000_000
_MOST_BATCHES = 4_000_000


class Survey:
    """Measures one epoch of a plan, and random batches of the same mean size to compare with.

    Of a long epoch it looks only at the first steps, with about `samples` samples. Steps come in
    random order, so those stand for the rest.

    Attributes:
        source: where the sizes come from, if that is known.
        left_out: the indices of the samples that the epoch does not serve.
        ours: the totals of the plan's steps that were looked at, in step order.
        stats: its counts are of the whole epoch, and its shares and maxima of those steps.
    """

    def __init__(
        self, plan: PlanView, epoch: int, samples: int = _MOST_SAMPLES, source: str | None = None
    ) -> None:
        self.source = source
        self.plan = plan
        self.epoch = epoch
        self.left_out = plan.left_out(epoch)
        schedule = plan.epoch(epoch)
        # A `DealtEpoch` knows its batches' totals without visiting samples, so it is far quicker.
        budget = samples * 100 if isinstance(schedule, DealtEpoch) else samples
        self.ours = _first_steps(plan.step_totals(epoch), budget)
        self.stats = self._stats_of_epoch(self.ours, plan.schedule.missing, len(self.left_out))
        self._samples = samples

    @functools.cached_property
    def random(self) -> StepTotals:
        """The totals of the random batches' first steps, to compare with `ours`."""
        return _first_steps(random_batches(self.plan, self.epoch), self._samples)

    @functools.cached_property
    def random_stats(self) -> Stats:
        """The figures of the random batches, to compare with `stats`."""
        stats = self._stats_of_epoch(self.random, empty_places=0, left_out=0)
        if not self.plan.options.shapes:
            return stats
        # Random batches are not padded to the plan's shapes, so count the shapes that they have.
        batches = self.random.batches
        shapes = np.unique(np.vstack([batches.padded, batches.counts]), axis=1).shape[1]
        return dataclasses.replace(stats, shapes=shapes)

    @property
    def caveat(self) -> str:
        """A sentence that says which figures are estimates, or "" if all are exact."""
        steps = self.plan.num_steps
        seen = {"evenbatch": self.ours, "random batches": self.random}
        parts = [
            f"the first {len(totals.turns):,} steps for {name}"
            for name, totals in seen.items()
            if len(totals.turns) < steps
        ]
        return f"Shares and maxima are estimated from {' and '.join(parts)}." if parts else ""

    def _stats_of_epoch(self, seen: StepTotals, empty_places: int, left_out: int) -> Stats:
        """Return the figures of the steps that were `seen`, with the whole epoch's counts.

        Args:
            empty_places: how often a rank has no real batch in a step.
            left_out: the samples that the epoch does not serve.
        """
        plan, problem = self.plan, self.plan.problem
        stats = summarise(problem, [seen], left_out)
        if stats.steps == plan.num_steps:
            return stats
        samples_by_class = plan.epoch(self.epoch).scheduled()
        # A row for each size, and a column for each class. An oversize sample fills one batch.
        alone = totals_alone(problem.samples.sizes, problem.samples.names, problem.options)
        volume_by_size = np.minimum(alone, caps_of(problem)[:, None]) @ samples_by_class
        places = len(seen.batches.counts) * plan.num_steps // stats.steps
        fillers = empty_places if problem.options.remainder == "fill" else 0
        return dataclasses.replace(
            stats,
            steps=plan.num_steps,
            lower_bound=lower_bound(problem, int(samples_by_class.sum()), volume_by_size),
            batches=places - empty_places + fillers,
            fillers=fillers,
        )


def _first_steps(blocks: Iterable[StepTotals], samples: int) -> StepTotals:
    """Join the first blocks of steps, until they hold about this many samples."""
    taken, turns = [], []
    batches = 0
    for block in blocks:
        taken.append(block.batches)
        turns.append(block.turns)
        counts = block.batches.counts
        samples -= int(counts.sum())
        batches += len(counts)
        if samples <= 0 or batches >= _MOST_BATCHES:
            break
    joined = BatchTotals(*(np.concatenate(field, axis=-1) for field in zip(*taken, strict=True)))
    return StepTotals(joined, np.concatenate(turns))
