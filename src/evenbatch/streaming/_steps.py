"""Steps where no rank needs to hear from another: each knows all ranks' batches, or has none."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..planning import Ints
from ._ledger import Use
from ._merging import Merger, filler_from
from ._recipe import Recipe
from ._state import Position
from ._turns import Item


class Step(NamedTuple):
    """This rank's batches of one step.

    Attributes:
        number: in its epoch.
        first: how many of its batches were served before a restart.
        before, after: the positions at its two ends.
        tables: `units`, `real` and `cost`, as in `Turns`. None if the items have all ranks'.
        seat: this rank's place in those.
        uses: with shards, for each turn: the real batches of all ranks that the position is for.
    """

    items: Sequence[Item]
    number: int
    first: int
    before: Position
    after: Position
    tables: tuple[Ints, Ints, Ints] | None
    seat: int
    uses: Sequence[Sequence[Use]] = ()

    def units_and_real(self) -> tuple[Ints, Ints]:
        """As in `Turns`, with a row for each of the step's turns."""
        if self.tables:
            return self.tables[:2]
        units = np.array([turns.units[number] for _, turns, number in self.items])
        return units, np.array([turns.real[number] for _, turns, number in self.items])

    def costs(self) -> Any:
        """Return each rank's cost in each of the step's turns. A filler's is 0."""
        return self.tables[2] if self.tables else [turns.cost[n] for _, turns, n in self.items]


def steps_alone(recipe: Recipe, merger: Merger, position: Position, each: int) -> Iterator[Step]:
    """`each` is the number of batches for a rank in a step."""
    remainder, ranks, seat = recipe.packing["remainder"], recipe.sharing, recipe.seat
    first, position = position.served, position._replace(parts=(merger.marks,), served=0)
    has_shards = recipe.has_shards
    take = functools.partial(_whole_turn, merger) if remainder == "drop" else merger.take
    while item := take():
        items = [item]
        while len(items) < each and (item := take()):
            items.append(item)
        if len(items) < each and remainder == "drop":
            return
        if len(items) < each and remainder == "fill":
            assert merger.spare is not None
            items += [filler_from(merger.spare) for _ in range(each - len(items))]
        fillers = 0
        if ranks * each > 1 and remainder != "uneven":
            fillers = sum(ranks - int(turns.real[number].sum()) for _, turns, number in items)
        after = Position(
            (merger.marks,),
            0,
            position.step + 1,
            position.batches + len(items) * ranks,
            position.fillers + fillers,
        )
        uses = [*map(_uses_of, items)] if has_shards else []
        yield Step(items, position.step, first, position, after, None, seat, uses)
        first, position = 0, after


def _uses_of(item: Item) -> list[Use]:
    _, turns, number = item
    return [turns.use_of(number)] if turns.real[number].all() else []


def _whole_turn(merger: Merger) -> Item | None:
    """The next in which no rank needs a filler."""
    items = iter(merger.take, None)
    return next((item for item in items if item[1].real[item[2]].all()), None)
