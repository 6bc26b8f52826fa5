"""All that a stream's batches depend on: its source, its arguments, its ranks and its epoch.

`Stream` makes the `Recipe`, and `Progress` fills in the ranks and the epoch for each pass. Every
later stage reads it, in the main process and in the loader's workers.

Words used here:

- A *part* is the samples that a rank reads: its own if the stream is sharded, or else all.
- A *pass* is one iteration over the stream.
- A *fixed count* is `global_batch_size`: each step has that many samples over all ranks.
- A *key* is a hash from which the random numbers of one choice follow.
- A rank has *run dry* when its part has no more samples.
"""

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
FIRST_ALGORITHM = 2  # the first that has streams
# `Plan`'s options, all unset. `Recipe.packing` replaces those that a stream has.
_ABSENT = {
    **dict.fromkeys(Options.declared()),
    "chunks": None,
    "drop_last": False,
    "one_source_per_batch": False,
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A stream's arguments, checked.

    Attributes:
        packing: the user's arguments that are also `Plan`'s.
        sharded: each rank reads its own part. It is True with shards, and None if not stated.
        ranks, rank: the data-parallel ranks, and this one.
        epoch: None until the user sets one.
        salt: goes into the seeds under which the source is read. With `sharded`, it is the
            `global_seeds` of when the stream was made: a source may rely on those being the same
            on all ranks, to deal out shuffled files, or on their being different.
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
        """The samples in each step under a fixed count (`global_batch_size`), and otherwise 0."""
        return int(self.packing.get("global_batch_size") or 0)

    @property
    def algorithm(self) -> int:
        """The version of the planner that makes the batches."""
        return int(self.packing["algorithm"] or FIRST_ALGORITHM)  # an old pickle has none

    @property
    def ranks_per_part(self) -> int:
        """How many ranks read the same samples as this one, and share out their batches."""
        return 1 if self.sharded else self.ranks

    @property
    def rank_in_part(self) -> int:
        """This rank's number among the ranks that read the same samples."""
        return 0 if self.sharded else self.rank

    @property
    def communicates(self) -> bool:
        """Whether ranks read parts of their own, and must exchange messages to agree on steps."""
        return bool(self.sharded) and self.ranks > 1 and self.packing["remainder"] != "uneven"

    @property
    def capped_names(self) -> tuple[str, ...]:
        """The names of the sizes that are known before any sample is measured."""
        if self.calibration:
            return (*self.calibration.names, MEMORY)
        caps = self.packing["max_total"]
        names = {*caps} if isinstance(caps, Mapping) else {PLAIN}
        # `padded_per` names the size that counts a sample's padded entries, such as its atoms. The
        # check of the options wants another size to pad, which may have no cap to name it.
        if isinstance(padded_per := self.packing.get("padded_per"), str):
            names |= {padded_per, _UNMEASURED}
        return tuple(sorted(names, key=str))

    def serves_every_index(self, workers: int) -> bool:
        """Return whether a pass serves every index up to its highest, but for oversize samples.

        Where ranks or workers read their own parts, unequal lengths of those leave gaps.
        """
        ranks_have_parts = self.sharded and self.ranks > 1
        workers_have_parts = self.source.splits_workers and workers > 1
        drops = self.packing["remainder"] == "drop"
        return not (ranks_have_parts or workers_have_parts or self.has_shards or drops)

    def with_algorithm(self, algorithm: int) -> "Recipe":
        """Return a copy that makes its batches by this version of the planner."""
        return dataclasses.replace(self, packing={**self.packing, "algorithm": algorithm})

    def options(self, names: tuple[str, ...] = ()) -> Options:
        """Return the options for planning a buffer, or raise `PlanError` if they conflict.

        Args:
            names: those of the measured sizes. Until a sample is measured, the capped ones serve.
        """
        # Put together the arguments that a `Plan` would get, with those that a calibration sets.
        arguments = {**_ABSENT, **self.packing, "num_replicas": self.ranks}
        if calibration := self.calibration:
            arguments["padded"] = arguments["padded"] or calibration.padded
            arguments["cost"] = self.cost
            # Only the arguments that the calibration sets are wanted, so one made-up sample serves.
            placeholder_sizes = dict.fromkeys(calibration.names, (1,))
            _, arguments = calibrated_arguments(
                calibration, placeholder_sizes, arguments, self.ranks
            )
        # The options are checked for all ranks, but a buffer is planned for those that share it.
        options = dataclasses.replace(
            check_options(names or self.capped_names, arguments),
            num_replicas=self.ranks_per_part,
            algorithm=self.algorithm,
        )
        self._check_for_stream(options)
        return options

    def _check_for_stream(self, options: Options) -> None:
        """Raise `PlanError` for options that a plan can have, but a stream cannot."""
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
        # A buffer must give each of its ranks a batch, with a sample in each of its rows.
        least = options.num_replicas * (options.rows or 1)
        if self.buffer < least and not self.step_samples:
            raise PlanError(
                f"buffer={self.buffer} cannot give a sample to each of {least:,} batches or rows. "
                "Raise it to hold several steps."
            )

    def shapes(self) -> list[tuple[int, int]]:
        """Return each `(rows, width)` that a batch may have, or raise `PlanError` for a bad one."""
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
        """Return the planner for buffers whose sizes have these names."""
        options = self.options(names)
        check_cost(self.cost, names, options)
        planner_class = CountPlanner if self.step_samples else BufferPlanner
        return planner_class(options, names, self.cost, has_peers=self.communicates)

    def oversize_error(self, names: tuple[str, ...], sizes: Ints, place: str) -> PlanError:
        """Return the error for one sample that has these sizes, and exceeds a cap."""
        options = self.options(names)
        max_total = options.max_total if self.calibration else self.packing["max_total"]
        limit = f"max_total={max_total}"
        if isinstance(options.shapes, tuple):
            limit = f"the largest width, {options.shapes[-1]}"
        return PlanError(
            f"The sample at {place}, with {dict(zip(names, sizes.tolist(), strict=True))}, exceeds "
            f"{limit}. Raise that, or pass {Request(options).advice('oversize', 'alone', 'skip')}."
        )

    def key(self, *purpose: int | str) -> int:
        """Return the random key for one choice in making or ordering the batches.

        With `shuffle=False`, every epoch has the keys of epoch 0.
        """
        epoch = self.epoch or 0
        return self._key(epoch if self.packing["shuffle"] else 0, purpose)

    def source_key(self, *purpose: int | str) -> int:
        """Return a key for the source's own random numbers. `shuffle=False` does not freeze it."""
        return self._key(self.epoch or 0, ("read", *purpose))

    def _key(self, epoch: int, purpose: tuple[int | str, ...]) -> int:
        """Return a hash of the seed, an epoch and a purpose."""
        return derive(int(self.packing["seed"]), epoch, "stream", *purpose)

    def check_ranks(self) -> None:
        """Raise `PlanError` if the source cannot be divided between the ranks as it was asked."""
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
        if self.ranks_per_part > 1 and splits_ranks:
            raise PlanError(
                "The source gives each rank its own part, of which sharded=False would keep only "
                f"one in {self.ranks}. Pass sharded=True."
            )
