"""What an epoch looks like beside random batches, from as much of it as is quick to look at."""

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

_SAMPLES, _BATCHES = 5_000_000, 4_000_000


class Survey:
    """Steps come in random order, so the first ones stand for the rest.

    Attributes:
        source: where the sizes come from, if that is known.
        ours, random: the steps that were looked at, in step order.
        stats, random_stats: counts are of the whole epoch; shares and maxima of those batches.
    """

    def __init__(
        self, plan: PlanView, epoch: int, samples: int = _SAMPLES, source: str | None = None
    ) -> None:
        self.source = source
        self.plan, self.epoch, self.left_out = plan, epoch, plan.left_out(epoch)
        laid_out = plan.epoch(epoch)
        # A layout can be measured without looking at a single sample.
        budget = samples * 100 if isinstance(laid_out, DealtEpoch) else samples
        self.ours = _first_steps(plan.step_totals(epoch), budget)
        self.stats = self._stats_of_epoch(self.ours, plan.schedule.missing, len(self.left_out))
        self._samples = samples

    @functools.cached_property
    def random(self) -> StepTotals:
        return _first_steps(random_batches(self.plan, self.epoch), self._samples)

    @functools.cached_property
    def random_stats(self) -> Stats:
        stats, padded = self._stats_of_epoch(self.random, 0, 0), self.random.batches.padded
        if not self.plan.options.shapes:
            return stats
        # Random batches are not padded to the plan's shapes.
        shapes = np.unique(np.vstack([padded, self.random.batches.counts]), axis=1).shape[1]
        return dataclasses.replace(stats, shapes=shapes)

    @property
    def caveat(self) -> str:
        """Which figures are estimates, if any."""
        steps = self.plan.num_steps
        seen = {"evenbatch": self.ours, "random batches": self.random}
        parts = [
            f"the first {len(held.turns):,} steps for {name}"
            for name, held in seen.items()
            if len(held.turns) < steps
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
    taken, turns, batches = [], [], 0
    for block in blocks:
        taken.append(block.batches)
        turns.append(block.turns)
        counts = block.batches.counts
        samples, batches = samples - int(counts.sum()), batches + len(counts)
        if samples <= 0 or batches >= _BATCHES:
            break
    joined = BatchTotals(*(np.concatenate(field, axis=-1) for field in zip(*taken, strict=True)))
    return StepTotals(joined, np.concatenate(turns))
