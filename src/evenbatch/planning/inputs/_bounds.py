"""`Bounds`: caps and floors as a table for the packers, and what they prove about a packing."""

import functools
from collections.abc import Iterator

import numpy as np

from ...support import PlanError
from ..base import Batches, Ints, ceil_div, pinned
from ._algorithms import ALGORITHM, features_of
from ._entries import lengths_of_entry
from ._options import MAX_DRAWS, bound_words
from ._problem import Problem
from ._totals import Total

WHOLE_CAP = 1 << 16  # shares of a cap are counted in this many parts
HIGHEST_BOUND = 1 << 50  # kernels can multiply this safely, so a higher cap counts as this


class Bounds:
    """All that a packer needs to know, with a row for each class and a column for each dimension.

    There is one dimension for each bounded size, and one for the count if that is bounded.

    Attributes:
        load: `load[c, d]` is what a sample of class `c` takes up in dimension `d`. An oversize
            sample takes up exactly the whole of every cap, which keeps it alone.
        lengths, entries: under `padded_per`, `load` is their product: what each entry takes, and
            how many there are. Otherwise `lengths` is `load`, and `entries` is None.
        cost_entries: under `padded_per`, the entries that a class's `cost` is multiplied by.
        cost: each class's.
        length_rank: orders the classes from short to long. Only padded totals need it.
        one_length: the samples have a single size, so sorting them leaves no doubt.
        step_batches: the batches in a step.
        nodes: the dead ends after which an exhaustive search gives up.
        features: what the planner's algorithm switches on.
        widening: as for `Problem`.
        is_quick: a large plan under several caps, where the last few batches are not worth saving.
        is_trial: as for `Problem`.
    """

    def __init__(
        self,
        load: Ints,
        caps: Ints,
        floors: Ints,
        total: Total,
        cost: Ints,
        length_rank: Ints,
        one_length: bool = True,
        step_batches: int = 1,
        nodes: int | None = None,
        algorithm: int = ALGORITHM,
        entries: Ints | None = None,
        cost_entries: Ints | None = None,
    ) -> None:
        """Store the tables. With `entries`, the given `load` is that of one entry."""
        self.lengths, self.entries, self.cost_entries = load, entries, cost_entries
        if entries is not None:
            load = load * entries
        self.features = features_of(algorithm)
        self.widening = pinned.MAX_EXTRA_PADDING
        self.is_quick = self.is_trial = False
        self.has_floor = bool(floors.any())
        self.load, self.caps, self.floors, self.total = load, caps, floors, total
        self.cost, self.length_rank, self.one_length = cost, length_rank, one_length
        self.step_batches, self.nodes = step_batches, nodes or pinned.SEARCHED_NODES

    @functools.cached_property
    def share(self) -> Ints:
        """Each class's largest share of a cap, in parts of `WHOLE_CAP`."""
        share: Ints = np.ceil((self.load / self.caps).max(axis=1) * WHOLE_CAP).astype(np.int64)
        return share

    @property
    def ladder(self) -> tuple[tuple[bool, int], ...]:
        """The ways of filling batches, in the order that they are tried; see `pinned.LADDER`."""
        return pinned.QUICK_LADDER if self.is_quick else pinned.LADDER

    @property
    def negligible(self) -> int:
        """Saving one batch in this many is not worth a tighter packing."""
        return pinned.QUICK_NEGLIGIBLE if self.is_quick else pinned.NEGLIGIBLE_BATCHES

    @functools.cached_property
    def lowered_caps(self) -> Ints:
        """Rows of caps that rise evenly from 0 to `caps`."""
        shares = np.linspace(0, 1, (1 << pinned.CAP_BISECTIONS) + 1)[:, None]
        lowered: Ints = np.ceil(self.caps * shares).astype(np.int64)
        return lowered

    def demands(self, load: Ints) -> Iterator[tuple[Ints, int]]:
        """Yield, for each thing that runs out, what these rows take of it and what a batch has."""
        for column, cap in zip(load.T, self.caps.tolist(), strict=True):
            yield column, cap
            for together in (1, 2, 3):  # no more samples than this exceed cap / (together + 1)
                yield column > cap // (together + 1), together

    def fewest(self, load: Ints, counts: Ints | None = None) -> int:
        """Return a lower bound on the batches that hold these rows, each `counts` times."""
        least = min(len(load), 1) if counts is None else int(counts.any())
        needs = [ceil_div(_sum(taken, counts), room) for taken, room in self.demands(load)]
        return max(least, *needs)

    def most(self, load: Ints, counts: Ints | None = None) -> int:
        """Return an upper bound on the batches that these rows can bring up to the floors."""
        most = samples = len(load) if counts is None else int(counts.sum())
        for column, floor in zip(load.T, self.floors.tolist(), strict=True):
            if floor:
                largest = int((column if counts is None else column[counts > 0]).max(initial=0))
                most = min(most, samples // ceil_div(floor, largest) if largest else 0)
                if not self.total.pads:
                    most = min(most, _sum(np.minimum(column, floor), counts) // floor)
        return most

    def totals(self, batches: Batches) -> Ints:
        """Return the totals of batches of classes: a row a batch, and a column a dimension."""
        lengths, entries = self.tables_of(batches.members)
        return self.total.of(batches, lengths.T, None if entries is None else entries.T).T

    def costs(self, batches: Batches) -> Ints:
        """Return the cost of each batch of classes."""
        entries = None if self.cost_entries is None else self.cost_entries[batches.members]
        return self.total.of(batches, self.cost[batches.members], entries)

    def tables_of(self, classes: Ints) -> tuple[Ints, Ints | None]:
        """Return the rows of `lengths` and of `entries` for these classes."""
        entries = None if self.entries is None else self.entries.take(classes, axis=0)
        return self.lengths.take(classes, axis=0), entries

    def run_starts(self, classes: Ints) -> list[int]:
        """Cut these classes into the longest runs under the caps, and return where each begins."""
        starts, start, reach = [], 0, 1
        while start < len(classes):
            # Only so many are tried at once, since a run's length is not known beforehand.
            totals = self.total.running(*self.tables_of(classes[start : start + reach]))
            fitting = int((totals <= self.caps).all(axis=1).sum())
            if fitting == reach:
                reach *= 2
                continue
            starts.append(start)
            start += max(fitting, 1)
        return starts

    def hold(self, batches: Batches) -> Ints:
        """Return a mask of the batches of classes that are not empty and keep every bound."""
        totals = self.totals(batches)
        within = ((self.floors <= totals) & (totals <= self.caps)).all(axis=1)
        result: Ints = within & (batches.counts > 0)
        return result


def _sum(values: Ints, counts: Ints | None) -> int:
    """Add the values up, each `counts` times or else once."""
    if counts is not None:
        return int(counts @ values)
    return int(np.count_nonzero(values) if values.dtype == np.bool_ else values.sum())


def entries_table(
    entries: Ints | None, shape: tuple[int, ...], sizes: int, over: Ints
) -> Ints | None:
    """Return `Bounds.entries`, where the first `sizes` columns are sizes and any other the count.

    A sample that is `over` a cap counts as one entry that takes up all of it.
    """
    if entries is None:
        return None
    table = np.ones(shape, np.int64)
    table[~over, :sizes] = entries[~over, None]
    return table


class ProblemBounds(Bounds):
    """The bounds that a problem's options set. The dimension that binds most comes first."""

    def __init__(self, problem: Problem, nodes: int | None = None) -> None:
        options, names = problem.options, problem.samples.names
        caps, floors = options.max_total or {}, options.min_total or {}
        budget = problem.shapes.budget if problem.shapes else None
        most_samples = options.max_samples
        if budget:
            caps, most_samples = budget.totals, budget.most_samples
        bounded = [name for name in names if name in caps or name in floors]
        of_entry = lengths_of_entry(problem.lengths, names, options)
        rows = [of_entry[names.index(name)] for name in bounded]
        count = len(problem.samples)
        # A size that has only a floor gets a cap that no batch can exceed.
        dimension_caps = [
            caps.get(name, max(count * int(row.max()), floors.get(name, 1)))
            for name, row in zip(bounded, rows, strict=True)
        ]
        dimension_floors = [floors.get(name, 0) for name in bounded]
        if budget and budget.nodes:  # every slot holds one node anyway, whether real or padding
            at = bounded.index(budget.nodes)
            rows[at] = np.maximum(rows[at] - 1, 0)
            dimension_caps[at] -= budget.slots
        # Samples of size 0 would fit beside an oversize one, unless the count keeps them out.
        sizes = rows if problem.entries is None else [problem.entries]
        counted = most_samples or options.min_samples or not rows
        if counted or (problem.over.any() and min(row.min() for row in sizes) == 0):
            rows.append(np.ones_like(problem.cost))
            dimension_caps.append(min(most_samples or count, count))
            dimension_floors.append(options.min_samples or 0)
        cap_row = np.array([min(cap, HIGHEST_BOUND) for cap in dimension_caps], np.int64)
        floor_row = np.array([min(floor, HIGHEST_BOUND) for floor in dimension_floors], np.int64)
        load = np.stack(rows, axis=1)
        load[problem.over] = cap_row
        entries = entries_table(problem.entries, load.shape, len(bounded), problem.over)
        if entries is not None:
            # A band's length may take a sample above a cap that its own length keeps.
            load = np.where(entries, np.minimum(load, cap_row // np.maximum(entries, 1)), load)
        alone = load if entries is None else load * entries
        order = np.argsort(-(problem.counts @ alone / cap_row), kind="stable")
        super().__init__(
            np.ascontiguousarray(load[:, order]),
            cap_row[order],
            floor_row[order],
            options.total,
            problem.cost,
            problem.length_rank if options.total.pads else problem.lengths[0],
            one_length=len(names) == 1,
            step_batches=options.step_batches,
            nodes=nodes,
            algorithm=options.algorithm,
            entries=None if entries is None else np.ascontiguousarray(entries[:, order]),
            cost_entries=problem.entries,
        )
        self.problem, self.widening = problem, problem.widening
        self.is_quick = problem.is_large and len(caps) > 1
        self.is_trial = problem.is_trial

    def most_batches(self) -> int:
        """Return an upper bound on the batches that all samples can bring up to the floors."""
        return self.most(self.load, self.problem.counts)

    def words(self) -> str:
        """Return the caps and floors as a message names them."""
        options = self.problem.options
        words = [
            bound_words(option, name, bound)
            for option in ("min_total", "max_total")
            for name, bound in (getattr(options, option) or {}).items()
        ]
        counts = {"min_samples": options.min_samples, "max_samples": options.max_samples}
        return ", ".join(words + [f"{option}={n}" for option, n in counts.items() if n])


def check_range(problem: Problem) -> None:
    """Refuse a bound above `HIGHEST_BOUND` that a batch could reach."""
    options = problem.options
    caps, floors = options.max_total or {}, options.min_total or {}
    count = min(options.max_samples or MAX_DRAWS, options.num_samples or len(problem.samples))
    if problem.entries is not None:
        count *= int(problem.entries.max())
    names = problem.samples.names
    for name, lengths in zip(names, lengths_of_entry(problem.lengths, names, options), strict=True):
        reach = count * int(lengths.max())
        if not (options.total.pads or problem.draws):
            reach = min(reach, int(lengths @ problem.counts))
        cap_is_too_high = min(reach, caps.get(name, 0)) > HIGHEST_BOUND
        floor_is_too_high = floors.get(name, 0) > HIGHEST_BOUND
        if floor_is_too_high or (cap_is_too_high and options.features.refuses_huge_totals):
            raise PlanError(
                f"Batches could total more than 2**50 in {name!r}, which is the limit. "
                "Divide the sizes and their bounds by a common factor."
            )


def check_company(problem: Problem) -> None:
    """Refuse a `min_samples` that the largest sample cannot meet under a cap."""
    options, samples, least = problem.options, problem.samples, problem.options.least_samples
    if least == 1:
        return
    for name, cap in (options.max_total or {}).items():
        lengths = problem.totals_alone[samples.names.index(name)]
        scheduled = lengths[problem.counts > 0]
        largest, smallest = int(scheduled.max()), int(scheduled.min())
        pads_all = options.padded and not options.padded_per
        total = largest + (least - 1) * (largest if pads_all else smallest)
        may_drop = options.remainder == "drop" and not options.cuts_steps
        if total > cap and (largest > cap or not may_drop):
            drop = "" if options.cuts_steps or largest > cap else ", or pass remainder='drop'"
            raise PlanError(
                f"min_samples={least} is impossible under {bound_words('max_total', name, cap)}: "
                f"a batch of {least} with sample {samples.first_of(lengths == largest)}, of size "
                f"{largest}, totals {total} or more. Raise the cap or lower min_samples{drop}."
            )
