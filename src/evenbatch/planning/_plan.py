"""`Plan`, the public class of the planner.

It checks the user's arguments into a `Problem`, and answers every question through a `PlanView`.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._migrations import plan_pickles
from ..support import PlanError, count_of
from . import _pickling, _saving
from ._loss_weights import loss_weights
from ._stats import Stats
from ._view import Origin, PlanView
from .inputs import (
    Chunks,
    Cost,
    Problem,
    Samples,
    Shape,
    as_cost,
    check_cost,
    check_grouping,
    check_options,
    names_of,
    whole,
)


class _HeaviestBatch(NamedTuple):
    """A batch's total, and its place among all ranks' batches in steps `start` to `stop`."""

    total: int
    start: int
    stop: int
    place: int


class Plan:
    """Which samples go into which batch, on which rank, in every epoch.

    A plan is a pure function of its arguments, so every rank can make its own, and all agree.
    Making one costs about one counting sort of the sizes.

    >>> plan = Plan([9, 1, 9, 1, 9, 1], max_total=10, num_replicas=2)
    >>> plan.num_steps
    2
    >>> sorted(int(i) for rank in (0, 1) for batch in plan.batches(rank=rank) for i in batch)
    [0, 1, 2, 3, 4, 5]

    Give one of `max_total`, `batch_size` and `global_batch_size`. Or give `global_batch_size` and
    `max_total`: the steps are those of the count alone, each cut into as few batches as fit.

    Args:
        sizes: a non-negative whole number for each sample, or a mapping of such arrays by name.
        max_total: batches are as full as can be under this total; a mapping caps several sizes.
        batch_size: batches have this many samples, chosen so that a step's ranks cost the same.
        global_batch_size: steps have this many samples, split between the batches by cost.
        min_total: a floor on a batch's total, beside `max_total`.
        max_samples: a cap on a batch's count, beside `max_total`.
        min_samples: a floor on a batch's count, as batch normalisation needs.
        padded: a batch's total is `count × longest`, so samples of like length go together.
        padded_per: the size that counts a sample's padded entries, such as its atoms or its rows.
            A batch's total of that size is their sum. Its total of any other size, and its cost,
            are that sum × the largest. It implies `padded`.
        batch_overhead: with `padded_per`, where steps are cut: what a batch costs beyond its
            samples, counted in samples of mean cost. A step then takes more batches than it needs,
            where those pad so much less that it pays.
        pad_to_multiple_of: with `padded`, lengths count as rounded up to this.
        extra_padding: with `padded`, the share of padding that may be spent on changing batches
            between epochs, where lengths tie too seldom. By default 0.03 under a cap, else 0.
        shapes: for compiled models. With `padded`: how many shapes to choose, or their widths.
            Without: 1, for one budget of each size and of samples, with room for padding graphs.
        rows: a batch is this many rows, each under `max_total`, listed row by row.
        cost: what ranks are balanced on: an array, the name of a size, or an element-wise
            function of int64 sizes (of a dict of them, if `sizes` is a mapping); or a
            `LearntCost`, or the path of one that ends in ".json". By default the size; with
            several, the sum of their shares of their caps.
        window: with a fixed count, how many steps' samples may be regrouped together. By
            default 1, so that each step is a uniformly random draw; with `padded`, very many.
            With `padded_per` and `max_total` alone, 1 fills each step at random up to the cap on
            the entries, and sorts only inside it.
        accumulation_steps: batches for each rank in one optimiser step.
        chunks: samples lie in files, and batches keep to those that a loader worker holds.
        groups: a label for each sample. A step, fillers included, holds only one label.
        weights: draw samples in proportion to these: one for each sample, or each of `sources`.
        sources: the number of samples in each of the consecutive datasets of a mixture.
        num_samples: draws in an epoch, which walk through the samples from epoch to epoch. By
            default, as many as there are samples of positive weight.
        one_source_per_batch: each step, and so each batch, comes from a single source.
        oversize: a sample above a cap is an "error", goes "alone", or is left out ("skip").
            `{"atoms": "skip"}` skips only those above that cap, and the others go alone.
        remainder: if the ranks cannot get equal shares: "fill" (the default) adds filler
            batches of loss weight 0, "drop" leaves samples out, "uneven" lets ranks differ in
            length, and "error" refuses.
        drop_last: torch's spelling of `remainder="drop"`.
        num_replicas: the number of data-parallel ranks.
        seed: the same on every rank.
        shuffle: if False, every epoch has the batches of epoch 0. They are not in dataset order.
        algorithm: the version of the planner. By default the newest, and a loaded state brings
            its own. A released version never changes a batch.

    Raises:
        PlanError: if the sizes or options are invalid, or no plan meets them.
    """

    def __init__(
        self,
        sizes: ArrayLike | Mapping[str, ArrayLike],
        *,
        max_total: int | Mapping[str, int] | None = None,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        min_total: int | Mapping[str, int] | None = None,
        max_samples: int | None = None,
        min_samples: int | None = None,
        padded: bool = False,
        padded_per: str | None = None,
        batch_overhead: float | None = None,
        pad_to_multiple_of: int | None = None,
        extra_padding: float | None = None,
        shapes: int | Sequence[int] | None = None,
        rows: int | None = None,
        cost: ArrayLike | str | os.PathLike[str] | Callable[[Any], ArrayLike] | None = None,
        window: int | None = None,
        accumulation_steps: int = 1,
        chunks: Chunks | None = None,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        sources: ArrayLike | None = None,
        num_samples: int | None = None,
        one_source_per_batch: bool = False,
        oversize: Literal["error", "alone", "skip"] | Mapping[str, str] = "error",
        remainder: Literal["fill", "drop", "uneven", "error"] | None = None,
        drop_last: bool = False,
        num_replicas: int = 1,
        seed: int = 0,
        shuffle: bool = True,
        algorithm: int | None = None,
    ) -> None:
        arguments = {
            "max_total": max_total,
            "batch_size": batch_size,
            "global_batch_size": global_batch_size,
            "min_total": min_total,
            "max_samples": max_samples,
            "min_samples": min_samples,
            "padded": padded,
            "padded_per": padded_per,
            "batch_overhead": batch_overhead,
            "pad_to_multiple_of": pad_to_multiple_of,
            "extra_padding": extra_padding,
            "shapes": shapes,
            "rows": rows,
            "window": window,
            "accumulation_steps": accumulation_steps,
            "chunks": chunks,
            "num_samples": num_samples,
            "one_source_per_batch": one_source_per_batch,
            "oversize": oversize,
            "remainder": remainder,
            "drop_last": drop_last,
            "num_replicas": num_replicas,
            "seed": seed,
            "shuffle": shuffle,
            "algorithm": algorithm,
        }
        names = names_of(sizes)
        if not (chunks is None or isinstance(chunks, Chunks)):
            raise PlanError(f"chunks must be an evenbatch.Chunks, not {chunks!r:.60}.")
        options = check_options(names, arguments)
        cost = as_cost(cost)
        check_cost(cost, names, options)
        cost_is_array = not (cost is None or isinstance(cost, str) or callable(cost))
        samples = Samples.of(sizes, cost if cost_is_array else None, options.padded_per)
        grouping = check_grouping(len(samples), options, chunks, sources, weights, groups)
        # `Samples` has sorted equal samples into classes, and keeps a cost array by class.
        class_cost = cost if samples.cost is None else Cost(samples.cost)
        origin: Origin = "default" if algorithm is None else "named"
        self._view = PlanView(Problem(samples, options, class_cost, grouping), origin=origin)
        self._view.warn_of_fillers()

    @property
    def algorithm(self) -> int:
        """The version of the planner that makes these batches."""
        return self._view.options.algorithm

    @property
    def num_steps(self) -> int:
        """Optimiser steps in an epoch: the same in every epoch and on every rank."""
        return self._view.num_steps

    @property
    def fingerprint(self) -> str:
        """A digest of the sizes, cost, options and algorithm. Equal digests mean equal plans."""
        return self._view.fingerprint

    @property
    def shapes(self) -> list[Shape]:
        """Every shape that a batch can have, to compile for before step 1. Empty without `shapes`.

        Padded, a shape is `(rows, width)`. Otherwise it is a dict of each size's padded total, and
        of the padded count as "samples".
        """
        shapes = self._view.problem.shapes
        return shapes.listed() if shapes else []

    def shape_of(self, sizes: ArrayLike | Mapping[str, ArrayLike]) -> Shape:
        """Return the shape of the batch whose samples have these sizes, for a collate function.

        >>> plan = Plan([3, 4, 9, 10], max_total=20, padded=True, shapes=[4, 10])
        >>> plan.shapes, plan.shape_of([3])
        ([(5, 4), (2, 10)], (5, 4))
        """
        if (shapes := self._view.problem.shapes) is None:
            raise PlanError(
                "This plan has no fixed shapes. Make it with shapes=, such as shapes=1."
            )
        return shapes.of(sizes)

    def batches(
        self, epoch: int = 0, rank: int = 0, start_step: int = 0
    ) -> Iterator[NDArray[np.int64]]:
        """Yield one rank's batches, as arrays of indices. Starting at any step costs the same."""
        start = whole("start_step", start_step, 0, self.num_steps)
        if start:
            self._view.warn_if_algorithm_matters(epoch)
        return self._view.batches(epoch, rank, start)

    def batches_per_step(self, epoch: int = 0) -> NDArray[np.int64]:
        """Return how many batches every rank has in each step.

        That is `accumulation_steps`, unless `global_batch_size` and `max_total` are both given.

        >>> Plan([6, 6, 6, 6], global_batch_size=4, max_total=12).batches_per_step().tolist()
        [2]
        """
        return self._view.turns(whole("epoch", epoch, 0), 0, self.num_steps).copy()

    def loss_weights(
        self,
        epoch: int = 0,
        rank: int = 0,
        unit: str = "samples",
        over: Literal["epoch", "step"] = "epoch",
        *,
        across_ranks: bool = False,
    ) -> NDArray[np.float64]:
        """Return the factor for each batch's mean loss: `ranks × n / N`, and 0 for a filler.

        `n` is the batch's count of `unit`: "samples", "size" or the name of a size. With
        `over="epoch"`, `N` is the mean step's count, so that every sample weighs the same. With
        `over="step"` it is this step's, which gives the gradient of one process on the whole
        step. Under accumulation, sum the weighted losses and do not divide them again.

        Pass `across_ranks=True` if the loss is already a mean over all ranks' batches, as MACE's
        and NequIP's are. `ranks × n` is then replaced by the count in all of those batches.

        >>> plan = Plan([9, 3, 3, 3], max_total=9, num_replicas=2)
        >>> sorted(float(plan.loss_weights(rank=rank)[0]) for rank in (0, 1))
        [0.5, 1.5]
        """
        return loss_weights(self._view, epoch, rank, unit, over, across_ranks)

    def left_out(self, epoch: int = 0) -> NDArray[np.int64]:
        """Return the ascending indices of the samples that `oversize` or `remainder` leaves out."""
        return self._view.left_out(epoch)

    def stats(self, epoch: int = 0) -> Stats:
        """Return fill, balance, padding and more, for this epoch over all ranks."""
        return self._view.stats(epoch)

    def heaviest_batches(self, epoch: int = 0) -> dict[str, NDArray[np.int64]]:
        """Return the epoch's heaviest batches: by each size's name, and by count as "samples".

        Run these before the first step, to meet an out-of-memory error then and not hours later.
        """
        problem = self._view.problem
        laid_out = self._view.epoch(epoch)
        names = (*problem.samples.names, "samples")
        heaviest = dict.fromkeys(names, _HeaviestBatch(total=-1, start=0, stop=0, place=0))
        # Go through all ranks' totals, some steps at a time. Only the heaviest are then fetched.
        for start, stop in self._view.step_runs(laid_out, rank=None):
            run = laid_out.totals_of(start, stop, None)
            # The padded totals if the plan is padded, and else the sums.
            size_totals = problem.options.total.pick(run.totals, run.padded)
            for name, totals in zip(names, (*size_totals, run.counts), strict=True):
                place = int(np.where(run.counts, totals, -1).argmax())  # never an empty batch
                if totals[place] > heaviest[name].total:
                    heaviest[name] = _HeaviestBatch(int(totals[place]), start, stop, place)
        return {
            name: laid_out.batches(start, stop, None).take(np.array([place])).members
            for name, (_, start, stop, place) in heaviest.items()
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Store the plan for `Plan.load`, at about 6 bytes a sample."""
        _saving.save(self._view.problem, Path(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Open a saved plan. Its arrays are mapped, so the processes of a machine share them.

        A pickle of it, or of a sampler made from it, holds only the file's path.
        """
        view = PlanView(_saving.load(Path(path)), origin="stored", file=Path(path).absolute())
        view.warn_of_fillers()
        return plan_of(view)

    def __getstate__(self) -> dict[str, Any]:
        return _pickling.as_data(self._view)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of evenbatch 0.1 has no version. It gives None for the plan of the rest of an
        # epoch, which its sampler makes anew.
        data = state if "version" in state else plan_pickles.plan_data(state)
        if data is not None:
            self._view = _pickling.from_data(data)

    def __repr__(self) -> str:
        samples = count_of(len(self._view.samples), "sample")
        steps = count_of(self.num_steps, "step")
        return f"<Plan of {samples} in {steps}, {self._view.options.rank_words()}>"


def view_of(plan: Plan) -> PlanView:
    """Return a plan's inner view, which the rest of the package works with."""
    return plan._view  # noqa: SLF001


def plan_of(view: PlanView) -> Plan:
    """Wrap a view in a public `Plan`, without planning again."""
    plan = object.__new__(Plan)
    plan._view = view
    return plan


_reopened = plan_pickles.reopen_saved_plan  # pickles of evenbatch 0.1 look for it here

__test__ = {"Plan": Plan}  # doctest would pass over a class that names the package as its module
