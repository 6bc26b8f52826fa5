"""What a stream's batches depend on, beside its source."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..calibration import MEMORY, Calibration, calibrated_arguments
from ..planning import (
    PLAIN,
    BufferPlanner,
    CountPlanner,
    Ints,
    Options,
    Request,
    check_cost,
    check_options,
    derive,
    rows_of,
)
from ..support import PlanError
from ._reading import IterableSource, Seeds
from ._shard_ledger import EarlierProgress
from ._shards import Shards

_UNMEASURED = "..."  # stands for the sizes that only a measured sample can name
FIRST_ALGORITHM = 2  # that has streams
# `Plan`'s options that a stream does not have.
_ABSENT = dict.fromkeys([*Options.declared(), "chunks"])
_ABSENT |= {"drop_last": False, "one_source_per_batch": False}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A stream's arguments, checked.

    Attributes:
        packing: the user's arguments that are also `Plan`'s.
        ranks, rank: the data-parallel ranks, and this one.
        epoch: None until the user sets one.
        salt: with `sharded`, `global_seeds` as they were. A source may rely on those being the
            same on all ranks, to deal out shuffled files, or on their being different.
        leg: with shards, what was used before the ranks, workers or options last changed.
        pass_seed: tells passes apart in a plain DataLoader's workers, if no epoch does.
    """

    source: IterableSource | Shards
    measure: Callable[[Any], Any]
    cost: Any
    packing: Mapping[str, Any]
    buffer: int
    lookahead: int
    timeout: float | None
    sharded: bool | None
    salt: Seeds
    ranks: int = 1
    rank: int = 0
    epoch: int | None = None
    calibration: Calibration | None = None
    leg: EarlierProgress | None = None
    pass_seed: int = 0

    @property
    def has_shards(self) -> bool:
        return isinstance(self.source, Shards)

    @property
    def step_samples(self) -> int:
        """The fixed count of a step, or 0."""
        return int(self.packing.get("global_batch_size") or 0)

    @property
    def algorithm(self) -> int:
        return int(self.packing["algorithm"] or FIRST_ALGORITHM)  # an old pickle has none

    @property
    def sharing(self) -> int:
        """How many ranks share the batches that are planned from one reading of the source."""
        return 1 if self.sharded else self.ranks

    @property
    def seat(self) -> int:
        """Which of those this rank is."""
        return 0 if self.sharded else self.rank

    @property
    def communicates(self) -> bool:
        return bool(self.sharded) and self.ranks > 1 and self.packing["remainder"] != "uneven"

    @property
    def capped(self) -> tuple[str, ...]:
        if self.calibration:
            return (*self.calibration.names, MEMORY)
        caps = self.packing["max_total"]
        names = {*caps} if isinstance(caps, Mapping) else {PLAIN}
        if isinstance(padded_per := self.packing.get("padded_per"), str):
            names |= {padded_per, _UNMEASURED}  # it needs a size to pad, which may have no cap
        return tuple(sorted(names, key=str))

    def serves_every_index(self, workers: int) -> bool:
        """Return whether indices have no gaps, as they have where parts differ in length."""
        has_parts = (self.sharded and self.ranks > 1) or (
            self.source.splits_workers and workers > 1
        )
        return not (has_parts or self.has_shards or self.packing["remainder"] == "drop")

    def with_algorithm(self, algorithm: int) -> "Recipe":
        return dataclasses.replace(self, packing={**self.packing, "algorithm": algorithm})

    def options(self, names: tuple[str, ...] = ()) -> Options:
        """Checked for sizes with these names; until a sample is measured, for the capped ones."""
        given = {**_ABSENT, **self.packing, "num_replicas": self.ranks}
        if found := self.calibration:
            given |= {"padded": given["padded"] or found.padded, "cost": self.cost}
            sizes = dict.fromkeys(found.names, (1,))
            _, given = calibrated_arguments(found, sizes, given, self.ranks)
        options = dataclasses.replace(
            check_options(names or self.capped, given),
            num_replicas=self.sharing,
            algorithm=self.algorithm,
        )
        if not isinstance(options.oversize, str):
            raise PlanError("A stream has one oversize for all caps: 'error', 'alone' or 'skip'.")
        if options.shapes and self.step_samples:
            raise PlanError("A stream's shapes need max_total alone. Remove global_batch_size.")
        if self.step_samples and self.sharded and options.remainder == "uneven":
            raise PlanError(
                "With global_batch_size, ranks that read parts must count their samples together. "
                "Remove remainder='uneven'."
            )
        if options.shapes and len(options.max_total or ()) > 1:
            raise PlanError("A padded shape has one width. Cap one length, or remove shapes.")
        if options.shapes and not (options.padded and isinstance(options.shapes, tuple)):
            raise PlanError(
                "A stream cannot choose shapes for samples that it has not seen. Pass padded=True "
                "and the widths, such as shapes=[128, 256, 512]."
            )
        if options.remainder == "error":
            raise PlanError("A stream's end is not known beforehand. Pass another remainder.")
        least = options.num_replicas * (options.rows or 1)
        if self.buffer < least and not self.step_samples:
            raise PlanError(
                f"buffer={self.buffer} cannot give a sample to each of {least:,} batches or rows. "
                "Raise it to hold several steps."
            )
        return options

    def shapes(self) -> list[tuple[int, int]]:
        options = self.options()
        widths = np.array(options.shapes or (), np.int64)
        rows = rows_of(widths, options)
        if not rows.all() or (widths % options.pad_to_multiple_of).any():
            raise PlanError(
                f"Each of shapes={widths.tolist()} must be within max_total, and a multiple of any "
                "pad_to_multiple_of. Correct the widths."
            )
        return list(zip(rows.tolist(), widths.tolist(), strict=True))

    def planner(self, names: tuple[str, ...]) -> BufferPlanner:
        check_cost(self.cost, names, options := self.options(names))
        kind = CountPlanner if self.step_samples else BufferPlanner
        return kind(options, names, self.cost, self.communicates)

    def oversize_error(self, names: tuple[str, ...], sizes: Ints, place: str) -> PlanError:
        """Return the error for one sample that has these sizes, and exceeds a cap."""
        options = self.options(names)
        limit = f"max_total={options.max_total if self.calibration else self.packing['max_total']}"
        if isinstance(options.shapes, tuple):
            limit = f"the largest width, {options.shapes[-1]}"
        return PlanError(
            f"The sample at {place}, with {dict(zip(names, sizes.tolist(), strict=True))}, exceeds "
            f"{limit}. Raise that, or pass {Request(options).advice('oversize', 'alone', 'skip')}."
        )

    def key(self, *purpose: int | str) -> int:
        """For the order of the batches."""
        return self._key((self.epoch or 0) if self.packing["shuffle"] else 0, purpose)

    def source_key(self, *purpose: int | str) -> int:
        """For the source's own random numbers, which `shuffle=False` must not freeze."""
        return self._key(self.epoch or 0, ("read", *purpose))

    def _key(self, epoch: int, purpose: tuple[int | str, ...]) -> int:
        return derive(int(self.packing["seed"]), epoch, "stream", *purpose)

    def check_ranks(self) -> None:
        if self.ranks > 1 and self.sharded is None:
            raise PlanError(
                f"With {self.ranks} ranks, say whether the source is split between them. Pass "
                "sharded=True if each rank's source holds its own part, or sharded=False if every "
                "rank reads the same stream."
            )
        self.check_split(self.source.splits_ranks)
        drops = self.packing["remainder"] == "drop"
        if drops and isinstance(self.source, Shards) and len(self.source.shards) < self.ranks:
            raise PlanError(
                f"With drop_last, an epoch ends when the first rank runs dry, and one of "
                f"{self.ranks} ranks gets none of the {len(self.source.shards)} shard(s). Use more "
                "shards, or remove drop_last."
            )

    def check_split(self, splits_ranks: bool) -> None:
        """Raise `PlanError` if ranks would share out a source that has given each its own part."""
        if self.sharing > 1 and splits_ranks:
            raise PlanError(
                "The source gives each rank its own part, of which sharded=False would keep only "
                f"one in {self.ranks}. Pass sharded=True."
            )
